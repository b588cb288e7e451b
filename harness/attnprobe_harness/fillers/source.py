"""The three sources of filler. What they give depends on the seed and never on the model."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from random import Random

from attnprobe_harness.errors import InputError
from attnprobe_harness.fillers.prose import OPENERS, SENTENCES, WORDS, prose_paragraphs
from attnprobe_harness.fillers.sentences import next_start, sentence_starts
from attnprobe_harness.hashing import digest
from attnprobe_harness.schema.base import MAX_FILE_BYTES, read_text
from attnprobe_harness.spec.suite import Filler

# A shorter paragraph, such as a heading or a closing brace, may come twice in a prompt.
REPEATED_PARAGRAPH = 80


class FillerSource:
    def __init__(self, filler: Filler) -> None:
        self.name = filler.source
        self._documents: list[str] | None = None
        if filler.source == "python-docs":
            self._documents = _python_docs()
        elif filler.source == "files":
            self._documents = _read_files(filler.files)
        self.fingerprint = digest(self._documents or (WORDS, OPENERS, SENTENCES))
        if self._documents and len(self._documents) == 1:
            self.fingerprint = digest(self.fingerprint, "read from a place of each repeat's own")

    @property
    def unlimited(self) -> bool:
        return self._documents is None

    def documents(self, seed: int, start: float = 0) -> Iterator[str]:
        """A lone document cannot be shuffled. It is read from the share `start` of it, and round to there."""
        if self._documents is None:
            return prose_paragraphs(seed)
        if len(self._documents) == 1:
            (text,) = self._documents
            cut = next_start(text, int(start * len(text))) if start else 0
            return filter(None, [text[cut:], text[:cut].rstrip()])
        return iter(Random(seed).sample(self._documents, len(self._documents)))

    def opening(self, seed: int, start: float, characters: int) -> str:
        """A hash of the first `characters` that `documents` gives."""
        parts = []
        for document in self.documents(seed, start):
            if characters <= 0:
                break
            parts.append(document[:characters])
            characters -= len(document)
        return digest(parts)


def _python_docs() -> list[str]:
    from pydoc_data.topics import topics

    # Topics quote each other at length, and their lines are wrapped by hand.
    return _without_repeats(
        re.sub(r"(?<=[\w,.])\n(?=[A-Za-z])", " ", topics[name]) for name in sorted(topics)
    )


def _read_files(patterns: Iterable[str]) -> list[str]:
    paths: set[Path] = set()
    for pattern in patterns:
        matches = [Path(name) for name in glob.glob(pattern, recursive=True)]  # noqa: PTH207
        files = {path for path in matches if path.is_file()}
        if not files:
            raise InputError(f"filler: no file matches {pattern}. Write a pattern such as docs/**/*.md.")
        paths |= files
    if sum(path.stat().st_size for path in paths) > MAX_FILE_BYTES:
        raise InputError(f"filler: the files are over the limit of {MAX_FILE_BYTES // 10**6} MB. Name fewer.")
    texts = {path: read_text(path).strip() for path in sorted(paths)}
    for path, text in texts.items():
        list(sentence_starts(text, str(path)))  # refuses now, and by name, what could not be cut later
    documents = _without_repeats(texts.values())
    if not documents:
        raise InputError("filler: the files hold no text.")
    return documents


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
