"""The interface of a source of filler, and the places where its text may be cut.

Filler is the unrelated text that makes a test prompt long. It is cut between sentences to insert the rule under test.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest

LONG_SENTENCE = 400  # A sentence with more characters than this is also cut between words.
LONGEST_WORD = 4000  # Text with more characters than this between two spaces is refused.

_SENTENCE_BREAK = re.compile(r"""(?:[.!?]["'”’)\]]*[ \t]+|\n\s*|[。！？]+[」』”）]*)(?=[^\s」』”）。！？])""")
# Chinese and Japanese have no spaces, so there a clause's comma is the next best place.
_WORD_BREAK = re.compile(r"(?:\s+|[，、；]|[,;](?=\D))(?=[^\s\u0300-\u036f\ufe0f\u200d])")


class FillerSource(ABC):
    """Gives the text that makes a prompt long. The text depends on the seed, and never on the model."""

    fingerprint: str  # This hash changes whenever the source's text does.
    unlimited: ClassVar[bool] = False  # If true, `documents` never runs out.
    warnings: tuple[str, ...] = ()  # These are shown to the user when a run is planned.

    def __init__(self, name: str, files: Sequence[str]) -> None:
        """Open the source. `name` is its key in `FILLERS`, and `files` are the suite's glob patterns, if any."""
        self.name = name

    @abstractmethod
    def documents(self, seed: int, start: float = 0) -> Iterator[str]:
        """Yield documents in an order that the seed decides. No text comes twice.

        A source that cannot be shuffled begins at `start` instead, which is a share of its text from 0 to 1.
        """

    def opening_hash(self, seed: int, start: float, characters: int) -> str:
        """Return a hash of the first `characters` characters that `documents` yields."""
        parts = []
        for document in self.documents(seed, start):
            if characters <= 0:
                break
            parts.append(document[:characters])
            characters -= len(document)
        return digest(parts)


def next_boundary(text: str, offset: int) -> int:
    """Return where the next sentence after `offset` starts or, if none is near, the next word. With neither, 0."""
    sentence_break = _SENTENCE_BREAK.search(text, offset, offset + LONG_SENTENCE)
    boundary = sentence_break or _WORD_BREAK.search(text, offset)
    return boundary.end() if boundary else 0


def sentence_starts(text: str, source: str) -> Iterator[int]:
    """Yield the offsets, from 0 on, at which stripped text may be cut. White space stays before a cut.

    These are the starts of sentences and lines, and of some words in a long sentence. Raises InputError, which
    names `source`, for a stretch that is too long and has no such place.
    """
    sentence_ends = [match.end() for match in _SENTENCE_BREAK.finditer(text)]
    start = 0
    for end in [*sentence_ends, len(text)]:
        yield start
        while end - start > LONG_SENTENCE:
            word_break = _WORD_BREAK.search(text, start + LONG_SENTENCE // 2, end)
            unbroken_until = word_break.start() if word_break else end
            if unbroken_until - start > LONGEST_WORD:
                raise InputError(
                    f"{source} has over {LONGEST_WORD:,} characters with no space, near {text[start : start + 30]!r}, "
                    "so a rule cannot be placed there. Remove that part, or leave the file out."
                )
            if word_break is None:
                break
            start = word_break.end()
            yield start
        start = end
