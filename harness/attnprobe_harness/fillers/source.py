"""What a source of filler must offer. What it gives depends on the seed and never on the model."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from random import Random
from typing import ClassVar

from attnprobe_harness.errors import InputError
from attnprobe_harness.fillers.sentences import next_start
from attnprobe_harness.hashing import digest

# A shorter paragraph, such as a heading or a closing brace, may come twice in a prompt.
REPEATED_PARAGRAPH = 80


class FillerSource(ABC):
    fingerprint: str  # changes when its text does
    unlimited: ClassVar[bool] = False
    warnings: tuple[str, ...] = ()

    def __init__(self, name: str, files: Sequence[str]) -> None:
        self.name = name

    @abstractmethod
    def documents(self, seed: int, start: float = 0) -> Iterator[str]:
        """No text comes twice. `start` is a share of the whole, for a source that cannot be shuffled."""

    def opening(self, seed: int, start: float, characters: int) -> str:
        """A hash of the first `characters` that `documents` gives."""
        parts = []
        for document in self.documents(seed, start):
            if characters <= 0:
                break
            parts.append(document[:characters])
            characters -= len(document)
        return digest(parts)


class Documents(FillerSource):
    """Texts that exist already, which each repeat reads in an order of its own."""

    def __init__(self, name: str, files: Sequence[str]) -> None:
        self.name, self._documents = name, _without_repeats(self.read(files))
        if not self._documents:
            raise InputError("filler: the files hold no text.")
        self.fingerprint = digest(self._documents)
        if len(self._documents) == 1:
            self.fingerprint = digest(self.fingerprint, "read from a place of each repeat's own")

    @abstractmethod
    def read(self, files: Sequence[str]) -> Iterable[str]: ...

    def documents(self, seed: int, start: float = 0) -> Iterator[str]:
        """A lone document is read from `start`, and round to there."""
        if len(self._documents) == 1:
            (text,) = self._documents
            cut = next_start(text, int(start * len(text))) if start else 0
            return filter(None, [text[cut:], text[:cut].rstrip()])
        return iter(Random(seed).sample(self._documents, len(self._documents)))


def _without_repeats(texts: Iterable[str]) -> list[str]:
    """Drops copies of a whole document, and of a long paragraph that an earlier one holds."""
    seen: set[str] = set()
    documents = []
    for text in dict.fromkeys(texts):
        kept = []
        for paragraph in re.split(r"\n[ \t]*\n", text):
            words = " ".join(paragraph.split())
            if len(words) < REPEATED_PARAGRAPH or words not in seen:
                kept.append(paragraph)
            seen.add(words)
        documents.append("\n\n".join(kept).strip())
    return [document for document in documents if document]
