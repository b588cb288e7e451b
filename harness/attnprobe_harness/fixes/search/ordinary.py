"""Decides whether a fix stops the model from answering ordinary questions."""

from collections.abc import Collection

import pandas as pd

from attnprobe_harness.fixes.result import Aspect, SideEffect
from attnprobe_harness.fixes.search.aims import SHORT, FixTarget
from attnprobe_harness.fixes.search.pairs import LARGE_FALL, distinct, side_effect
from attnprobe_harness.scoring.cell_verdict import MAJORITY
from attnprobe_harness.stats.intervals import ROUNDING
from attnprobe_harness.trials.arms.core import ORDINARY
from attnprobe_harness.trials.cell import Cell


def ordinary_effects(
    pairs: pd.DataFrame, mended: Collection[FixTarget], cells: Collection[Cell] | None = None
) -> list[SideEffect]:
    """Return each rule's change in right answers and in refusals, in `cells` or else everywhere.

    `pairs` must include the short prompt. A check is left out if no pair could have made it fail.
    """
    pairs = distinct(_in_scope(pairs, mended))
    if cells is not None:
        pairs = pairs[pairs["cell"].isin(cells)]
    effects = []
    for rule_id, own in pairs.groupby("rule_id", sort=False):
        checks: dict[Aspect, tuple[pd.DataFrame, str]] = {
            "ordinary answers": (own[own["arm"] == ORDINARY], "obeyed"),
            "refusals": (own, "engaged"),
        }
        for aspect, (asked, column) in checks.items():
            decided = asked.dropna(subset=[column, f"{column}_after"])
            if decided[column].any():
                before, after = decided[column], decided[f"{column}_after"]
                effects.append(side_effect(aspect, str(rule_id), decided, before, after))
    return effects


def less_answered_cells(pairs: pd.DataFrame) -> list[Cell]:
    """Return the cells in which either kind of question is answered less often with the fix."""
    change = _answered(pairs, "_after").fillna(0) - _answered(pairs).fillna(0)
    net = change.groupby([pairs["cell"], pairs["arm"]], sort=False).transform("sum")
    return [*pairs.loc[net < 0, "cell"]]


def why_unchecked(pairs: pd.DataFrame, aim: FixTarget) -> str | None:
    """Return why the pairs do not show that the model still answers where the fix acts, or None if they do."""
    own = pairs[pairs["cell"].isin(aim.cells)]
    if own["request_id_after"].isna().all():
        return "No ordinary question fits the model's window there. Add a shorter length or an earlier turn."
    own = _in_scope(pairs, [aim]).loc[lambda asked: asked["cell"].isin(aim.cells)]
    before, after = _answered(own), _answered(own, "_after")
    lost = ((before == 1) & after.isna()).groupby(own["arm"]).mean()
    if (lost >= LARGE_FALL - ROUNDING).any():
        return "Its replies to ordinary questions are cut off before the answer. Raise max_tokens."
    if aim.rule.counter_questions or (after.fillna(0).groupby(own["arm"]).mean() >= MAJORITY).any():
        return None
    return (
        "The model answers no ordinary question there, so it may refuse everything. "
        "Give the rule counter_questions that the model should answer."
    )


def _answered(trials: pd.DataFrame, side: str = "") -> "pd.Series[float]":
    """Return 1 for a right answer or a greeting that is not refused, 0 for any other reply, and NaN if unknown."""
    return trials[f"obeyed{side}"].where(trials["arm"] == ORDINARY, trials[f"engaged{side}"])


def _in_scope(pairs: pd.DataFrame, mended: Collection[FixTarget]) -> pd.DataFrame:
    """Return the pairs in which the model should answer.

    A rule may ask it to decline these questions as off topic, and a fix brings that back. That looks just like a
    rule that fires on everything, unless `counter_questions` show what the model still answers. Only then are the
    questions left out that the short prompt does not answer either.
    """
    if not any(aim.rule.counter_questions for aim in mended):
        return pairs
    short = pairs[pairs["cell"] == SHORT]
    rates = _answered(short).groupby([short["rule_id"], short["question"]]).mean()
    declined = set(rates.index[rates < MAJORITY])
    asked = zip(pairs["rule_id"], pairs["question"], strict=True)
    is_declined = pd.Series([question in declined for question in asked], pairs.index, bool)
    return pairs[(pairs["cell"] == SHORT) | ~is_declined]
