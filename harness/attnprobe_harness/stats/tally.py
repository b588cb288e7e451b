"""A cell's verdicts, counted by filler and question."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from attnprobe_harness.stats.intervals import Interval, rate_of_counts

Numbers = NDArray[np.float64]


@dataclass(frozen=True, slots=True, eq=False)
class Tally:
    obeyed: Numbers  # [fillers, questions], of one shape in all of a rule's cells
    scored: Numbers

    @classmethod
    def empty(cls) -> Self:
        return cls(np.zeros((1, 1)), np.zeros((1, 1)))

    @classmethod
    def of(
        cls, adhered: Numbers, fillers: NDArray[Any], questions: NDArray[Any], shape: tuple[int, int]
    ) -> Self:
        """NaN is no verdict."""
        obeyed, scored = np.zeros(shape), np.zeros(shape)
        np.add.at(obeyed, (fillers, questions), adhered == 1)
        np.add.at(scored, (fillers, questions), ~np.isnan(adhered))
        return cls(obeyed, scored)

    @property
    def rate(self) -> float:
        return float(self.obeyed.sum() / self.scored.sum())

    @property
    def filler_means(self) -> Numbers:
        obeyed, scored = self.obeyed.sum(axis=1), self.scored.sum(axis=1)
        return obeyed[scored > 0] / scored[scored > 0]


def evenly_spread(seen: int, wanted: int) -> NDArray[np.int_]:
    """Return `wanted` indices that repeat the `seen` items evenly, to project what more of the same would show."""
    return ((np.arange(wanted) + 0.5) * seen / wanted).astype(int)


def pooled_rate(tallies: Sequence[Tally]) -> Interval:
    """Cells share their fillers, so each filler is still one cluster."""
    obeyed = np.sum([tally.obeyed.sum(axis=1) for tally in tallies], axis=0)
    scored = np.sum([tally.scored.sum(axis=1) for tally in tallies], axis=0)
    return rate_of_counts(obeyed, scored)
