"""What placement needs from a tokenizer and its chat template."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Message = dict[str, Any]  # in OpenAI's form, with text as its content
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
    starts: list[int]  # where each message's content starts in `text`


class Tokenizer(Protocol):
    name: str
    fingerprint: str  # changes when the same messages would give other tokens
    vocabulary: str  # changes when the same token ids would spell other text
    exact: bool  # False where the provider's template is private, and only the contents are counted
    has_system_role: bool
    stop: tuple[str, ...]  # what ends a reply where no token does

    def defuse(self, text: str) -> str:
        """`text`, changed just enough that no part of it reads as a control token."""

    def render(self, messages: Sequence[Message]) -> Rendered:
        """The whole prompt, up to where the reply starts."""

    def apply(self, messages: Sequence[Message], day: date = FIXED_DAY) -> str:
        """The same text, where it does not matter whether the template rewrites a message."""

    def encode(self, text: str) -> Encoding: ...
