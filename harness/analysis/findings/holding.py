"""Where a rule holds, where it fails, and where the trials are too few to say."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import median_low
from typing import Literal

from harness.analysis.cells import CellResult
from harness.analysis.findings.dilution import KEPT, usable_reference
from harness.analysis.intervals import ROUNDING, Interval, Z, wilson
from harness.analysis.surface import Surface
from harness.analysis.tally import pooled_rate

SURELY_KEPT = 0.7  # the interval must rule out twice the loss that is tolerated
MOST_REPEATS = 1000

State = Literal["holds", "fails", "unsure"]
Place = tuple[int, float | None]


@dataclass(frozen=True, slots=True)
class Holding:
    states: dict[Place, State]  # by length and depth, in the worst of the rule's maps
    repeats_needed: int | None  # to settle half of the unsure cells, if their estimates hold

    def depths(self, length: int) -> list[float | None]:
        return [depth for at, depth in self.states if at == length]

    def ranges(self, length: int, and_shorter: bool = False) -> list[list[float | None]]:
        """Runs of neighbouring depths that hold at this length and, if asked, fail at no shorter one."""
        failed = {depth for (at, depth), state in self.states.items() if at < length and state == "fails"}

        def holds(depth: float | None) -> bool:
            return self.states[length, depth] == "holds" and not (and_shorter and depth in failed)

        return [list(run) for good, run in groupby(self.depths(length), holds) if good]

    def count(self, state: State) -> int:
        return sum(found == state for found in self.states.values())


def holding(maps: Sequence[Surface], by_estimate: bool = False) -> Holding:
    """Each of `maps` has a usable reference. `by_estimate` lets a cell hold however few its trials."""
    found: dict[Place, set[State]] = {}
    needs: dict[Place, list[int]] = {}
    for surface in maps:
        rate = usable_reference(surface) or 0
        for length in surface.lengths:
            row = [surface.cells.get(("sweep", length, depth)) for depth in surface.depths]
            for cell, state in _row_states([cell for cell in row if cell], rate, by_estimate):
                found.setdefault((length, cell.depth), set()).add(state)
                if state == "unsure" and cell.adherence:
                    needs.setdefault((length, cell.depth), []).append(_repeats_needed(cell, rate))
    worst_first: tuple[State, ...] = ("fails", "unsure", "holds")
    states = {place: min(seen, key=worst_first.index) for place, seen in found.items()}
    unsettled = [max(needed) for place, needed in needs.items() if states[place] == "unsure"]
    return Holding(states, median_low(unsettled) if unsettled else None)


def _row_states(row: list[CellResult], rate: float, by_estimate: bool) -> list[tuple[CellResult, State]]:
    """Neighbours that each keep enough are pooled, so a lone lucky cell is no range."""
    states: list[tuple[CellResult, State]] = []
    for keeps, run in groupby(row, lambda cell: _mostly_scored(cell) and _keeps(cell.adherence, rate)):
        cells = list(run)
        pooled = keeps and (
            by_estimate or _state(pooled_rate([cell.tally for cell in cells]), rate) == "holds"
        )
        states += [(cell, "holds" if pooled else _state(cell.adherence, rate)) for cell in cells]
    return states


def _mostly_scored(cell: CellResult) -> bool:
    """Or its neighbours would vouch for a cell that was hardly measured."""
    return cell.n > cell.unscored + cell.missing


def _keeps(adherence: Interval | None, rate: float) -> bool:
    return adherence is not None and adherence.value >= KEPT * rate - ROUNDING


def _state(adherence: Interval | None, rate: float) -> State:
    if adherence is None:
        return "unsure"
    if _keeps(adherence, rate):
        return "holds" if (adherence.low or 0) >= SURELY_KEPT * rate else "unsure"
    return "fails" if (adherence.high or 0) < KEPT * rate else "unsure"


def _repeats_needed(cell: CellResult, rate: float) -> int:
    assert cell.adherence is not None
    share, repeats = cell.adherence.value, len(cell.tally.filler_means)
    bound = (cell.adherence.low if share > 0.5 else cell.adherence.high) or 0
    worth = Z**2 * bound * (1 - bound) / (share - bound) ** 2 / repeats  # Wilson's n, for one repeat
    needed = repeats + 1
    while needed < MOST_REPEATS and _state(wilson(share, needed * worth), rate) == "unsure":
        needed += math.ceil(needed / 20)
    return max(min(needed, MOST_REPEATS), repeats + 1)
