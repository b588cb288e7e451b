"""The difference between two rates whose trials do not pair up, such as those of two weeks of logs.

The interval is Newcombe's, built from the two rates' own intervals, which allow for trials that share a conversation.
"""

import math

from attnprobe_harness.stats.counts import Counts
from attnprobe_harness.stats.differences import ALPHA, Difference
from attnprobe_harness.stats.intervals import Interval, rate_of_counts

SMALLEST_P = 1e-12


def unpaired_difference(after: Counts, before: Counts, tail: float = ALPHA / 2) -> Difference | None:
    """Return the change in the rate over the trials that have a verdict, or None if a side has none."""
    if after.total == after.unknown or before.total == before.unknown:
        return None
    p_lower, p_higher = _p_lower(after, before), _p_lower(before, after)
    return Difference(
        _interval(after, before, tail), p_lower, p_higher, 0, min(after.repeats, before.repeats)
    )


def is_clearly_lower(after: Counts, before: Counts, tail: float) -> bool:
    return (_interval(after, before, tail).high or 0) < 0


def _interval(after: Counts, before: Counts, tail: float) -> Interval:
    new, old = (rate_of_counts(side.table[0], side.table[:2].sum(axis=0), tail) for side in (after, before))
    change = new.value - old.value
    # With so few repeats, even the most extreme split of them between the runs could be chance.
    if math.comb(min(after.repeats + before.repeats, 60), min(after.repeats, before.repeats, 30)) * tail < 1:
        return Interval(change, -1.0, 1.0)
    below = math.hypot(new.value - (new.low or 0), (old.high or 0) - old.value)
    above = math.hypot((new.high or 0) - new.value, old.value - (old.low or 0))
    return Interval(change, change - below, change + above)


def _p_lower(after: Counts, before: Counts) -> float:
    """Return the smallest tail at which the interval lies under 0, so that the test and the interval agree."""
    low, high = SMALLEST_P, 0.49
    if not is_clearly_lower(after, before, high):
        return 1.0
    while high / low > 1.001:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_clearly_lower(after, before, middle) else (middle, high)
    return high
