"""The planner of `attnprobe inspect`, which measures how much a model attends to quoted text in a user's chat.

The quotes, which the user knows as spans, are passages such as a rule. Attention is read at the last prompt token
before a reply. Nothing is generated.
"""

import warnings
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

from attnprobe_harness.backends.protocol import Reply, Request, Target
from attnprobe_harness.config.generation import Sampling
from attnprobe_harness.errors import InputError
from attnprobe_harness.inspection.regions import (
    Inspection,
    TurnAttention,
    locate_quote,
    prompt_with_regions,
    summarise_regions,
)
from attnprobe_harness.logs.conversation import Conversation, Message
from attnprobe_harness.logs.grouping import count_turns
from attnprobe_harness.prompts.chat import escape_json, sanitize_message, with_system
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.prompts.reasoning_state import without_state
from attnprobe_harness.prompts.tokenizer import Tokenizer
from attnprobe_harness.runs.executor import Batch, TeacherForcedBatch
from attnprobe_harness.runs.progress import Progress

MAX_QUOTES = 50


class InspectPlanner:
    """Measures attention where the chat's last reply starts, and with `all_turns` where each earlier one does."""

    def __init__(self, target: Target, chat: Conversation, quotes: Sequence[str], all_turns: bool) -> None:
        if len(quotes) > MAX_QUOTES:
            raise InputError(f"There are {len(quotes)} spans, over the limit of {MAX_QUOTES}.")
        _require_same_template_variables(chat, target)
        self._target = target
        self._chat = chat
        self._quotes = quotes
        self._all_turns = all_turns
        # Both dicts are keyed by the index of a reply among the chat's messages.
        self._turn_of_reply = _replies_to_measure(chat, all_turns)
        self._inspections: dict[int, Inspection] = {}

    def batches(self, progress: Progress) -> Generator[Batch]:
        """Yield one batch, with a request for the prompt before each reply that is measured.

        Raise InputError first if a quote is missing or ambiguous, or the chat is too long. The executor hands each
        request's attention to `_record`.
        """
        target = self._target
        tokenizer = target.tokenizer.with_tools(escape_json(target.tokenizer, self._chat.tools))
        reply_indices = list(self._turn_of_reply)
        # The quotes must stand in every measured prompt, so they are looked for in the shortest.
        first_messages = _messages_before(reply_indices[0], self._chat, tokenizer)
        reply_name = "the first reply" if self._all_turns else "the reply"
        quote_ranges = [
            locate_quote(tokenizer.escape_special_tokens(quote), first_messages, reply_name)
            for quote in self._quotes
        ]

        def prompt_before(reply_index: int) -> Prompt:
            messages = _messages_before(reply_index, self._chat, tokenizer)
            return prompt_with_regions(tokenizer, messages, quote_ranges, target.window)

        # Building the longest prompt checks that it fits the window, before the model loads.
        prompt_before(reply_indices[-1])
        # With no forced tokens, the model only reads the prompt. A request's id is its reply's index.
        requests = (
            Request(str(index), prompt_before(index), 1, Sampling(), forced_tokens=())
            for index in reply_indices
        )
        yield TeacherForcedBatch(target, requests, self._record)

    def inspection(self) -> Inspection:
        """Return what was measured, once the executor has run the planner."""
        last = self._inspections[max(self._turn_of_reply)]
        if not self._all_turns:
            return last
        by_turn = [
            _turn_attention(turn, self._inspections[index]) for index, turn in self._turn_of_reply.items()
        ]
        return replace(last, by_turn=by_turn)

    def _record(self, reply: Reply) -> None:
        assert reply.attention is not None
        self._inspections[int(reply.request.id)] = summarise_regions(
            reply.request.prompt,
            reply.attention,
            self._quotes,
            model_version=self._target.version,
            dtype=self._target.provenance["dtype"],
        )


def _require_same_template_variables(chat: Conversation, target: Target) -> None:
    for name, value in (chat.variables or {}).items():
        if target.entry.chat_template_kwargs.get(name) != value:
            raise InputError(
                f"The chat sets {name} in its chat_template_kwargs, and the entry of {target.name} does not "
                "agree, so another prompt would be measured. Give the entry the same chat_template_kwargs."
            )


def _replies_to_measure(chat: Conversation, all_turns: bool) -> dict[int, int]:
    """Return the turn of each reply to measure, by its index among the messages.

    If the chat does not end with a reply, the last index is that of the reply which would come next.
    """
    replies = [
        (index, turn) for turn, index, message in chat.turns() if message["role"] == "assistant" and turn
    ]
    if not replies or chat.messages[-1]["role"] != "assistant":
        replies.append((len(chat.messages), count_turns(chat.messages)))
    elif not all_turns:
        warnings.warn("The chat ends with a reply, so attention is measured where that starts.", stacklevel=2)
    return dict(replies if all_turns else replies[-1:])


def _messages_before(reply_index: int, chat: Conversation, tokenizer: Tokenizer) -> list[Message]:
    """Return the system prompt and the messages before a reply, with any special tokens in them escaped."""
    history = [without_state(sanitize_message(tokenizer, message)) for message in chat.messages[:reply_index]]
    return with_system(tokenizer, tokenizer.escape_special_tokens(chat.system), history)[0]


def _turn_attention(turn: int, inspection: Inspection) -> TurnAttention:
    return TurnAttention(
        turn=turn,
        prompt_tokens=inspection.prompt_tokens,
        mass=[span.mass for span in inspection.spans],
        lift=[span.lift for span in inspection.spans],
    )


def omission_warnings(chat: Conversation, target: Target) -> Iterator[str]:
    """Yield a warning for each part of the chat that the model's chat template leaves out of the prompt."""
    if chat.tools and not target.tokenizer.traits.shows_tools:
        yield f"The chat template of {target.name} ignores tools, so they are not in the prompt."
    if any("tool_calls" in message for message in chat.messages) and not target.tokenizer.traits.shows_calls:
        yield f"The chat template of {target.name} ignores tool_calls, so they are not in the prompt."
