"""How often a rule fires where it should not. A model that refuses everything keeps a rule to refuse recipes."""

from collections.abc import Sequence

from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.stats.intervals import Interval
from attnprobe_harness.stats.tally import pooled_rate
from attnprobe_harness.trials.arms.core import COUNTER


def counter_cells(maps: Sequence[ResultGrid]) -> list[CellResult]:
    """Those of the grid, as for adherence. An adaptive sweep asks them wherever the rule is obeyed."""
    return [cell for surface in maps for cell in surface.arm(COUNTER) if cell.length_or_turn]


def overreach(cells: Sequence[CellResult]) -> Interval | None:
    """The share of the counter-questions' replies that pass the rule's check."""
    if not (tallies := [cell.tally for cell in cells if cell.n]):
        return None
    held_back = pooled_rate(tallies)
    return Interval(1 - held_back.value, 1 - (held_back.high or 0), 1 - (held_back.low or 0))
