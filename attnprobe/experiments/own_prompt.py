"""Measures the attention on quoted parts of a user's own chat."""

import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from attnprobe_harness.analysis.inspection import AtTurn, Inspection, inspection_of
from attnprobe_harness.backends.protocol import Request, Target
from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.arranging import turns_in
from attnprobe_harness.logs.conversation import Conversation
from attnprobe_harness.prompts.history import defused
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.prompts.quoted import for_the_model, mark_of, quoted_prompt
from attnprobe_harness.spec.sampling import Sampling

MAX_QUOTES = 50


def inspect_messages(
    target: Target, chat: Conversation, quotes: Sequence[str], all_turns: bool
) -> Inspection:
    """Where the last reply starts, and with `all_turns` where each earlier one does."""
    if len(quotes) > MAX_QUOTES:
        raise InputError(f"There are {len(quotes)} spans, over the limit of {MAX_QUOTES}.")
    applied = target.entry.chat_template_kwargs
    if differing := [key for key, value in (chat.variables or {}).items() if applied.get(key) != value]:
        raise InputError(
            f"The chat sets {differing[0]} in its chat_template_kwargs, and the entry of {target.name} does not "
            "agree, so another prompt would be measured. Give the entry the same chat_template_kwargs."
        )
    tokenizer = target.tokenizer.with_tools(defused(target.tokenizer, chat.tools))
    places = _reply_places(chat, all_turns)
    opening, where = (
        for_the_model(tokenizer, chat, places[0][1]),
        "the first reply" if all_turns else "the reply",
    )
    marks = [mark_of(tokenizer.defuse(quote), opening, where) for quote in quotes]

    def prompt(stop: int) -> Prompt:
        return quoted_prompt(tokenizer, for_the_model(tokenizer, chat, stop), marks, target.window)

    prompt(places[-1][1])  # the longest is refused before the model loads
    requests = (
        Request(str(at), prompt(stop), 1, Sampling(), given=()) for at, (_, stop) in enumerate(places)
    )
    found: dict[int, Inspection] = {}
    with closing(target.backend) as backend:
        for reply in backend.generate(requests, deque()):
            assert reply.attention is not None
            described = target.version, target.provenance["dtype"]
            found[int(reply.request.id)] = inspection_of(
                reply.request.prompt, reply.attention, quotes, *described
            )
    by_turn = [AtTurn.of(turn, found[at]) for at, (turn, _) in enumerate(places) if all_turns]
    return replace(found[len(places) - 1], by_turn=by_turn)


def _reply_places(chat: Conversation, all_turns: bool) -> list[tuple[int, int]]:
    """Each one's turn, and the index of its message."""
    places = [(turn, at) for turn, at, message in chat.turns() if message["role"] == "assistant" and turn]
    if not places or chat.messages[-1]["role"] != "assistant":
        places.append((turns_in(chat.messages), len(chat.messages)))
    elif not all_turns:
        warnings.warn("The chat ends with a reply, so attention is measured where that starts.", stacklevel=2)
    return places if all_turns else places[-1:]


def left_out(chat: Conversation, target: Target) -> Iterator[str]:
    """Names the parts of a request that the measured prompt lacks."""
    if chat.tools and not target.tokenizer.traits.shows_tools:
        yield f"The chat template of {target.name} ignores tools, so they are not in the prompt."
    if any("tool_calls" in message for message in chat.messages) and not target.tokenizer.traits.shows_calls:
        yield f"The chat template of {target.name} ignores tool_calls, so they are not in the prompt."
