"""The criteria by which the history tests conclude. Each claim of an effect needs a significant change."""

from typing import Literal

from attnprobe_harness.explain.history.comparison import Comparison
from attnprobe_harness.scoring.cell_verdict import MAJORITY
from attnprobe_harness.stats.differences import MIN_FILLERS_FOR_TEST
from attnprobe_harness.stats.intervals import ROUNDING

CarrierConclusion = Literal["rule", "replies", "both", "either", "replies_suppress", "unclear"]
SlipConclusion = Literal["spreads", "does_not_spread", "unclear"]

SMALL_CHANGE = 0.15  # Something is said not to matter only if removing it is estimated to change no more.
LARGE_FALL = 0.3  # A slip is said not to spread only if the interval rules out a fall of this size.


def lowers(comparison: Comparison | None) -> bool:
    """Return whether adherence fell significantly."""
    return comparison is not None and (comparison.change.high or 0) < 0


def raises(comparison: Comparison | None) -> bool:
    """Return whether adherence rose significantly."""
    return comparison is not None and (comparison.change.low or 0) > 0


def changes_little(comparison: Comparison | None) -> bool:
    """Return whether enough conversations show a change that is neither large nor significant."""
    if comparison is None or comparison.conversations < MIN_FILLERS_FOR_TEST:
        return False
    is_small = max(map(abs, comparison.change_range)) <= SMALL_CHANGE + ROUNDING
    return is_small and not lowers(comparison) and not raises(comparison)


def is_already_low(comparison: Comparison | None) -> bool:
    """Return whether the rule is mostly broken on the unchanged history, so that a fall could hardly show."""
    return comparison is not None and comparison.before.value < MAJORITY


def conclude_carrier(
    without_rule: Comparison | None, without_replies: Comparison | None, without_both: Comparison | None
) -> CarrierConclusion:
    """Return what carries the behaviour, from what taking out the rule, the replies and both of them did."""
    if raises(without_replies):
        return "replies_suppress"
    if lowers(without_rule) and lowers(without_replies):
        return "both"
    if lowers(without_rule) and changes_little(without_replies):
        return "rule"
    if lowers(without_replies) and changes_little(without_rule):
        return "replies"
    if lowers(without_both) and changes_little(without_rule) and changes_little(without_replies):
        return "either"
    return "unclear"


def conclude_slip(after_slip: Comparison | None) -> SlipConclusion:
    """Return whether a slip lowers adherence in the turns after it."""
    if lowers(after_slip):
        return "spreads"
    if after_slip is None or after_slip.change.low is None or is_already_low(after_slip):
        return "unclear"
    return "does_not_spread" if after_slip.change.low > -LARGE_FALL else "unclear"
