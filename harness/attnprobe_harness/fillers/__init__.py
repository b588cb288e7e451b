"""The sources of filler, by their name in a suite."""

from attnprobe_harness.fillers.prose import Prose
from attnprobe_harness.fillers.python_docs import PythonDocs
from attnprobe_harness.fillers.source import FillerSource
from attnprobe_harness.fillers.user_files import UserFiles

FILLERS: dict[str, type[FillerSource]] = {"prose": Prose, "python-docs": PythonDocs, "files": UserFiles}
