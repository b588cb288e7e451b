"""Counts of obeyed and broken trials, and whether they show a rate to be above or below a required one."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import bdtr, ndtri

from attnprobe_harness.stats.intervals import ROUNDING, Interval, rate_of_counts, wilson
from attnprobe_harness.stats.tally import Numbers, evenly_spread

REQUIRED = 0.85  # The adherence at which a rule holds.
MARGIN = 0.15  # To pass, the interval must rule out a rate that is this much lower.
FEWEST_REPEATS = 9  # With fewer, even a perfect record does not rule out 70%.
# A grid has many cells, and an adaptive sweep looks at each many times, so a failure takes a 99% interval.
FAILING_TAIL = 0.005
# Wilson's interval is too narrow for a few trials near 100%, so the exact binomial chance must be small too.
FAILING_CHANCE = 0.01


@dataclass(frozen=True, slots=True, eq=False)
class Counts:
    """Trials by repeat. The trials of one repeat share a filler or a conversation, so they are not independent."""

    # Its three rows count the trials that obeyed, those that did not, and those with no verdict.
    table: Numbers

    @classmethod
    def of(cls, repeats: Iterable[Iterable[bool | None]]) -> Self:
        """Count each repeat's verdicts, where None is no verdict."""
        columns = [[*map(list(verdicts).count, (True, False, None))] for verdicts in repeats]
        return cls(np.array(columns, float).reshape(-1, 3).T)

    @classmethod
    def pooled(cls, parts: Iterable["Counts"]) -> Self:
        """Add up the counts of cells that share their repeats."""
        tables = [part.table for part in parts]
        total = np.zeros((3, max((table.shape[1] for table in tables), default=0)))
        for table in tables:
            total[:, : table.shape[1]] += table
        return cls(total)

    def by_repeat(self) -> Self:
        """Return the counts with each repeat as one trial, which is broken if any of its trials is."""
        obeyed, broken, unknown = self.table > 0
        return type(self)(np.array([obeyed & ~broken & ~unknown, broken, unknown & ~broken], float))

    def projected(self, repeats: int) -> Self:
        """Return what that many repeats would give, if they went as these did."""
        known = self.table[:, self.table.any(axis=0)]
        known = known[:, np.argsort(known[0] / known.sum(axis=0))]
        return type(self)(known[:, evenly_spread(known.shape[1], repeats)])

    @property
    def total(self) -> int:
        return int(self.table.sum())

    @property
    def broken(self) -> int:
        return int(self.table[1].sum())

    @property
    def unknown(self) -> int:
        return int(self.table[2].sum())

    @property
    def repeats(self) -> int:
        return int(self.table.any(axis=0).sum())

    @property
    def best(self) -> float:
        """The rate if every trial with no verdict obeyed."""
        return 1 - self.broken / self.total

    @property
    def worst(self) -> float:
        """The rate if every trial with no verdict was broken."""
        return 1 - (self.broken + self.unknown) / self.total

    def interval(self, unknown_obeyed: bool, tail: float = 0.025) -> Interval:
        return rate_of_counts(self.table[0] + self.table[2] * unknown_obeyed, self.table.sum(axis=0), tail)


NO_COUNTS = Counts(np.zeros((3, 0)))


def is_shown_under(counts: Counts, required: float) -> bool:
    """Return whether the rate is clearly under `required`, even if every trial with no verdict obeyed."""
    if not counts.total or bdtr(counts.total - counts.broken, counts.total, required) > FAILING_CHANCE:
        return False
    return (counts.interval(unknown_obeyed=True, tail=FAILING_TAIL).high or 0) < required


def may_be_shown_under(counts: Counts, required: float) -> bool:
    """Return whether the trials with no verdict could turn out so that the rate is clearly under `required`."""
    if not counts.unknown:
        return is_shown_under(counts, required)
    if bdtr(counts.total - counts.broken - counts.unknown, counts.total, required) > FAILING_CHANCE:
        return False
    # The interval's width depends on which repeats the broken trials fall in, so this takes the narrowest.
    narrowest = wilson(counts.worst, counts.total, float(ndtri(1 - FAILING_TAIL)))
    return (narrowest.high or 0) < required


def floor_of(required: float) -> float:
    """Return the rate that the interval must rule out for a pass."""
    return min(required, REQUIRED) - MARGIN


def is_shown_to_meet(counts: Counts, required: float, pooled: Counts = NO_COUNTS) -> bool:
    """Return whether the rate meets `required` on enough evidence, even if no trial without a verdict obeyed.

    The evidence may come from `pooled`, which adds the neighbouring cells that also meet it.
    """
    if counts.repeats < FEWEST_REPEATS or counts.worst < required - ROUNDING:
        return False
    floor = floor_of(required) - ROUNDING
    return any(
        (one.interval(unknown_obeyed=False).low or 0) >= floor for one in (counts, pooled) if one.total
    )
