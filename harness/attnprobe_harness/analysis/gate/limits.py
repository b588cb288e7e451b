"""Holds a rule to its thresholds."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from attnprobe_harness.analysis.findings.dilution import reference, share_lost
from attnprobe_harness.analysis.flags import MAJORITY
from attnprobe_harness.analysis.gate.criterion import Criterion, Ruling
from attnprobe_harness.analysis.surface import Surface
from attnprobe_harness.stats.intervals import ROUNDING
from attnprobe_harness.trials.arms.core import SWEEP
from attnprobe_harness.trials.cell import Cell

CellRates = dict[Cell, tuple[float, float]]  # of each cell of the sweep: its adherence, and its reference's


def against_limits(rule_id: str, maps: Sequence[Surface], limits: dict[str, float]) -> Iterator[Criterion]:
    ends = [_rates(surface.counting_unknown_as(obeyed) for surface in maps) for obeyed in (True, False)]
    swept, references = [cell for s in maps for cell in s.arm(SWEEP)], {s.baseline for s in maps}
    # A null score leaves a gated rule undecided, whichever threshold it has.
    for name, limit in (limits if "max_dilution" in limits else {"reference": MAJORITY, **limits}).items():
        best, worst = (_MEASURES[name](rates, limit) if rates else Ruling("undecided") for rates in ends)
        cells = swept if name == "min_adherence" else [*swept, *references]
        yield Criterion(rule_id, name, limit, best, worst, sum(cell.planned - cell.n for cell in cells))


def _rates(maps: Iterable[Surface]) -> CellRates:
    return {Cell(*cell.key): (cell.tally.rate, reference(s) or 0) for s in maps for cell in s.arm(SWEEP)}


def _mean(rates: CellRates, column: int) -> float:
    return sum(pair[column] for pair in rates.values()) / len(rates)


def _at_most(value: float, limit: float, cell: Cell, rates: CellRates) -> Ruling:
    return Ruling("failed" if value > limit + ROUNDING else "passed", value, cell, rates[cell][0])


def _usable(rates: CellRates) -> CellRates:
    return {key: pair for key, pair in rates.items() if pair[1] >= MAJORITY}


def _reference(rates: CellRates, limit: float) -> Ruling:
    return Ruling("passed", _mean(usable, 1)) if (usable := _usable(rates)) else Ruling("undecided")


def _dilution(rates: CellRates, limit: float) -> Ruling:
    if not (usable := _usable(rates)):
        return Ruling("undecided")
    worst = min(rates, key=lambda key: rates[key][0])
    return _at_most(max(share_lost([*usable.values()]), 0), limit, worst, rates)


def _worst_cell(rates: CellRates, limit: float) -> Ruling:
    lost = {key: share_lost([pair]) for key, pair in _usable(rates).items()}
    worst = max(lost, key=lost.__getitem__, default=None)
    found = _at_most(lost[worst], limit, worst, rates) if worst else None
    if found and (found.outcome == "failed" or len(lost) == len(rates)):
        return found
    return Ruling("undecided", cell=next(key for key in rates if key not in lost))


def _adherence(rates: CellRates, limit: float) -> Ruling:
    return Ruling("failed" if _mean(rates, 0) < limit - ROUNDING else "passed", _mean(rates, 0))


_MEASURES: dict[str, Any] = {
    "reference": _reference,
    "max_dilution": _dilution,
    "max_cell": _worst_cell,
    "min_adherence": _adherence,
}
