"""Reads the messages that stored replies answer. A run's tables leave them out, since they are large."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path

from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.store.folder import RunFolder, open_run
from attnprobe_harness.store.replies import history_of


class HistoryReader:
    """Reads the histories of one open run."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run

    def messages(self, measurement_id: str) -> list[Message]:
        """Return the messages of the prompt that a measurement's reply answers."""
        return history_of(self._run, measurement_id)

    @cached_property
    def simulated_user_texts(self) -> frozenset[str]:
        """Return all that a model wrote as the user. Those are the replies that are neither scored nor assessments."""
        query = """
            SELECT response FROM measured_replies WHERE spans = '{}' AND response != ''
            AND measurement_id NOT IN (SELECT measurement_id FROM trials)
            AND measurement_id NOT IN (SELECT value FROM assessments, json_each(attempts))
        """
        return frozenset(response for (response,) in self._run.database.execute(query))


OpenHistories = Callable[[], AbstractContextManager[HistoryReader]]


@contextmanager
def open_histories(path: Path) -> Iterator[HistoryReader]:
    """Open a run folder to read its histories."""
    with open_run(path) as run:
        yield HistoryReader(run)
