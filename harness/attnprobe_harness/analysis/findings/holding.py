"""Where a rule holds, where it fails, and where the trials are too few to say."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import median_low
from typing import Literal, get_args

from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.findings.dilution import KEPT
from attnprobe_harness.analysis.flags import MAJORITY, forgets
from attnprobe_harness.analysis.surface import Surface
from attnprobe_harness.stats.intervals import ROUNDING, Interval, Z, wilson
from attnprobe_harness.stats.tally import pooled_rate
from attnprobe_harness.trials.arms.core import RECALL, SWEEP

SURELY_KEPT = 0.7  # the interval must rule out twice the loss that is tolerated
MOST_REPEATS = 1000

State = Literal["fails", "forgotten", "unsure", "holds"]  # the worst first. Forgotten: kept, and not recalled
Place = tuple[int, float | None]


@dataclass(frozen=True, slots=True)
class Holding:
    states: dict[Place, State]  # by length and depth, in the worst of the rule's maps
    repeats_needed: int | None  # to settle half of the `short_of_repeats` cells, if their estimates hold
    short_of_repeats: int  # the unsure cells that more repeats would settle

    def depths(self, length: int) -> list[float | None]:
        return [depth for at, depth in self.states if at == length]

    def ranges(self, length: int, and_shorter: bool = False) -> list[list[float | None]]:
        """Runs of neighbouring depths that hold at this length and, if asked, fail at no shorter one."""
        lost = ("fails", "forgotten")
        failed = {depth for (at, depth), state in self.states.items() if at < length and state in lost}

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
        for place, state in _states_either_way(surface, by_estimate).items():
            found.setdefault(place, set()).add(state)
            cell = surface.cell(SWEEP, *place)
            if state == "unsure" and _more_repeats_would_help(surface, cell):
                needs.setdefault(place, []).append(_repeats_needed(cell, surface.reference_of(cell)))
    states = {place: min(seen, key=get_args(State).index) for place, seen in found.items()}
    unsettled = [max(needed) for place, needed in needs.items() if states[place] == "unsure"]
    return Holding(states, median_low(unsettled) if unsettled else None, len(unsettled))


def _states_either_way(surface: Surface, by_estimate: bool) -> dict[Place, State]:
    """A cell has a state only if it has it whether its trials with no verdict were obeyed or broken."""
    best, worst = (surface.counting_unknown_as(obeyed) for obeyed in (True, False))
    at_best = _states(best, by_estimate)
    at_worst = at_best if best is worst else _states(worst, by_estimate)
    return {place: _agreed(state, at_worst[place]) for place, state in at_best.items()}


def _agreed(at_best: State, at_worst: State) -> State:
    return at_best if at_best in ("fails", "forgotten") else "holds" if at_worst == "holds" else "unsure"


def _states(surface: Surface, by_estimate: bool) -> dict[Place, State]:
    """Neighbours that each keep enough are pooled, so a lone lucky cell is no range."""
    states, compared = dict[Place, State](), {cell.extent for cell in surface.compared}
    for length in filter(compared.__contains__, surface.lengths):
        row = [cell for depth in surface.depths if (cell := surface.cells.get((SWEEP, length, depth)))]
        rate = surface.reference_of(row[0])
        if surface.chats and (rate < MAJORITY or (row[0].repeats < 2 and not _keeps(row[0].adherence, rate))):
            states[length, None] = "unsure"  # these few had little to lose, or one of them stands alone
            continue
        kept = {cell: _keeps(cell.adherence, rate) and not forgets(surface, cell) for cell in row}
        for keeps, run in groupby(row, kept.get):
            cells = list(run)
            pooled = keeps and (by_estimate or _state(pooled_rate([c.tally for c in cells]), rate) == "holds")
            for cell in cells:
                state = "holds" if pooled else _state(cell.adherence, rate)
                forgotten = state != "fails" and forgets(surface, cell)
                states[length, cell.depth] = "forgotten" if forgotten else state
    return states


def _more_repeats_would_help(surface: Surface, cell: CellResult) -> bool:
    """Not where trials lack a verdict or repeats share a filler, since more of them would too."""
    recall = surface.cell(RECALL, cell.extent, cell.depth)
    return not (surface.chats or cell.gap or recall.gap or surface.baseline.gap or surface.shared_fillers)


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
