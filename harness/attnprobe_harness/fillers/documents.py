"""Filler, the text that makes a prompt long, from the user's own files or from Python's language reference."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from random import Random

from attnprobe_harness.errors import InputError
from attnprobe_harness.fillers.base import FillerSource, next_boundary, sentence_starts
from attnprobe_harness.hashing import digest
from attnprobe_harness.logs.loading import read_logs
from attnprobe_harness.parsing.base import MAX_FILE_BYTES, matching_files, read_text

# A paragraph with fewer characters, such as a heading or a closing brace, may come twice in a prompt.
MIN_DEDUPLICATED_PARAGRAPH = 80


class DocumentSource(FillerSource):
    """A fixed set of documents, which each seed puts in another order. A subclass supplies `read`."""

    def __init__(self, name: str, files: Sequence[str]) -> None:
        super().__init__(name, files)
        self._documents = _deduplicate(self.read(files))
        if not self._documents:
            raise InputError("filler: the files hold no text.")
        self.fingerprint = digest(self._documents)
        if len(self._documents) == 1:
            # A lone document is rotated and not shuffled. This phrase is hashed into stored ids.
            self.fingerprint = digest(self.fingerprint, "read from a place of each repeat's own")

    @abstractmethod
    def read(self, files: Sequence[str]) -> Iterable[str]:
        """Return the text of each document. `files` are the suite's glob patterns, if it gives any."""

    def documents(self, seed: int, start: float = 0) -> Iterator[str]:
        """Yield the documents shuffled. A lone document is read from `start` to its end, and then wraps round."""
        if len(self._documents) == 1:
            (text,) = self._documents
            cut = next_boundary(text, int(start * len(text))) if start else 0
            return filter(None, [text[cut:], text[:cut].rstrip()])
        return iter(Random(seed).sample(self._documents, len(self._documents)))


class PythonDocs(DocumentSource):
    """The language reference that comes with Python, with one document for each topic."""

    def read(self, files: Sequence[str]) -> Iterable[str]:
        from pydoc_data.topics import topics

        # Their lines are hard-wrapped, and are joined here so that no cut falls inside a sentence.
        return (re.sub(r"(?<=[\w,.])\n(?=[A-Za-z])", " ", topics[name]) for name in sorted(topics))


class UserFiles(DocumentSource):
    """The user's own files, with one document for each."""

    def read(self, files: Sequence[str]) -> Iterable[str]:
        paths = matching_files(files, key="filler", example="docs/**/*.md")
        if sum(path.stat().st_size for path in paths) > MAX_FILE_BYTES:
            raise InputError(
                f"filler: the files are over the limit of {MAX_FILE_BYTES // 10**6} MB. Name fewer."
            )
        texts = {path: read_text(path).strip() for path in paths}
        for path, text in texts.items():
            # This refuses now, and by its name, a file that could not be cut later.
            list(sentence_starts(text, source=str(path)))
        if log := next((path for path, text in texts.items() if _is_chat_log(path, text)), None):
            self.warnings = (
                f"The filler {log.name} is a chat log, and would be pasted into one message as raw JSON. To test "
                f"its conversations turn by turn, replace filler with conversations: {{file: {log.name}}}.",
            )
        return texts.values()


def _is_chat_log(path: Path, text: str) -> bool:
    try:
        return text.startswith(("[", "{")) and bool(read_logs([path]))
    except InputError:
        return False


def _deduplicate(texts: Iterable[str]) -> list[str]:
    """Drop empty documents, copies of a whole document, and each long paragraph that has come before."""
    seen: set[str] = set()
    documents = []
    for text in dict.fromkeys(texts):
        kept = []
        for paragraph in re.split(r"\n[ \t]*\n", text):
            words = " ".join(paragraph.split())
            if len(words) < MIN_DEDUPLICATED_PARAGRAPH or words not in seen:
                kept.append(paragraph)
            seen.add(words)
        documents.append("\n\n".join(kept).strip())
    return [document for document in documents if document]
