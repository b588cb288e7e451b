"""A planner says which cases to run next. The grid is the one that answers once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Protocol

from attnprobe_harness.spec.suite import Suite
from attnprobe_harness.store.export.outcomes import CaseOutcome
from attnprobe_harness.trials.arms import ARMS
from attnprobe_harness.trials.arms.core import Placing
from attnprobe_harness.trials.case import Case, Condition
from attnprobe_harness.trials.cell import Cell

ReadOutcomes = Callable[[], Mapping[str, CaseOutcome]]  # It returns the cases that have run, by id.


class Planner(Protocol):
    def next_cases(self, read_outcomes: ReadOutcomes) -> list[Case]:
        """Return the cases to run next, or none to end the sweep."""


class GridPlanner:
    def __init__(self, cases: list[Case]) -> None:
        self._left = cases

    def next_cases(self, read_outcomes: ReadOutcomes) -> list[Case]:
        cases, self._left = self._left, []
        return cases


def grid(suite: Suite, lengths: Sequence[int], controls: bool) -> Iterator[Condition]:
    arms = [arm for arm in ARMS.values() if arm.wanted(suite) and (controls or not arm.control)]
    payloads = [payload.id for payload in suite.payloads]
    places: list[tuple[Placing, Cell]] = [("without filler", Cell(payload_id=p)) for p in (None, *payloads)]
    for length, density in product(lengths, suite.noise_density):
        for payload, depth in product(payloads or (None,), suite.swept_depths):
            places.append(("in each cell", Cell(length, depth, payload, density)))
        places.append(("at each length", Cell(length, noise_density=density)))
    for rule, (placing, cell), arm in product(suite.rules, places, arms):
        if arm.placed == placing:
            yield Condition(rule, arm, cell)
