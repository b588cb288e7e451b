"""Adherence lost against the reference: in a cell, in a map, and in all of a rule's maps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from harness.analysis.cells import CellResult
from harness.analysis.findings.cliffs import ROUNDING
from harness.analysis.flags import MAJORITY
from harness.analysis.intervals import Interval
from harness.analysis.surface import Surface
from harness.analysis.tally import Numbers, Tally, pooled_rate

KEPT = 0.85  # of the reference, for a length to be effective
DRAWS, FEWEST_DRAWS, MOST_WEIGHTS = 2000, 200, 20_000_000


@dataclass(frozen=True, slots=True)
class Dilution:
    score: Interval | None  # None where the reference is unknown or under 50%
    adherence: Interval | None  # the mean of the sweep's cells
    reference: float | None


def reference(surface: Surface) -> float | None:
    """Identical prompts count each time, so that the questions weigh as they do in the sweep."""
    return surface.baseline.tally.rate if surface.baseline.n else None


def usable_reference(surface: Surface) -> float | None:
    rate = reference(surface)
    return rate if rate is not None and rate >= MAJORITY else None


def vulnerabilities(surface: Surface) -> dict[CellResult, Interval]:
    """Negative where a cell does better than the reference."""
    if (rate := usable_reference(surface)) is None:
        return {}
    below = _resampled_reference(surface.baseline)
    return {
        cell: _loss(cell.adherence, rate, _resampled(cell.tally), below, least=-1.0)
        for cell in surface.arm("sweep")
        if cell.adherence
    }


def dilution(maps: Sequence[Surface]) -> Dilution:
    swept = [(surface, [cell.tally for cell in surface.arm("sweep") if cell.n]) for surface in maps]
    # A map with no reference would count on one side of the ratio alone.
    swept = [(surface, own) for surface, own in swept if own and surface.baseline.n] or swept
    cells, weights = [tally for _, own in swept for tally in own], [len(own) for _, own in swept]
    if not cells:
        return Dilution(None, None, None)
    mean, pooled = float(np.mean([tally.rate for tally in cells])), pooled_rate(cells)
    shift = mean - pooled.value  # 0 unless cells differ in size
    adherence = Interval(mean, max((pooled.low or 0) + shift, 0.0), min((pooled.high or 0) + shift, 1.0))
    if not all(surface.baseline.n for surface, _ in swept):
        return Dilution(None, adherence, None)
    references = [surface.baseline for surface, _ in swept]
    rate = float(np.average([cell.tally.rate for cell in references], weights=weights))
    if rate < MAJORITY - ROUNDING:
        return Dilution(None, adherence, rate)
    above = np.sum([_resampled(tally) for tally in cells], axis=0) / len(cells)
    below = np.average([_resampled_reference(cell) for cell in references], axis=0, weights=weights)
    return Dilution(_loss(adherence, rate, above, below, least=0.0), adherence, rate)


def effective_length(surface: Surface) -> int | None:
    """None where not even the shortest length keeps enough, or there is no reference."""
    rate, longest = usable_reference(surface), None
    for length in surface.lengths if rate else ():
        cells = [cell for cell in surface.arm("sweep") if cell.length == length]
        if not cells:
            continue  # it could not fit
        if not all(cell.n for cell in cells):
            break
        if np.mean([cell.tally.rate for cell in cells]) < KEPT * (rate or 0) - ROUNDING:
            break
        longest = length
    return longest


def _loss(adherence: Interval, rate: float, above: Numbers, below: Numbers, least: float) -> Interval:
    with np.errstate(divide="ignore", invalid="ignore"):
        draws = 1 - above / below
    ends = np.nanquantile(draws, [0.025, 0.975], method="nearest")
    # Trials that all agree give a bootstrap no width, so it is never narrower than the adherence's interval.
    low, high = min(ends[0], 1 - (adherence.high or 0) / rate), max(ends[1], 1 - (adherence.low or 0) / rate)
    return Interval(*(float(np.clip(value, least, 1)) for value in (1 - adherence.value / rate, low, high)))


def _resampled(tally: Tally) -> Numbers:
    """Its rate in each draw. All of a rule's cells get the same draws, since they share fillers and questions."""
    fillers, questions = _weights(*tally.scored.shape)
    obeyed, scored = (((fillers @ counts) * questions).sum(axis=1) for counts in (tally.obeyed, tally.scored))
    return np.divide(obeyed, scored, out=np.full(len(scored), tally.rate), where=scored > 0)


def _resampled_reference(cell: CellResult) -> Numbers:
    """A bootstrap takes 10 of 10 for certain. That is so only of a greedy prompt that every repeat shares."""
    draws = _resampled(cell.tally)
    if cell.tally.rate < 1 or cell.n < cell.tally.scored.sum():
        return draws
    return np.random.default_rng(0).beta(cell.n + 0.5, 0.5, len(draws))  # Jeffreys's posterior


@lru_cache(maxsize=1)
def _weights(fillers: int, questions: int) -> tuple[Numbers, ...]:
    random = np.random.default_rng(0)
    draws = max(min(DRAWS, MOST_WEIGHTS // (fillers + questions)), FEWEST_DRAWS)
    return tuple(random.multinomial(n, np.full(n, 1 / n), draws).astype(float) for n in (fillers, questions))
