"""Keeps the fillers that choose a fix apart from those that prove it, and picks the cells to work on."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd

from attnprobe_harness.config.suite import Rule
from attnprobe_harness.hashing import digest
from attnprobe_harness.scoring.cell_verdict import required_adherence
from attnprobe_harness.scoring.outcome import NOT_APPLICABLE, obeyed
from attnprobe_harness.stats.counts import REQUIRED_ADHERENCE
from attnprobe_harness.stats.intervals import ROUNDING
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.arms.core import BASELINE, SWEEP, Arm
from attnprobe_harness.trials.cell import AXES, Cell

AIMED_CELLS = 2
WELL_REACHED = 12  # conversations. A turn that fewer reach is worked on only for want of another
SHORT = Cell()  # stands for every reference: no filler, with or without a payload, or turn 1
Texts = Mapping[tuple[str, Cell], Mapping[int, Hashable]]  # by rule and cell: what each repeat there reads


def place_of(arm: str, cell: Cell) -> tuple[str, Cell]:
    """The arm and the cell, with all references as one cell of the sweep."""
    return SWEEP if arm == BASELINE else arm, SHORT if cell.length_or_turn is None or cell.turn == 1 else cell


def with_places(trials: pd.DataFrame) -> pd.DataFrame:
    """With `arm` and a new column `cell` as `place_of` gives them."""
    rows: Any = trials[["arm", *AXES]].to_dict("records")
    places = [place_of(row["arm"], Cell.of(row)) for row in rows]
    arms, cells = [arm for arm, _ in places], [cell for _, cell in places]
    return trials.assign(arm=arms, cell=pd.Series(cells, trials.index, object))


@dataclass(frozen=True, slots=True)
class Effort:
    """How many fillers or conversations each cell that is worked on gets."""

    rounds: tuple[int, ...] = (4, 8, 16)  # of the choice
    proof: int = 24


@dataclass(frozen=True, slots=True)
class Sides:
    effort: Effort
    choosing: list[int]  # repeats
    proving: list[int]
    texts: Texts | None  # None where every repeat has new text in every cell

    @classmethod
    def of(
        cls, seed: int, fillers: Sequence[int], texts: Texts | None, first_new: int, effort: Effort
    ) -> Self:
        """The repeats from `first_new` on are new. Where too few of them differ, half of all are set aside."""
        distinct = [repeat for repeat, first in enumerate(fillers) if repeat == first]
        new, old = [r for r in distinct if r >= first_new], [r for r in distinct if r < first_new]
        if len(new) >= effort.proof:
            return cls(effort, old, new, texts)
        old.sort(key=lambda repeat: digest("side", seed, repeat))
        lent = max(math.ceil(len(distinct) / 2) - len(new), 0)
        return cls(effort, old[lent:], new + old[:lent], texts)

    def repeats(self, side: list[int], rule_id: str, cell: Cell, count: int) -> list[int]:
        """Two conversations that differ later may be one prompt in this cell, and so may two fillers.

        Only the first of those counts, and for the proof none that the choice may have seen.
        """
        if self.texts is None:
            return side[:count]
        texts = self.texts.get((rule_id, cell), {})
        if cell == SHORT:
            return [repeat for repeat in side if repeat in texts][:count]
        seen = {texts.get(repeat) for repeat in self.choosing} if side is self.proving else set()
        firsts = {texts[repeat]: repeat for repeat in reversed(side) if repeat in texts}
        return [r for r in side if r in texts and firsts[texts[r]] == r and texts[r] not in seen][:count]


@dataclass(frozen=True, slots=True)
class FixTarget:
    """What the run says of one rule, without the fillers that are kept for the proof."""

    rule: Rule
    arm: Arm  # whose verdict is to rise
    required: float  # the adherence at which a cell holds
    rates: dict[Cell, float]  # NaN where unknown. It has every cell of the grid
    cells: list[Cell]  # the worst
    occasions: dict[Cell, float]  # How often the model does what the rule applies to, or else calls a tool.

    def is_lost(self, cell: Cell) -> bool:
        return self.rates[cell] < self.required - ROUNDING

    def is_kept(self, cell: Cell) -> bool:
        return self.rates[cell] >= self.required - ROUNDING

    @property
    def kept_up_to(self) -> int | None:
        """The length or the turn up to which no cell is lost."""
        first_loss = min(
            cell.length_or_turn or 0 for cell in self.rates if self.is_lost(cell) or cell in self.cells
        )
        kept = (cell.length_or_turn or 0 for cell in self.rates if self.is_kept(cell))
        at_least = 1 if self.cells[0].turn and first_loss > 1 else None
        return max((extent for extent in kept if 0 < extent < first_loss), default=at_least)


def aim_at(rule: Rule, arm: Arm, tables: RunTables, sides: Sides) -> FixTarget:
    kept_apart, fillers = set(sides.proving), tables.meta.fillers
    allowed = [repeat for repeat, first in enumerate(fillers) if first not in kept_apart]
    trials = tables.trials.assign(adhered=obeyed(tables.trials, tables.meta.suite))
    grid = pd.concat([trials, tables.missing, tables.skipped])
    grid = with_places(grid[grid["rule_id"] == rule.id])
    grid = grid[grid["arm"] == arm]
    seen = grid.assign(adhered=grid["adhered"].astype(float).where(grid["repeat"].isin(allowed)))
    rates: Any = seen.groupby("cell", sort=False)["adhered"].mean().to_dict()
    called = grid["tool_calls"].notna() & (grid["adhered"].astype(float) != 0)
    acted = grid["status"] != NOT_APPLICABLE if rule.applies else called
    occasions: Any = acted.astype(float).groupby(grid["cell"], sort=False).mean().to_dict()
    required = required_adherence(rule) if arm == SWEEP else REQUIRED_ADHERENCE

    def badness(cell: Cell) -> tuple[object, ...]:
        reach = len(sides.repeats(sides.proving, rule.id, cell, WELL_REACHED))
        return not lost(cell), -reach, rates[cell], -(cell.length_or_turn or 0), cell.depth or 0

    def lost(cell: Cell) -> bool:
        return bool(rates[cell] < required - ROUNDING)

    known = [cell for cell in rates if cell != SHORT and not math.isnan(rates[cell])]
    worst = sorted(known, key=badness)[:AIMED_CELLS]
    if SHORT in rates and (not worst or (lost(SHORT) and not lost(worst[0]))):  # it fails only at the start
        worst = [SHORT]
    return FixTarget(rule, arm, required, rates, [*filter(lost, worst)] or worst[:1], occasions)


def watched_cells(aim: FixTarget, sides: Sides) -> list[Cell]:
    """Where harm to the rule is looked for: its longest cell, and the longest one in which it was kept."""

    def hardness(cell: Cell) -> tuple[int, int, float]:
        reach = len(sides.repeats(sides.proving, aim.rule.id, cell, WELL_REACHED))
        return reach, cell.length_or_turn or 0, -(cell.depth or 0)

    cells = [cell for cell in aim.rates if cell != SHORT]
    groups = cells, [*filter(aim.is_kept, cells)]
    return list(dict.fromkeys(max(group, key=hardness) for group in groups if group))
