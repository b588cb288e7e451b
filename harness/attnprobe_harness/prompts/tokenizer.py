"""What placement needs from a tokenizer and its chat template."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from attnprobe_harness.logs.conversation import Message, Tool

Mark = tuple[int, int, int]  # a message's index, and a range of the characters in its content
RawCall = tuple[Any, Any]  # a name and its arguments, as they were given
TokenIds = NDArray[np.int32]

# Some templates print today's date, which would make tomorrow's resume a different experiment.
FIXED_DAY = date(2025, 1, 15)


@dataclass(frozen=True, slots=True)
class Encoding:
    ids: TokenIds
    ends: NDArray[np.int64]  # the character offset at which each token ends

    def token_at(self, offset: int) -> int:
        """The first token that holds any of the character at `offset`."""
        return int(np.searchsorted(self.ends, offset, side="right"))

    def span(self, start: int, stop: int) -> tuple[int, int]:
        """The tokens that hold the characters from `start` up to `stop`."""
        # One character may be several byte tokens, which all end where it ends.
        return self.token_at(start), max(self.token_at(stop), self.token_at(stop - 1) + 1)


@dataclass(frozen=True, slots=True)
class Rendered:
    text: str
    places: list[tuple[int, int] | None]  # each mark's characters in `text`. None where the template loses it


@dataclass(frozen=True, slots=True)
class Traits:
    """What a chat template does with the parts of an agent's conversation."""

    tool_results: str | None = None  # why it cannot take them
    shows_tools: bool = True
    shows_calls: bool = True
    parallel_calls: bool = True
    any_call_id: bool = True  # or else only nine letters and digits
    later_system: bool = True  # a system message in the middle


class Tokenizer(Protocol):
    name: str
    fingerprint: str  # changes when the same messages would give other tokens
    vocabulary: str  # changes when the same token ids would spell other text
    exact: bool  # False where the provider's template is private, and only the contents are counted
    has_system_role: bool
    stop: tuple[str, ...]  # what ends a reply where no token does
    tools: list[Tool] | None

    @property
    def traits(self) -> Traits: ...

    def with_tools(self, tools: list[Tool] | None) -> "Tokenizer":
        """For an agent's prompts, which offer those tools."""

    def escape_special_tokens(self, text: str) -> str:
        """`text`, changed just enough that no part of it reads as a control token."""

    def apply(self, messages: Sequence[Message], day: date = FIXED_DAY) -> str:
        """The whole prompt, up to where the reply starts."""

    def render(self, messages: Sequence[Message], marks: Sequence[Mark]) -> Rendered:
        """The same text, and where some parts of the messages are in it."""

    def as_written(self, messages: Sequence[Message], reply: Message) -> str | None:
        """What a model would write to give that reply, where the template shows it."""

    def parse_reply(self, text: str, ending: str) -> tuple[str, list[RawCall]] | None:
        """A reply's text and its calls, where the tokenizer has a parser of its own and that finds a call."""

    def encode(self, text: str) -> Encoding: ...
