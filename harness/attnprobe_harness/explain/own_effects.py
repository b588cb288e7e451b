"""What a user's own intervention did in each cell, against the fresh unbiased trials of the same prompts."""

from typing import Any

import pandas as pd

from attnprobe_harness.explain.effects import Effect, effect, of, with_outcomes
from attnprobe_harness.store.tables import RunTables, by_filler
from attnprobe_harness.trials.arms.core import BASELINE, SWEEP
from attnprobe_harness.trials.cell import AXES

CHOSEN, RANDOM = "chosen_heads", "random_heads"
PLACE = ["rule_id", *AXES]


def own_effects(tables: RunTables, trial_ids: set[str]) -> pd.DataFrame:
    """A row for each cell and intervention."""
    trials = by_filler(tables.interventions[tables.interventions["trial_id"].isin(trial_ids)], tables.meta)
    rows, groups = [], with_outcomes(trials, tables.usual_defects).groupby(PLACE, dropna=False, sort=False)
    for _, cell in groups:
        # Identical greedy prompts are one trial.
        cell = cell[cell.index.isin(of(cell, "unbiased").drop_duplicates("request_id").index)]
        for name in (CHOSEN, RANDOM):
            if found := effect(of(cell, name), of(cell, "unbiased")):
                place: Any = cell[PLACE].iloc[0].to_dict()
                arm = BASELINE if pd.isna(place["length"]) and pd.isna(place["grid_turn"]) else SWEEP
                rows.append({"rule_id": place["rule_id"], "arm": arm, **place, **_columns(found)})
    return pd.DataFrame(rows).rename(columns={"grid_turn": "turn"})


def _columns(found: Effect) -> dict[str, Any]:
    return {
        "intervention": found.intervention,
        "n": found.n,
        "before": found.before,
        "adherence": found.adherence.value,
        "low": found.adherence.low,
        "high": found.adherence.high,
        "change": found.change.value,
        "change_low": found.change.low,
        "change_high": found.change.high,
        "degenerate": found.degenerate,
        "mass_before": found.mass_before,
        "mass": found.attention_mass,
    }
