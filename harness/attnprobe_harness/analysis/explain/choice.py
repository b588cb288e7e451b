"""Chooses the cells to explain, on repeats that are then never evaluated."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from attnprobe_harness.analysis.flags import MAJORITY
from attnprobe_harness.hashing import digest
from attnprobe_harness.trials.arms.core import BASELINE, SWEEP
from attnprobe_harness.trials.cell import AXES, Cell

# One repeat in four chooses, so that adding repeats moves none to the other side.
CHOOSING_STRIDE = 4
CHOSEN_DROP = 0.1


@dataclass(frozen=True, slots=True, kw_only=True)
class Fall(Cell):
    reference_payload: str | None  # of the trials with no filler that it is compared with
    drop: float

    @property
    def outright(self) -> bool:
        """Whether its payload breaks the rule with no filler too."""
        return self.payload_id != self.reference_payload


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
    return sorted(found, key=lambda fall: (-fall.drop, -(fall.length or 0), fall.depth or 0))


def choose_cells(trials: pd.DataFrame, count: int) -> list[Fall]:
    if (bare_adherence(trials) or 0) < MAJORITY:
        return []
    fallen = [fall for fall in falls(trials[chooses(trials)]) if fall.drop >= CHOSEN_DROP]
    # A loss to a payload and a loss to length are two questions, so they are never pooled.
    return [fall for fall in fallen if fall.outright == fallen[0].outright][:count]


def sweep_stamp(trials: pd.DataFrame) -> str:
    """Changes with the trials and their verdicts, from which cells and heads are chosen."""
    return digest(trials[["trial_id", "adhered"]].to_csv(index=False))
