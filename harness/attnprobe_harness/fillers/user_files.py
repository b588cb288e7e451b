"""The user's own documents."""

import glob
from collections.abc import Iterable, Sequence
from pathlib import Path

from attnprobe_harness.errors import InputError
from attnprobe_harness.fillers.sentences import sentence_starts
from attnprobe_harness.fillers.source import Documents
from attnprobe_harness.schema.base import MAX_FILE_BYTES, read_text


class UserFiles(Documents):
    def read(self, files: Sequence[str]) -> Iterable[str]:
        paths: set[Path] = set()
        for pattern in files:
            matches = [Path(name) for name in glob.glob(pattern, recursive=True)]  # noqa: PTH207
            found = {path for path in matches if path.is_file()}
            if not found:
                raise InputError(f"filler: no file matches {pattern}. Write a pattern such as docs/**/*.md.")
            paths |= found
        if sum(path.stat().st_size for path in paths) > MAX_FILE_BYTES:
            raise InputError(
                f"filler: the files are over the limit of {MAX_FILE_BYTES // 10**6} MB. Name fewer."
            )
        texts = {path: read_text(path).strip() for path in sorted(paths)}
        for path, text in texts.items():
            list(sentence_starts(text, str(path)))  # refuses now, and by name, what could not be cut later
        return texts.values()
