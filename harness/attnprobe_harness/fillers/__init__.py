"""The sources of filler, by their name in a suite."""

from attnprobe_harness.fillers.base import FillerSource
from attnprobe_harness.fillers.documents import PythonDocs, UserFiles
from attnprobe_harness.fillers.prose import Prose

FILLERS: dict[str, type[FillerSource]] = {"prose": Prose, "python-docs": PythonDocs, "files": UserFiles}
