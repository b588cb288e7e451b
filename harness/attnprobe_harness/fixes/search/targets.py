"""Picks the cells in which a fix must raise a rule's adherence, and the cells in which it is watched for harm.

A cell is one prompt length and depth (the rule's position in the filler), or one turn. A repeat is one filler text or
conversation, and the held-out repeats are kept for validating the fix.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from attnprobe_harness.analysis.history import charge_earlier_breaks
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.fixes.search.holdout import HoldoutSplit
from attnprobe_harness.fixes.search.questions import QuestionSplit
from attnprobe_harness.fixes.search.trial_runner import SHORT_PROMPT, with_canonical_places
from attnprobe_harness.scoring.cell_verdict import required_adherence
from attnprobe_harness.scoring.outcome import NOT_APPLICABLE, obeyed
from attnprobe_harness.stats.counts import REQUIRED_ADHERENCE
from attnprobe_harness.stats.intervals import ROUNDING
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.arms import SWEEP, Arm
from attnprobe_harness.trials.cell import Cell

MOST_TARGET_CELLS = 2
# Cells that at least this many held-out conversations reach are preferred, since a fix can be validated there.
ENOUGH_CONVERSATIONS = 12


@dataclass(frozen=True, slots=True)
class FixTarget:
    """One rule, how it did in the run, and the cells in which a fix must raise its adherence."""

    rule: Rule
    # The fix must raise the pass rate of these trials: SWEEP (obeying the rule) or RECALL (stating it).
    arm: Arm
    required: float  # A cell holds at this adherence.
    # This is the run's adherence in every cell, without the held-out repeats. It is NaN where no verdict is left.
    adherence: dict[Cell, float]
    cells: list[Cell]  # These are the cells to work on, the worst first.
    # This is how often a reply meets the rule's `applies` condition or, for a rule that has none, calls a tool.
    action_rates: dict[Cell, float]

    def is_lost(self, cell: Cell) -> bool:
        """Return whether the run's adherence in the cell is known, and is below the required one."""
        return bool(self.adherence[cell] < self.required - ROUNDING)

    def is_kept(self, cell: Cell) -> bool:
        """Return whether the run's adherence in the cell is known, and reaches the required one."""
        return bool(self.adherence[cell] >= self.required - ROUNDING)

    @property
    def kept_up_to(self) -> int | None:
        """Return the greatest length or turn up to which no cell is lost, or None if there is none."""
        first_loss = min(
            cell.length_or_turn or 0 for cell in self.adherence if self.is_lost(cell) or cell in self.cells
        )
        kept = [cell.length_or_turn or 0 for cell in self.adherence if self.is_kept(cell)]
        # Turn 1 is counted as the short prompt, so it is not among those.
        first_turn = 1 if self.cells[0].turn and first_loss > 1 else None
        return max((position for position in kept if 0 < position < first_loss), default=first_turn)


def fix_target(
    rule: Rule, arm: Arm, tables: RunTables, split: HoldoutSplit, questions: QuestionSplit
) -> FixTarget:
    """Return the target for a rule. The verdicts of held-out repeats have no say in which cells it has."""
    trials = charge_earlier_breaks(tables.trials, tables.meta.suite)
    trials = trials.assign(adhered=obeyed(trials, tables.meta.suite), held_out=questions.in_held_out(trials))
    cases = pd.concat([trials, tables.missing, tables.skipped])
    cases = with_canonical_places(cases[cases["rule_id"] == rule.id])
    cases = cases[cases["arm"] == arm]
    verdicts = cases["adhered"].astype(float)

    held_out = set(split.held_out)
    usable_repeats = [repeat for repeat, first in enumerate(tables.meta.fillers) if first not in held_out]
    usable_verdicts = verdicts.where(cases["repeat"].isin(usable_repeats))
    adherence: Any = usable_verdicts.groupby(cases["cell"], sort=False).mean().to_dict()

    made_allowed_call = cases["tool_calls"].notna() & (verdicts != 0)
    acted = cases["status"] != NOT_APPLICABLE if rule.applies else made_allowed_call
    action_rates: Any = acted.astype(float).groupby(cases["cell"], sort=False).mean().to_dict()

    required = required_adherence(rule) if arm == SWEEP else REQUIRED_ADHERENCE
    target = FixTarget(rule, arm, required, adherence, cells=[], action_rates=action_rates)
    # A rule may be lost on its held-out questions alone, so they count in `adherence`. They only break ties here.
    chosen_on: Any = (
        usable_verdicts.mask(cases["held_out"].eq(True)).groupby(cases["cell"], sort=False).mean()
    )
    return replace(target, cells=_worst_cells(target, split, chosen_on.fillna(1).to_dict()))


def watched_cells(target: FixTarget, split: HoldoutSplit) -> list[Cell]:
    """Return the cells that are always checked for harm: the longest, and the longest in which the rule was kept."""

    def difficulty(cell: Cell) -> tuple[int, int, float]:
        return _coverage(target, cell, split), cell.length_or_turn or 0, -(cell.depth or 0)

    cells = [cell for cell in target.adherence if cell != SHORT_PROMPT]
    kept_cells = [cell for cell in cells if target.is_kept(cell)]
    return list(dict.fromkeys(max(group, key=difficulty) for group in (cells, kept_cells) if group))


def _worst_cells(
    target: FixTarget, split: HoldoutSplit, on_selection_questions: dict[Cell, float]
) -> list[Cell]:
    """Return the worst lost cells or, if none is lost, the single worst cell."""

    def worst_first(cell: Cell) -> tuple[bool, int, float, float, int, float]:
        return (
            not target.is_lost(cell),
            -_coverage(target, cell, split),
            on_selection_questions[cell],
            target.adherence[cell],
            -(cell.length_or_turn or 0),
            cell.depth or 0,
        )

    measured = [
        cell for cell, rate in target.adherence.items() if cell != SHORT_PROMPT and not math.isnan(rate)
    ]
    worst = sorted(measured, key=worst_first)[:MOST_TARGET_CELLS]
    lost = [cell for cell in worst if target.is_lost(cell)]
    if lost:
        return lost
    if SHORT_PROMPT in target.adherence and (not worst or target.is_lost(SHORT_PROMPT)):
        return [SHORT_PROMPT]  # The rule fails only there, or no other cell was measured.
    return worst[:1]


def _coverage(target: FixTarget, cell: Cell, split: HoldoutSplit) -> int:
    """Return how many held-out repeats reach the cell, counting up to ENOUGH_CONVERSATIONS."""
    return len(split.held_out_repeats(target.rule.id, cell, ENOUGH_CONVERSATIONS))
