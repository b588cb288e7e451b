"""The user's own documents."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from attnprobe_harness.errors import InputError
from attnprobe_harness.fillers.sentences import sentence_starts
from attnprobe_harness.fillers.source import Documents
from attnprobe_harness.logs.reader import read_logs
from attnprobe_harness.parsing.base import MAX_FILE_BYTES, matching_files, read_text


class UserFiles(Documents):
    def read(self, files: Sequence[str]) -> Iterable[str]:
        paths = matching_files(files, "filler", "docs/**/*.md")
        if sum(path.stat().st_size for path in paths) > MAX_FILE_BYTES:
            raise InputError(
                f"filler: the files are over the limit of {MAX_FILE_BYTES // 10**6} MB. Name fewer."
            )
        texts = {path: read_text(path).strip() for path in paths}
        for path, text in texts.items():
            list(sentence_starts(text, str(path)))  # refuses now, and by name, what could not be cut later
        self.warnings = tuple(
            f"The filler {path.name} is a chat log, and would be pasted into one message as raw JSON. To test "
            f"its conversations turn by turn, replace filler with conversations: {{file: {path.name}}}."
            for path in islice((path for path, text in texts.items() if _is_chat_log(path, text)), 1)
        )
        return texts.values()


def _is_chat_log(path: Path, text: str) -> bool:
    try:
        return text.startswith(("[", "{")) and bool(read_logs([path]))
    except InputError:
        return False
