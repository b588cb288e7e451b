"""The difference in adherence between paired trials, with each filler as one independent draw."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from harness.analysis.intervals import ROUNDING, Interval, wilson, with_unseen
from harness.analysis.tally import Numbers

ALPHA = 0.05
FEW_FILLERS = 6  # fewer can all lean one way by chance, over 1 time in 20
NEGLIGIBLE = 1e-18


@dataclass(frozen=True, slots=True)
class Difference:
    change: Interval
    p_lower: float  # one-sided: the chance of a fall this large, were the two sides alike
    p_higher: float
    pairs: int
    fillers: int

    @property
    def direction(self) -> str | None:
        """By the two-sided test."""
        return "lower" if self.p_lower <= ALPHA / 2 else "higher" if self.p_higher <= ALPHA / 2 else None


def difference(changes: ArrayLike, pairs: ArrayLike) -> Difference | None:
    """From each filler's net count of pairs that improved, and its count of pairs."""
    sums, sizes = np.asarray(changes, float), np.asarray(pairs, float)
    sums, sizes = sums[sizes > 0], sizes[sizes > 0]
    if not len(sizes):
        return None
    return Difference(_interval(sums, sizes), *_sign_flip(sums), int(sizes.sum()), len(sizes))


def _interval(sums: Numbers, sizes: Numbers) -> Interval:
    count, mean = len(sizes), float(sums.sum() / sizes.sum())
    if count < 2:
        return Interval(mean, None, None)
    error = math.sqrt(count / (count - 1) * ((sums - mean * sizes) ** 2).sum()) / sizes.sum()
    # Pairs that agree leave no variance, and still do not rule out one that differs.
    half = float(max(stdtrit(count - 1, 0.975) * error, wilson(0, sizes.sum()).high or 0))
    ends, unseen = [mean - half, mean + half], wilson(0, count).high or 0
    if count < FEW_FILLERS or not sums.any():
        ends += [mean - unseen, mean + unseen]
    elif error < ROUNDING:
        # Nor do fillers that agree rule out a kind that changes not at all, or wholly.
        ends += with_unseen(mean, unseen)
    return Interval(mean, max(min(ends), -1.0), min(max(ends), 1.0))


def _sign_flip(sums: Numbers) -> tuple[float, float]:
    """Exact: were the two sides alike, each filler's net change would be as likely with the other sign."""
    chances, first = np.ones(1), 0  # of each total of the gains, from `first` on
    for size in np.abs(sums[sums != 0]).astype(int):
        chances = (np.append(chances, np.zeros(size)) + np.append(np.zeros(size), chances)) / 2
        kept = np.flatnonzero(chances > NEGLIGIBLE)
        chances, first = chances[kept[0] : kept[-1] + 1], first + int(kept[0])
    totals, gains = first + np.arange(len(chances)), sums[sums > 0].sum()
    lower, higher = (
        float(np.clip(chances[side].sum(), NEGLIGIBLE, 1)) for side in (totals <= gains, totals >= gains)
    )
    return lower, higher
