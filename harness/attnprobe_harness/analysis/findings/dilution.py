"""Adherence lost against the reference: in a cell, in a map, and in all of a rule's maps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import fmean

import numpy as np

from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.scoring.cell_verdict import MAJORITY
from attnprobe_harness.stats.counts import Counts
from attnprobe_harness.stats.intervals import ROUNDING, Interval
from attnprobe_harness.stats.tally import Numbers, Tally, pooled_rate
from attnprobe_harness.trials.arms.core import SWEEP

EXPECTED = "expected from turn 1"  # the reference of conversations, each as it started
DRAWS, FEWEST_DRAWS, MOST_WEIGHTS = 2000, 200, 20_000_000


@dataclass(frozen=True, slots=True)
class Dilution:
    score: Interval | None  # None where the reference is unknown or under 50%
    adherence: Interval | None  # the mean of the sweep's cells
    reference: float | None
    maps_left_out: int = 0  # of the score and the reference, since their own is unknown or under 50%
    against: str = "with no filler"  # what the reference is
    partial: bool = False  # an adaptive sweep skipped trials, so there is no mean


def reference(surface: ResultGrid) -> float | None:
    if surface.chats:
        cells = [cell for cell in surface.compared if cell.n]
        return _summed([surface.expected(cell) for cell in cells]).rate if cells else None
    return surface.baseline.tally.rate if surface.baseline.n else None


def usable_reference(surface: ResultGrid) -> float | None:
    rate = reference(surface)
    return rate if rate is not None and rate >= MAJORITY else None


def share_lost(rates: Sequence[tuple[float, float]]) -> float:
    """The dilution score, or of one cell its vulnerability, from each cell's adherence and its reference's."""
    adherence, references = zip(*rates, strict=True)
    return 1 - fmean(adherence) / fmean(references)


def share_lost_in_chats(rates: Sequence[tuple[float, float]], sizes: Sequence[float]) -> float:
    """The larger of two means. By reply, early turns would drown a late loss. By turn, a few long chats would rule."""
    adherence, references = zip(*rates, strict=True)
    return max(share_lost(rates), 1 - fmean(adherence, sizes) / fmean(references, sizes))


def vulnerabilities(surface: ResultGrid) -> dict[CellResult, Interval]:
    """Negative where a cell does better than the reference."""
    rates = _referenced(surface)
    if usable_reference(surface) is None or not (cells := list(rates)):
        return {}
    below = (
        _resampled([*map(surface.expected, cells)])
        if surface.chats
        else _resampled_reference(surface.baseline)
    )
    bounds = _bounds(_resampled([cell.tally for cell in cells]), below)
    return {
        cell: _loss(share_lost([(cell.adherence.value, rate)]), cell.adherence, rate, ends, least=-1.0)
        for (cell, rate), ends in zip(rates.items(), bounds, strict=True)
        if cell.adherence
    }


def dilution(maps: Sequence[ResultGrid]) -> Dilution:
    swept = [surface for surface in maps if _scored(surface)]
    if not swept:
        return Dilution(None, None, None, against=EXPECTED if maps[0].chats else maps[0].reference_name)
    if swept[0].chats:
        return _in_chats(swept[0])
    # A payload that wins with no filler and fades under it would cancel another's loss.
    usable = [surface for surface in swept if usable_reference(surface)]
    referenced = usable or [surface for surface in swept if surface.baseline.n]
    weights = [len(_scored(surface)) for surface in referenced]
    rates = [surface.baseline.tally.rate for surface in referenced]
    rate = float(np.average(rates, weights=weights)) if weights else None
    if not usable or rate is None:
        return Dilution(None, _mean_adherence(swept), rate)
    above = sum(_resampled(_scored(surface)).sum(axis=0) for surface in usable) / np.sum(weights)
    below = np.average([_resampled_reference(s.baseline) for s in usable], axis=0, weights=weights)
    lost = share_lost([(tally.rate, s.baseline.tally.rate) for s in usable for tally in _scored(s)])
    score = _loss(lost, _mean_adherence(usable), rate, _bounds(above, below), least=0.0)
    return Dilution(score, _mean_adherence(swept), rate, maps_left_out=len(swept) - len(usable))


def _in_chats(surface: ResultGrid) -> Dilution:
    """Its adherence is over all replies or conversations, since turns differ so much in how many they have."""
    tallies = _scored(surface)
    if surface.by_conversation:
        kept, broken, _ = Counts.pooled(cell.counts for cell in surface.arm(SWEEP)).by_repeat().table
        tallies = [Tally(kept[:, None], (kept + broken)[:, None])]
    adherence = pooled_rate(tallies) if any(tally.scored.any() for tally in tallies) else None
    found = Dilution(None, adherence, reference(surface), against=EXPECTED)
    if not usable_reference(surface) or not (rates := _referenced(surface)):
        return found
    real, expected = [cell.tally for cell in rates], [surface.expected(cell) for cell in rates]
    pairs = [(cell.tally.rate, rate) for cell, rate in rates.items()]
    lost = share_lost_in_chats(pairs, [tally.scored.sum() for tally in real])
    above, below = (
        np.array([_resampled(of).mean(axis=0), _resampled([_summed(of)])[0]]) for of in (real, expected)
    )
    ends = _bounds(above, below).max(axis=0)
    score = _loss(lost, pooled_rate(real), _summed(expected).rate, ends, least=0.0)
    return replace(
        found,
        score=Interval(score.value, min(score.low or 0, score.value), max(score.high or 0, score.value)),
    )


def _referenced(surface: ResultGrid) -> dict[CellResult, float]:
    """The cells with a verdict and a usable reference, each with that reference."""
    rates = {cell: surface.reference_of(cell) for cell in surface.compared if cell.n}
    return {cell: rate for cell, rate in rates.items() if rate >= MAJORITY}


def _summed(tallies: Sequence[Tally]) -> Tally:
    return Tally(
        np.sum([one.obeyed for one in tallies], axis=0), np.sum([one.scored for one in tallies], axis=0)
    )


def _scored(surface: ResultGrid) -> list[Tally]:
    return [cell.tally for cell in surface.arm(SWEEP) if cell.n]


def _mean_adherence(maps: Sequence[ResultGrid]) -> Interval:
    cells = [tally for surface in maps for tally in _scored(surface)]
    mean, pooled = float(np.mean([tally.rate for tally in cells])), pooled_rate(cells)
    shift = mean - pooled.value  # 0 unless cells differ in size
    return Interval(mean, max((pooled.low or 0) + shift, 0.0), min((pooled.high or 0) + shift, 1.0))


def _bounds(above: Numbers, below: Numbers) -> Numbers:
    """Of 1 − above / below, over the last axis. A draw in which nothing is obeyed has nothing to lose."""
    ratios = np.where(below > 0, above / np.maximum(below, ROUNDING), np.where(above > 0, np.inf, 1))
    return np.quantile(1 - ratios, [0.025, 0.975], axis=-1, method="nearest").T


def _loss(lost: float, adherence: Interval, rate: float, ends: Numbers, least: float) -> Interval:
    # Trials that all agree give a bootstrap no width, so it is never narrower than the adherence's interval.
    low, high = min(ends[0], 1 - (adherence.high or 0) / rate), max(ends[1], 1 - (adherence.low or 0) / rate)
    return Interval(*(min(max(float(value), least), 1.0) for value in (lost, low, high)))


def _resampled(tallies: Sequence[Tally]) -> Numbers:
    """Rates, [cells, draws]. All of a rule's cells get the same draws, since they share fillers and questions."""
    weights = _weights(*tallies[0].scored.shape)
    obeyed = np.array([tally.obeyed.ravel() for tally in tallies]) @ weights
    scored = np.array([tally.scored.ravel() for tally in tallies]) @ weights
    return np.where(scored > 0, obeyed / np.maximum(scored, 1), [[tally.rate] for tally in tallies])


def _resampled_reference(cell: CellResult) -> Numbers:
    """A bootstrap takes 10 of 10 for certain. That is so only of a greedy prompt that every repeat shares."""
    (draws,) = _resampled([cell.tally])
    if cell.tally.rate < 1 or cell.n < cell.tally.scored.sum():
        return draws
    return np.random.default_rng(0).beta(cell.n + 0.5, 0.5, len(draws))  # Jeffreys's posterior


@lru_cache(maxsize=1)
def _weights(fillers: int, questions: int) -> Numbers:
    """How often each filler meets each question: [fillers × questions, draws]."""
    random = np.random.default_rng(0)
    draws = max(min(DRAWS, MOST_WEIGHTS // (fillers * questions)), FEWEST_DRAWS)
    first, second = (
        random.multinomial(n, np.full(n, 1 / n), draws).T.astype(float) for n in (fillers, questions)
    )
    return (first[:, None] * second).reshape(-1, draws)
