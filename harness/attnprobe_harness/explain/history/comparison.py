"""Compares the trials on a changed history with those on the unchanged one, paired within each conversation."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from attnprobe_harness.analysis.pairing import conservative_paired_change, worst_trial_of_each_case
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.scoring.outcome import UsualDefects, applicable_trials, obeyed
from attnprobe_harness.stats.differences import ALPHA
from attnprobe_harness.stats.intervals import Interval, clustered_rate
from attnprobe_harness.store.tables import RunTables, pool_shared_fillers

OUTCOME_COLUMNS = [
    "case_id",
    "request_id",
    "rule_id",
    "arm",
    "repeat",
    "length",
    "grid_turn",
    "turn",
    "status",
    "obeyed",
]
SIDES = ["before", "after"]


@dataclass(frozen=True, slots=True)
class Comparison:
    """What one change to the history did to adherence. summary.json has these fields by name."""

    before: Interval  # This is the adherence on the unchanged history.
    after: Interval
    change: Interval  # Its bounds hold whichever way the trials with no verdict would have gone.
    # The change would be estimated within these two, whichever way those trials would have gone.
    change_range: list[float]
    pairs: int  # Both trials of these have a verdict.
    unknown_pairs: int
    conversations: int


def case_outcomes(tables: RunTables, usual_defects: UsualDefects) -> pd.DataFrame:
    """Return a row for each planned case that its rule applies to, by its id. `obeyed` is NA with no verdict."""
    trials = tables.trials.assign(obeyed=obeyed(tables.trials, tables.meta.suite, usual_defects))
    rows = pd.concat([trials[OUTCOME_COLUMNS], tables.missing[OUTCOME_COLUMNS]], ignore_index=True)
    if isinstance(tables.meta.suite.turns, tuple):
        # In the sweep alone, a prohibition's case also stands for the unlisted turns before its own.
        rows = rows[(rows["turn"] == rows["grid_turn"]).fillna(True)]
    cases = pool_shared_fillers(applicable_trials(worst_trial_of_each_case(rows)), tables.meta)
    return cases.assign(request_id=cases["request_id"].fillna(cases["case_id"])).set_index("case_id")


def compare(outcomes: pd.DataFrame, unchanged_ids: Mapping[str, str], rule: Rule) -> Comparison | None:
    """Return the change in adherence, or None if no pair has its two verdicts.

    `unchanged_ids` maps the id of each changed case to that of the unchanged one. `outcomes` has both kinds.
    """
    pairs = _pairs(outcomes, unchanged_ids)
    if rule.kind == "prohibition":
        # As everywhere, one break of a prohibition spoils its conversation, and an unknown reply may hide one.
        worst = pairs.fillna(dict.fromkeys(SIDES, 0.5)).groupby("repeat", as_index=False)[SIDES].min()
        pairs = worst.replace({side: {0.5: float("nan")} for side in SIDES})
    known = pairs.dropna(subset=SIDES)
    if known.empty:
        return None
    before, after = pairs["before"], pairs["after"]
    value = float((known["after"] - known["before"]).mean())
    bounds = conservative_paired_change(after, before, pairs["repeat"], ALPHA / 2)
    lowest = float((after.fillna(0) - before.fillna(1)).mean())
    highest = float((after.fillna(1) - before.fillna(0)).mean())
    return Comparison(
        before=clustered_rate(known["before"], known["repeat"]),
        after=clustered_rate(known["after"], known["repeat"]),
        change=Interval(
            value,
            None if bounds.low is None else min(bounds.low, value),
            None if bounds.high is None else max(bounds.high, value),
        ),
        change_range=[min(lowest, value), max(highest, value)],
        pairs=len(known),
        unknown_pairs=len(pairs) - len(known),
        conversations=known["repeat"].nunique(),
    )


def _pairs(outcomes: pd.DataFrame, unchanged_ids: Mapping[str, str]) -> pd.DataFrame:
    """Return each pair's conversation and its two verdicts, as 1, 0 or NaN."""
    kept = {
        changed: old
        for changed, old in unchanged_ids.items()
        if changed in outcomes.index and old in outcomes.index
    }
    before, after = outcomes.loc[list(kept.values())].reset_index(), outcomes.loc[list(kept)].reset_index()
    pairs = pd.DataFrame(
        {
            "repeat": before["repeat"],
            "before": before["obeyed"].astype(float),
            "after": after["obeyed"].astype(float),
        }
    )
    # Identical greedy prompts are one pair. Compaction can make them so in different conversations.
    return pairs[~pd.concat([before["request_id"], after["request_id"]], axis=1).duplicated()]
