"""Gives each cell of a map its verdict. Turns that few conversations reach are judged together."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.scoring.cell_verdict import CellVerdict, cell_verdict, required_adherence
from attnprobe_harness.stats.counts import FEWEST_REPEATS, NO_COUNTS, REQUIRED, Counts, is_shown_under
from attnprobe_harness.stats.intervals import ROUNDING
from attnprobe_harness.trials.arms.core import COUNTER, RECALL, SWEEP

NOT_ASKED_YET = Counts(np.array([[0.0], [0.0], [1.0]]))


@dataclass(frozen=True, slots=True, eq=False)
class Group:
    """One cell of the sweep, or several neighbouring turns."""

    surface: ResultGrid
    cells: list[CellResult]
    counts: Counts
    counter: Counts
    verdict: CellVerdict
    # The last turns of the longest conversations are too few to judge, however large the logs are. So the rule's
    # verdict makes no claim about them, and they count only where they speak against it.
    is_tail: bool

    @property
    def is_unclaimed(self) -> bool:
        meets = (
            self.counts.total > 0 and self.counts.worst >= required_adherence(self.surface.rule) - ROUNDING
        )
        return self.is_tail and meets

    @property
    def is_skipped(self) -> bool:
        """Whether an adaptive sweep did not need it."""
        return not self.counts.total and any(cell.skipped for cell in self.cells)


def judged_groups(surface: ResultGrid) -> list[Group]:
    """Return the map's groups, from the shortest prompt to the longest."""
    if surface.by_turn:
        return list(_judged(surface, list(_bands(surface))))
    rows = ([[cell] for cell in _cells_at(surface, length)] for length in surface.lengths)
    return [group for row in rows for group in _judged(surface, row)]


def _cells_at(surface: ResultGrid, extent: int) -> Iterator[CellResult]:
    for depth in surface.depths:
        cell = surface.cell(SWEEP, extent, depth)
        # In a grid, a cell in which the model never acted must be seen to have no evidence.
        has_no_occasion = not surface.by_turn and (SWEEP, extent, depth) in surface.without_occasion
        if cell.planned or cell.skipped or has_no_occasion:
            yield cell


def _bands(surface: ResultGrid) -> Iterator[list[CellResult]]:
    band: list[CellResult] = []
    for turn in surface.lengths:
        for cell in _cells_at(surface, turn):
            # A turn that clearly fails on its own must not be averaged with its neighbours.
            fails_alone = is_shown_under(cell.counts, REQUIRED)
            if fails_alone and band:
                yield band
                band = []
            band.append(cell)
            if fails_alone or not surface.pools_turns or _counts(surface, band).repeats >= FEWEST_REPEATS:
                yield band
                band = []
    if band:
        yield band


def _judged(surface: ResultGrid, neighbours: list[list[CellResult]]) -> Iterator[Group]:
    """Neighbours that each meet the required rate share their evidence, so that a lone lucky cell shows nothing."""
    required = required_adherence(surface.rule) - ROUNDING
    counted = [(cells, _counts(surface, cells)) for cells in neighbours]
    for meets, run in groupby(counted, lambda pair: pair[1].total > 0 and pair[1].worst >= required):
        members = list(run)
        pooled = Counts.pooled(counts for _, counts in members) if meets else NO_COUNTS
        for cells, counts in members:
            recall, counter = (_control(surface, arm, cells) for arm in (RECALL, COUNTER))
            questions = by_question(surface, cells)
            verdict = cell_verdict(surface.rule, counts, recall, counter, pooled, questions)
            is_tail = surface.pools_turns and counts.repeats < FEWEST_REPEATS and cells is not neighbours[0]
            yield Group(surface, cells, counts, counter, verdict, is_tail)


def _counts(surface: ResultGrid, cells: list[CellResult]) -> Counts:
    counts = Counts.pooled(cell.counts for cell in cells)
    return counts.by_repeat() if surface.by_conversation else counts


def by_question(surface: ResultGrid, cells: list[CellResult]) -> list[Counts]:
    """Return the counts of each of the rule's questions, in sorted order, or none if it has only one.

    A trial with no verdict may belong to any question that is short of trials in its repeat.
    """
    tallies = [cell.tally for cell in cells if cell.n]
    if not tallies or tallies[0].scored.shape[1] < 2:
        return []
    obeyed, scored = (
        np.sum([one.obeyed for one in tallies], axis=0),
        np.sum([one.scored for one in tallies], axis=0),
    )
    unknown = sum(cell.counts.unknown for cell in cells)
    usual = sum(cell.counts.total for cell in cells) / len(surface.rule.questions)
    counted = []
    for kept, asked in zip(obeyed.T, scored.T, strict=True):
        # Each trial with no verdict is given a repeat of its own, which is the worst case.
        lacking = np.ones(max(min(unknown, round(usual - asked.sum())), 0))
        known = np.array([kept, asked - kept, 0 * kept])
        counted.append(Counts(np.hstack([known, [0 * lacking, 0 * lacking, lacking]])))
    return counted


def _control(surface: ResultGrid, arm: str, cells: list[CellResult]) -> Counts:
    beside = [surface.cell(arm, cell.length_or_turn, cell.depth) for cell in cells]
    return Counts.pooled(
        NOT_ASKED_YET if cell.skipped and not cell.planned else cell.counts for cell in beside
    )
