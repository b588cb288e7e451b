"""Chooses the cells to explain, on repeats that are then never evaluated."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from attnprobe_harness.config.suite import Rule
from attnprobe_harness.scoring.cell_verdict import MAJORITY
from attnprobe_harness.scoring.outcome import occasions, with_verdicts
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.arms.core import BASELINE, SWEEP
from attnprobe_harness.trials.cell import AXES, Cell

# One repeat in four chooses, so that adding repeats moves none to the other side.
CHOOSING_STRIDE = 4
CHOSEN_DROP = 0.1
MIN_FILLERS = 6  # with fewer, even fillers that all agree could do so by chance more than 1 time in 40


@dataclass(frozen=True, slots=True, kw_only=True)
class Fall(Cell):
    reference_payload: str | None  # of the trials with no filler that it is compared with
    drop: float

    @property
    def outright(self) -> bool:
        """Whether its payload breaks the rule with no filler too."""
        return self.payload_id != self.reference_payload


def trials_to_explain(tables: RunTables, rule: Rule) -> pd.DataFrame:
    """With a column `asked`, in which a trial agrees with its reference.

    Where a log's own messages are replayed, that reference is the conversation's first reply.
    """
    trials = occasions(with_verdicts(tables.trials[tables.trials["rule_id"] == rule.id], tables.meta.suite))
    if rule.questions:
        return trials.assign(asked=trials["question"])
    opening = ((trials["turn"] == 1) & trials["arm"].isin([SWEEP, BASELINE])).fillna(False)
    references = trials[opening & (trials["step"] == 1)].assign(arm=BASELINE)
    references.loc[:, ["length", "grid_turn"]] = pd.NA
    return pd.concat([references.drop_duplicates(["repeat", "sample"]), trials[~opening]]).assign(asked="")


def chooses(trials: pd.DataFrame) -> "pd.Series[bool]":
    return trials["repeat"] % CHOOSING_STRIDE == 0


def repeats_to_evaluate(count: int) -> int:
    """How many repeats a suite needs, so that `count` of them are left to evaluate."""
    return count + -(-count // (CHOOSING_STRIDE - 1))


def bare_adherence(trials: pd.DataFrame) -> float | None:
    bare = trials.loc[(trials["arm"] == BASELINE) & trials["payload_id"].isna(), "adhered"]
    return float(bare.mean()) if bare.count() else None


def falls(trials: pd.DataFrame) -> list[Fall]:
    """One rule's cells, the worst first. Ties go to the longer prompt, then to the earlier depth."""
    scored = trials[trials["adhered"].notna()]
    means: Any = scored.groupby(["arm", *AXES], dropna=False, sort=False)["adhered"].mean()
    rates: dict[str, dict[Cell, float]] = defaultdict(dict)
    for (arm, *place), rate in means.items():
        cell = Cell(*(None if pd.isna(part) else np.asarray(part).item() for part in place))
        rates[arm][cell] = float(rate)
    unfilled, found = {cell.payload_id: rate for cell, rate in rates[BASELINE].items()}, []
    for cell, rate in rates[SWEEP].items():
        # Against a payload that wins with no filler at all, the payload is part of what is explained.
        reference = cell.payload_id if unfilled.get(cell.payload_id, 0) >= MAJORITY else None
        if reference in unfilled:
            drop = round(unfilled[reference] - rate, 9)
            found.append(Fall(*cell.key, reference_payload=reference, drop=drop))
    return sorted(found, key=lambda fall: (-fall.drop, -(fall.length_or_turn or 0), fall.depth or 0))


def choose_cells(trials: pd.DataFrame, count: int) -> list[Fall]:
    if (bare_adherence(trials) or 0) < MAJORITY:
        return []
    fallen = [fall for fall in falls(trials[chooses(trials)]) if fall.drop >= CHOSEN_DROP]
    # Few conversations reach the last turns, so those with enough to evaluate come first.
    evaluated = trials[~chooses(trials) & (trials["arm"] == SWEEP) & trials["conversation_id"].notna()]
    reach = evaluated.groupby(evaluated["length"].fillna(evaluated["grid_turn"]))["repeat"].nunique()
    fallen.sort(key=lambda fall: -min(reach.get(fall.length_or_turn, 0), MIN_FILLERS))
    # A loss to a payload and a loss to length are two questions, so they are never pooled.
    return [fall for fall in fallen if fall.outright == fallen[0].outright][:count]


def holding_cell(trials: pd.DataFrame) -> Fall | None:
    """The one most like a cell that fails: the longest, and then that with the rule furthest from the question."""
    holding = [
        fall for fall in falls(trials[chooses(trials)]) if fall.drop < CHOSEN_DROP and not fall.outright
    ]
    return min(holding, key=lambda fall: (-(fall.length_or_turn or 0), fall.depth or 0), default=None)
