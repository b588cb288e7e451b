"""What repeating the rule before the question wins back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.stats.differences import Difference, difference
from attnprobe_harness.trials.arms.core import SWEEP
from attnprobe_harness.trials.arms.reminder import REMINDER

LEAST_LOSS = 0.05


@dataclass(frozen=True, slots=True)
class Reminder:
    without: float
    adherence: float
    gain: Difference
    share: float | None  # of the adherence lost against the reference; None where too little was lost


def reminder(maps: Sequence[ResultGrid], reference: float | None) -> Reminder | None:
    """Over every cell, since those picked for a low score would rise by chance."""
    counts = []
    for surface in maps:
        for cell in surface.arm(REMINDER):
            reminded, plain = cell.tally, surface.cell(SWEEP, cell.length_or_turn, cell.depth).tally
            paired = reminded.scored == plain.scored
            counts.append(
                [(part * paired).sum(axis=1) for part in (reminded.obeyed, plain.obeyed, plain.scored)]
            )
    if not counts:
        return None
    with_it, without, pairs = np.sum(counts, axis=0)
    if (gain := difference(with_it - without, pairs)) is None:
        return None
    before = float(without.sum() / pairs.sum())
    loss = (reference or 0) - before
    share = gain.change.value / loss if loss >= LEAST_LOSS else None
    return Reminder(before, float(with_it.sum() / pairs.sum()), gain, share)
