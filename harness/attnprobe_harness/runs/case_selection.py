"""Chooses which cases a sweep runs next. The grid runs them all at once, and `adaptive.py` goes in rounds."""

from collections.abc import Callable, Mapping
from typing import Protocol

from attnprobe_harness.store.outcomes import CaseOutcome
from attnprobe_harness.trials.case import Case

ReadOutcomes = Callable[[], Mapping[str, CaseOutcome]]  # It returns the cases that have run, by id.


class CaseSelector(Protocol):
    """The part of a sweep that decides which cases to run."""

    def next_cases(self, read_outcomes: ReadOutcomes) -> list[Case]:
        """Return the cases to run next, or none to end the sweep.

        `read_outcomes` gives the replies and verdicts so far. A case may be a new one that is built from them.
        """


class GridSelector:
    """Selects all of its cases in the first round."""

    def __init__(self, cases: list[Case]) -> None:
        self._left = cases

    def next_cases(self, read_outcomes: ReadOutcomes) -> list[Case]:
        cases, self._left = self._left, []
        return cases
