"""The difference in adherence between paired trials, with each filler as one independent draw.

The verdict and the interval come from one test, the sign-flip test: were two sides alike, each filler's net change
would be as likely with the other sign. The interval holds every change that this test would not rule out.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from attnprobe_harness.stats.intervals import ROUNDING, Interval, widened, wilson, with_unseen
from attnprobe_harness.stats.tally import Numbers, evenly_spread

ALPHA = 0.05
FEW_FILLERS = 6  # fewer can all lean one way by chance, over 1 time in 20
MANY_FILLERS = 20  # Among fewer, a kind of filler that is one in seven goes undrawn over 1 time in 20.
NEGLIGIBLE = 1e-18
MOST_SUBSETS, FEWEST_SUBSETS, MOST_MEMBERS = 8192, 400, 10_000_000
MOST_FILLERS_PLANNED = 1000


@dataclass(frozen=True, slots=True)
class Difference:
    change: Interval
    p_lower: float  # one-sided: the chance of a fall this large, were the two sides alike
    p_higher: float
    pairs: int  # It is 0 where the test is unpaired.
    fillers: int

    @property
    def direction(self) -> str | None:
        """By the two-sided test."""
        return "lower" if self.p_lower <= ALPHA / 2 else "higher" if self.p_higher <= ALPHA / 2 else None


def difference(changes: ArrayLike, pairs: ArrayLike, tail: float = ALPHA / 2) -> Difference | None:
    """From each filler's net count of pairs that improved, and its count of pairs.

    The interval lies under 0 exactly when `p_lower` is at most `tail`, and likewise above it.
    """
    sums, sizes = np.asarray(changes, float), np.asarray(pairs, float)
    sums, sizes = sums[sizes > 0], sizes[sizes > 0]
    if not len(sizes):
        return None
    mean, (p_lower, p_higher) = float(sums.sum() / sizes.sum()), _sign_flip(sums)
    change = Interval(mean, None, None)
    if len(sizes) > 1:
        low, high = _ends(sums, sizes, tail)
        # With many fillers the ends come from a sample of the flips, but the test of 0 itself is exact.
        low = max(low, ROUNDING) if p_higher <= tail else min(low, 0.0)
        high = min(high, -ROUNDING) if p_lower <= tail else max(high, 0.0)
        change = Interval(mean, low, high)
    return Difference(change, p_lower, p_higher, int(sizes.sum()), len(sizes))


def fillers_to_show_a_fall(changes: ArrayLike, alpha: float) -> int | None:
    """How many fillers it takes for the fall to be significant, if more of them change as these did."""
    sums = np.sort(np.asarray(changes, float))
    count = len(sums) + 1
    while count <= MOST_FILLERS_PLANNED:
        alike = sums[evenly_spread(len(sums), count)]
        if _sign_flip(alike)[0] <= alpha:
            return count
        count += math.ceil(count / 20)
    return None


def _ends(sums: Numbers, sizes: Numbers, tail: float) -> tuple[float, float]:
    """Flipping a set of fillers raises the total just where their mean lies under the change being tested."""
    count, mean, subsets = len(sizes), float(sums.sum() / sizes.sum()), _subsets(len(sizes))
    # The empty set is as extreme as the data whatever the change, so it takes one place in each tail.
    if (beyond := math.floor(tail * (len(subsets) + 1) + ROUNDING) - 1) < 0:
        return -1.0, 1.0
    means = np.sort(subsets @ sums / (subsets @ sizes))
    # Pairs that agree leave no spread, and still do not rule out one that differs.
    least, unseen = wilson(0, sizes.sum()).high or 0, wilson(0, count).high or 0
    ends = [float(means[beyond]), float(means[-1 - beyond])]
    if not sums.any():
        ends += [-unseen, unseen]
    elif count < MANY_FILLERS or means[0] * means[-1] > 0:
        # Nor do a few fillers, or many that all change one way, rule out a kind that changes not at all, or wholly.
        ends += with_unseen(mean, unseen)
    return widened(mean, ends, least)


@lru_cache(maxsize=4)
def _subsets(count: int) -> Numbers:
    """[subsets, fillers], none of them empty: all that there are, or else a seeded sample."""
    if 2**count <= MOST_SUBSETS:
        return (np.arange(1, 2**count)[:, None] >> np.arange(count) & 1).astype(float)
    draws = max(min(MOST_SUBSETS, MOST_MEMBERS // count), FEWEST_SUBSETS)
    drawn = np.random.default_rng(0).integers(2, size=(draws, count), dtype=np.int8)
    return drawn[drawn.any(axis=1)].astype(float)


def _sign_flip(sums: Numbers) -> tuple[float, float]:
    """The exact one-sided chances of a fall and of a rise this large."""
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
