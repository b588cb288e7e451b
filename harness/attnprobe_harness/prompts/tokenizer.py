"""The `Tokenizer` protocol: all that building a prompt needs from a model's tokenizer and chat template."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from attnprobe_harness.logs.conversation import Message, Tool

MessageRange = tuple[int, int, int]  # These are a message's index, and a start and a stop in its content.
RawCall = tuple[Any, Any]  # These are a tool call's name and arguments, not yet validated.
TokenIds = NDArray[np.int32]

# Some templates print today's date, which would make tomorrow's resume a different experiment.
FIXED_DAY = date(2025, 1, 15)


@dataclass(frozen=True, slots=True)
class Encoding:
    """The tokens of a text, and where each lies in it."""

    ids: TokenIds
    ends: NDArray[np.int64]  # This is the character offset at which each token ends.

    def token_at(self, offset: int) -> int:
        """Return the index of the first token that holds any of the character at `offset`."""
        return int(np.searchsorted(self.ends, offset, side="right"))

    def span(self, start: int, stop: int) -> tuple[int, int]:
        """Return the range of the tokens that hold the characters from `start` up to `stop`."""
        # One character may be several byte tokens, which all end where it ends.
        return self.token_at(start), max(self.token_at(stop), self.token_at(stop - 1) + 1)


@dataclass(frozen=True, slots=True)
class LocatedText:
    """A prompt's text, and where some ranges of its messages ended up in it."""

    text: str
    # These are each range's (start, stop) in `text`, or None where the chat template lost the range.
    ranges: list[tuple[int, int] | None]


@dataclass(frozen=True, slots=True)
class TemplateTraits:
    """What a chat template does with the parts of an agent's conversation."""

    tool_result_error: str | None = None  # This says why it cannot take a tool's result, if it cannot.
    shows_tools: bool = True  # If true, the tools' definitions appear in the prompt.
    shows_calls: bool = True  # If true, the tool calls of earlier replies appear in the prompt.
    takes_parallel_calls: bool = True  # If false, each call must be in a reply of its own.
    takes_any_call_id: bool = True  # If false, a call's id must be nine letters and digits.
    takes_later_system: bool = True  # If true, a system message may stand in the middle of a conversation.


class Tokenizer(Protocol):
    """A model's tokenizer together with its chat template."""

    name: str
    fingerprint: str  # This hash changes when the same messages would give other tokens.
    vocabulary: str  # This hash changes when the same token ids would spell other text.
    exact: bool  # It is false where the provider's template is private, and only the contents are counted.
    has_system_role: bool
    stop: tuple[str, ...]  # These strings end a reply, for a model that has no token to end it with.
    tools: list[Tool] | None  # Every prompt offers these tools.

    @property
    def traits(self) -> TemplateTraits:
        """Return what the chat template can do with tools, calls and their results."""

    def with_tools(self, tools: list[Tool] | None) -> "Tokenizer":
        """Return a copy for an agent's prompts, which offer those tools."""

    def escape_special_tokens(self, text: str) -> str:
        """Return the text, changed just enough that no part of it reads as a control token."""

    def apply(self, messages: Sequence[Message], day: date = FIXED_DAY) -> str:
        """Apply the chat template, and return the prompt up to the reply. A template that prints a date gets `day`."""

    def render(self, messages: Sequence[Message], marks: Sequence[MessageRange]) -> LocatedText:
        """Return the same text as `apply`, and where each of the marked ranges is in it."""

    def as_written(self, messages: Sequence[Message], reply: Message) -> str | None:
        """Return the text that a model would generate to give that reply, or None if the template hides it."""

    def parse_reply(self, text: str, ending: str) -> tuple[str, list[RawCall]] | None:
        """Split a generated reply into its text and its tool calls, with the tokenizer's own parser.

        `ending` is what the template wrote after the last message. Return None if there is no such parser, or
        if it finds no call.
        """

    def encode(self, text: str) -> Encoding:
        """Tokenize the text, adding no special token."""


def content_range(messages: Sequence[Message], index: int, start: int = 0) -> MessageRange | None:
    """Return the range of a message's content from `start` on, less outer white space, or None if it is blank."""
    content = messages[index]["content"]
    first = len(content) - len(content[start:].lstrip())
    stop = len(content.rstrip())
    return (index, first, stop) if first < stop else None
