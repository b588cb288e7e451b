"""The language reference that comes with Python."""

import re
from collections.abc import Iterable, Sequence

from attnprobe_harness.fillers.source import Documents


class PythonDocs(Documents):
    def read(self, files: Sequence[str]) -> Iterable[str]:
        from pydoc_data.topics import topics

        # Their lines are wrapped by hand.
        return (re.sub(r"(?<=[\w,.])\n(?=[A-Za-z])", " ", topics[name]) for name in sorted(topics))
