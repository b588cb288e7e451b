"""Measures the attention on quoted parts of a user's own chat."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from attnprobe_harness.analysis.inspection import Inspection, inspection_of
from attnprobe_harness.backends.protocol import Request, Target
from attnprobe_harness.errors import InputError
from attnprobe_harness.prompts.quoted import quoted_prompt
from attnprobe_harness.prompts.tokenizer import Message
from attnprobe_harness.spec.chat import Chat
from attnprobe_harness.spec.sampling import Sampling

MAX_QUOTES = 50
GREETING: list[Message] = [{"role": "user", "content": "Hello"}]


def inspect_messages(target: Target, messages: list[Message], quotes: Sequence[str]) -> Inspection:
    if len(quotes) > MAX_QUOTES:
        raise InputError(f"There are {len(quotes)} spans, over the limit of {MAX_QUOTES}.")
    prompt = quoted_prompt(target.tokenizer, messages, quotes, target.window)
    with closing(target.backend) as backend:
        (followed,) = backend.generate([Request("", prompt, 1, Sampling(), given=())], deque())
    assert followed.attention is not None
    return inspection_of(prompt, followed.attention, quotes, target.version, target.provenance["dtype"])


def left_out(chat: Chat, target: Target, without_tools: Target) -> Iterator[str]:
    """Names the parts of a request that the measured prompt lacks."""
    if chat.tools and target.tokenizer.apply(GREETING) == without_tools.tokenizer.apply(GREETING):
        yield f"The chat template of {target.name} ignores tools, so they are not in the prompt."
    if any("tool_calls" in message for message in chat.messages):
        bare = [{key: value for key, value in m.items() if key != "tool_calls"} for m in chat.messages]
        with suppress(InputError):  # a template that needs the calls does not ignore them
            if target.tokenizer.apply(bare) == target.tokenizer.apply(chat.messages):
                yield f"The chat template of {target.name} ignores tool_calls, so they are not in the prompt."
    if chat.variables and chat.variables != without_tools.entry.chat_template_kwargs:
        yield "The chat's chat_template_kwargs are not applied. Put them in the model's entry."
