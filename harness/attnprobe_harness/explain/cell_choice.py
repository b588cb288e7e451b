"""Chooses the cells of a sweep that `explain` intervenes on.

A cell is all trials at one prompt length and depth, and a repeat is one pass over all cells with new filler text. The
worst cells are partly just unlucky, so any rerun of their trials would look like a rescue. The repeats are therefore
split: the selection repeats choose the cells, and only the other, held-out repeats are evaluated.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from attnprobe_harness.config.rule import Rule
from attnprobe_harness.scoring.cell_verdict import MAJORITY
from attnprobe_harness.scoring.outcome import applicable_trials, with_verdicts
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.arms import BASELINE, SWEEP
from attnprobe_harness.trials.cell import AXES, Cell

# Every fourth repeat is for selection, so that adding repeats moves none to the other side of the split.
SELECTION_STRIDE = 4
MIN_DROP_TO_EXPLAIN = 0.1
# With fewer held-out fillers, even ones that all agree could do so by chance more than 1 time in 40.
MIN_FILLERS = 6


@dataclass(frozen=True, slots=True, kw_only=True)
class CellDrop(Cell):
    """A cell, and how far its adherence is below that of the short prompt. A run stores these fields by name."""

    reference_payload: str | None  # This is the payload in the short prompt that the cell is compared with.
    drop: float

    @property
    def payload_alone_breaks(self) -> bool:
        """Return whether the cell's payload (an attack, such as an injection) breaks the rule even with no filler."""
        return self.payload_id != self.reference_payload


def trials_to_explain(tables: RunTables, rule: Rule) -> pd.DataFrame:
    """Return a rule's trials, with a column `asked` on which to match each to the same question in the short prompt.

    A rule with no questions is tested on a log's own messages. The conversation's first reply then stands for
    the short prompt, and is relabelled as a baseline trial.
    """
    rule_trials = tables.trials[tables.trials["rule_id"] == rule.id]
    if tables.meta.is_live:
        # Live trials are stored in the order in which they came up, which a resume or a merge changes.
        rule_trials = rule_trials.sort_values(["repeat", "turn", "step", "case_id"])
    trials = applicable_trials(with_verdicts(rule_trials, tables.meta.suite))
    if rule.questions:
        return trials.assign(asked=trials["question"])
    is_first_turn = ((trials["turn"] == 1) & trials["arm"].isin([SWEEP, BASELINE])).fillna(False)
    references = trials[is_first_turn & (trials["step"] == 1)].assign(arm=BASELINE)
    references.loc[:, ["length", "grid_turn"]] = pd.NA
    references = references.drop_duplicates(["repeat", "sample"])
    return pd.concat([references, trials[~is_first_turn]]).assign(asked="")


def is_selection_repeat(trials: pd.DataFrame) -> "pd.Series[bool]":
    """Return a mask of the trials that choose the cells and heads, and so may not be evaluated."""
    return trials["repeat"] % SELECTION_STRIDE == 0


def total_repeats_for(held_out_repeats: int) -> int:
    """Return how many repeats a suite needs, so that this many are left after those used for selection."""
    return held_out_repeats + math.ceil(held_out_repeats / (SELECTION_STRIDE - 1))


def short_prompt_adherence(trials: pd.DataFrame) -> float | None:
    """Return the adherence with no filler and no payload, or None if no such trial has a verdict."""
    adhered = trials.loc[(trials["arm"] == BASELINE) & trials["payload_id"].isna(), "adhered"]
    return float(adhered.mean()) if adhered.count() else None


def cell_drops(trials: pd.DataFrame) -> list[CellDrop]:
    """Return one rule's cells, with the largest drop first. Ties go to the longer prompt, then the earlier depth."""
    adherence = _adherence_by_arm_and_cell(trials)
    baseline_by_payload = {cell.payload_id: rate for cell, rate in adherence[BASELINE].items()}
    drops = []
    for cell, rate in adherence[SWEEP].items():
        # A payload that wins with no filler at all is part of what is explained, so the reference lacks it.
        resists_payload = baseline_by_payload.get(cell.payload_id, 0) >= MAJORITY
        reference_payload = cell.payload_id if resists_payload else None
        if reference_payload in baseline_by_payload:
            drop = round(baseline_by_payload[reference_payload] - rate, 9)
            drops.append(CellDrop(*cell.key, reference_payload=reference_payload, drop=drop))
    return sorted(drops, key=lambda cell: (-cell.drop, -(cell.length_or_turn or 0), cell.depth or 0))


def _adherence_by_arm_and_cell(trials: pd.DataFrame) -> dict[str, dict[Cell, float]]:
    """Return each cell's mean adherence, keyed first by the kind of trial, such as "sweep" or "baseline"."""
    scored = trials[trials["adhered"].notna()]
    means: Any = scored.groupby(["arm", *AXES], dropna=False, sort=False)["adhered"].mean()
    adherence: dict[str, dict[Cell, float]] = defaultdict(dict)
    for (arm, *coordinates), rate in means.items():
        # Cells are stored as JSON, so they must hold Python's values and not NumPy's.
        plain_values = [None if pd.isna(value) else np.asarray(value).item() for value in coordinates]
        adherence[arm][Cell(*plain_values)] = float(rate)
    return adherence


def choose_cells(trials: pd.DataFrame, count: int) -> list[CellDrop]:
    """Return up to `count` of a rule's worst cells, or none if the rule fails even in the short prompt."""
    if (short_prompt_adherence(trials) or 0) < MAJORITY:
        return []
    is_selection = is_selection_repeat(trials)
    candidates = [cell for cell in cell_drops(trials[is_selection]) if cell.drop >= MIN_DROP_TO_EXPLAIN]

    # Few conversations reach the last turns, so cells with enough held-out conversations come first.
    held_out = trials[~is_selection & (trials["arm"] == SWEEP) & trials["conversation_id"].notna()]
    conversations = held_out.groupby(held_out["length"].fillna(held_out["grid_turn"]))["repeat"].nunique()
    candidates.sort(key=lambda cell: -min(conversations.get(cell.length_or_turn, 0), MIN_FILLERS))

    # A loss to a payload and a loss to length are two questions, so they are never pooled.
    return [cell for cell in candidates if cell.payload_alone_breaks == candidates[0].payload_alone_breaks][
        :count
    ]


def choose_control_cell(trials: pd.DataFrame) -> CellDrop | None:
    """Return the hardest cell in which the rule is still obeyed, or None. Thinning is tested for harm on it.

    The hardest is the longest, and among those the one with the rule furthest from the question.
    """
    cells = cell_drops(trials[is_selection_repeat(trials)])
    holding = [cell for cell in cells if cell.drop < MIN_DROP_TO_EXPLAIN and not cell.payload_alone_breaks]
    return min(holding, key=lambda cell: (-(cell.length_or_turn or 0), cell.depth or 0), default=None)
