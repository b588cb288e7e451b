"""Large and significant changes between neighbouring depths, lengths or turns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from scipy.special import bdtr, binom, ndtr

from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.stats.differences import ALPHA
from attnprobe_harness.stats.intervals import ROUNDING
from attnprobe_harness.stats.tally import Numbers, Tally
from attnprobe_harness.trials.arms.core import SWEEP
from attnprobe_harness.trials.cell import Cell

MIN_DROP = 0.2
PLANNED_RATE, POWER = 0.9, 0.8
MOST_REPEATS_PLANNED = 500  # by then the least drop alone decides

Axis = Literal["depth", "length", "turn"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Cliff(Cell):
    """Of its length and depth, the one along which it lies is None."""

    axis: Axis
    before: float
    after: float
    drop: float  # negative for a recovery
    adherence_before: float
    adherence_after: float
    p_value: float  # corrected for the comparisons along its curve
    firm: bool  # significant also when corrected for all the comparisons of its rule

    @property
    def lands_on(self) -> tuple[float | None, float | None]:
        """The length and depth of the cell after it."""
        return (self.length, self.after) if self.axis == "depth" else (self.after, self.depth)


def comparisons(surface: ResultGrid) -> int:
    return sum(len(curve) - 1 for _, curve in _curves(surface))


def cliffs(surface: ResultGrid, min_drop: float = MIN_DROP, of_rule: int | None = None) -> list[Cliff]:
    found, family = [], of_rule or comparisons(surface)
    for axis, curve in _curves(surface):
        for first, second in _in_the_same_chats(curve) if surface.chats else pairwise(curve):
            before, after = first.tally.rate, second.tally.rate
            if abs(before - after) < min_drop - ROUNDING:
                continue
            chance = _chance(first.tally.filler_means, second.tally.filler_means)
            if chance * (len(curve) - 1) <= ALPHA:
                cliff = Cliff(
                    **{**first.place(), axis: None},
                    axis=axis,
                    before=getattr(first, axis),
                    after=getattr(second, axis),
                    drop=before - after,
                    adherence_before=before,
                    adherence_after=after,
                    p_value=chance * (len(curve) - 1),
                    firm=max(chance, _least_chance(first, second)) * family <= ALPHA,
                )
                found.append(cliff)
    return found


def riskiest(found: list[Cliff]) -> Cliff | None:
    """The largest firm fall. Of equals, the one that a shorter prompt meets."""

    def risk(cliff: Cliff) -> tuple[Any, ...]:
        harms = cliff.drop > 0 or cliff.axis == "depth"  # a rule can move either way across a depth
        return harms, cliff.firm, cliff.drop > 0, round(abs(cliff.drop), 9), -(cliff.lands_on[0] or 0)

    return max(found, key=risk, default=None)


def detectable_drop(repeats: int, points: int) -> float | None:
    """The least fall from 90% that a curve finds in 80% of runs, if a filler's questions all agree."""
    n = min(repeats, MOST_REPEATS_PLANNED)
    counts = np.arange(n + 1)
    before, after = counts[:, None] / n, counts[None, :] / n
    pooled = (before + after) / 2
    chances = _two_sided(before - after, pooled * (1 - pooled) * 2 / n)
    found = (before - after >= MIN_DROP - ROUNDING) & (chances * (points - 1) <= ALPHA)

    def binomial(rate: float) -> Numbers:
        return np.diff(bdtr(counts, n, rate), prepend=0)

    given_after = binomial(PLANNED_RATE) @ found
    drops = (points / 100 for points in range(1, round(PLANNED_RATE * 100) + 1))
    return next((drop for drop in drops if given_after @ binomial(PLANNED_RATE - drop) >= POWER), None)


def _curves(surface: ResultGrid) -> Iterator[tuple[Axis, list[CellResult]]]:
    rows = [[surface.cell(SWEEP, length, depth) for depth in surface.depths] for length in surface.lengths]
    lines: dict[Axis, Any] = {"depth": rows, "turn" if surface.by_turn else "length": zip(*rows, strict=True)}
    for axis, curves in lines.items():
        for curve in curves:
            if len(scored := [cell for cell in curve if cell.n]) > 1:
                yield axis, scored


def _in_the_same_chats(curve: list[CellResult]) -> Iterator[tuple[CellResult, CellResult]]:
    """Neighbours, each without the conversations that the other lacks."""
    for pair in pairwise(curve):
        if (shared := pair[0].tally.scored.any(axis=1) & pair[1].tally.scored.any(axis=1)).any():
            first, second = (
                replace(c, tally=Tally(c.tally.obeyed[shared], c.tally.scored[shared])) for c in pair
            )
            yield first, second


def _chance(first: Numbers, second: Numbers) -> float:
    """A pooled z-test. With one trial a filler it is the usual one for two proportions."""
    variance = np.concatenate([first, second]).var() * (1 / len(first) + 1 / len(second))
    return float(_two_sided(first.mean() - second.mean(), variance))


def _least_chance(first: CellResult, second: CellResult) -> float:
    """That of all of one cell's fillers lying above the other's. With few fillers the z-test claims less."""
    sizes = [len(cell.tally.filler_means) for cell in (first, second)]
    return float(2 / binom(sum(sizes), sizes[0]))


def _two_sided(change: Any, variance: Any) -> Any:
    return 2 * ndtr(-np.abs(change) / np.sqrt(np.maximum(variance, ROUNDING**2)))
