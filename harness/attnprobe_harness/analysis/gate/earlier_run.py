"""Holds a rule to an earlier run."""

from dataclasses import replace

import pandas as pd

from attnprobe_harness.analysis.gate.criterion import Criterion, Outcome, Ruling
from attnprobe_harness.analysis.pairing import changes_by_filler
from attnprobe_harness.stats.differences import Difference, difference, fillers_to_show_a_fall
from attnprobe_harness.stats.intervals import ROUNDING

MAX_DROP = 0.1


def against_earlier(
    rule_id: str, paired: pd.DataFrame, alpha: float, max_drop: float, fillers_repeat: bool
) -> Criterion:
    verdicts = paired[["adhered", "earlier"]]
    # One stored reply in both runs has changed in nothing, whatever its verdict would be.
    same_reply = (paired["request_id"] == paired["earlier_request"]) & (
        paired["timestamp"] == paired["earlier_timestamp"]
    )
    unchanged = same_reply.fillna(False) & verdicts.isna().all(axis=1)
    paired = paired.assign(**{name: verdicts[name].mask(unchanged, False) for name in ("adhered", "earlier")})

    def ruling(obeyed: bool) -> Ruling:
        changes, sizes = changes_by_filler(paired.fillna({"adhered": obeyed, "earlier": not obeyed}))
        found = judge_fall(difference(changes, sizes, tail=alpha), alpha, max_drop)
        if found.outcome != "undecided" or not len(sizes):
            return found
        if fillers_repeat:  # more repeats would read the same ones again
            return replace(found, needs_documents=True)
        return replace(found, repeats_needed=fillers_to_show_a_fall(changes, alpha))

    unknown = int(paired[["adhered", "earlier"]].isna().sum().sum())
    return Criterion(rule_id, "baseline", alpha, ruling(True), ruling(False), unknown)


def judge_fall(found: Difference | None, alpha: float, max_drop: float = MAX_DROP) -> Ruling:
    if found is None:
        return Ruling("undecided")
    # With so few fillers no fall could be significant, and passing would claim that none was there.
    tolerated = 0 if 0.5**found.fillers > alpha else max_drop
    outcome: Outcome = "passed"
    if found.p_lower <= alpha:
        outcome = "failed"
    elif found.change.value < -tolerated - ROUNDING:
        outcome = "undecided"
    return Ruling(outcome, found.change.value, difference=found)
