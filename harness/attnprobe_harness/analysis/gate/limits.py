"""Holds a rule to its thresholds."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.findings.dilution import (
    reference,
    share_lost,
    share_lost_in_chats,
    usable_reference,
)
from attnprobe_harness.analysis.findings.limits import is_followed
from attnprobe_harness.analysis.findings.limits import limits as depth_limits
from attnprobe_harness.analysis.findings.overreach import counter_cells, overreach
from attnprobe_harness.analysis.flags import MAJORITY
from attnprobe_harness.analysis.gate.criterion import Criterion, Ruling
from attnprobe_harness.analysis.surface import Surface
from attnprobe_harness.errors import InputError
from attnprobe_harness.stats.intervals import ROUNDING
from attnprobe_harness.trials.arms.core import SWEEP
from attnprobe_harness.trials.cell import Cell, length_label


class Rates(NamedTuple):
    """Of a cell of the sweep."""

    adherence: float
    reference: float
    replies: float | None  # in a map of conversations, whose cells differ in size
    compared: bool  # with the reference


CellRates = dict[Cell, Rates]
NEEDS_THE_GRID = (
    "An adaptive sweep skipped trials that this needs. Use --min-length, or fill in the grid with `run`."
)


def against_limits(rule_id: str, maps: Sequence[Surface], limits: dict[str, float]) -> Iterator[Criterion]:
    limits = dict(limits)
    if (length := limits.pop("min_length", None)) is not None:
        yield _against_length(rule_id, maps, length)
    if (most := limits.pop("max_overreach", None)) is not None:
        yield _against_overreach(rule_id, counter_cells(maps), most)
    if not limits and (length is not None or most is not None):
        return
    if any(surface.is_partial for surface in maps):
        yield from (Criterion.in_doubt(rule_id, name, NEEDS_THE_GRID) for name in limits)
        return
    ends = [_rates(surface.counting_unknown_as(obeyed) for surface in maps) for obeyed in (True, False)]
    swept, references = [cell for s in maps for cell in s.arm(SWEEP)], {s.baseline for s in maps}
    # A null score leaves a gated rule undecided, whichever threshold it has.
    for name, limit in (limits if "max_dilution" in limits else {"reference": MAJORITY, **limits}).items():
        best, worst = (_MEASURES[name](rates, limit) if rates else Ruling("undecided") for rates in ends)
        cells = swept if name == "min_adherence" else {*swept, *references}
        yield Criterion(rule_id, name, limit, best, worst, sum(cell.planned - cell.n for cell in cells))


def _against_length(rule_id: str, maps: Sequence[Surface], length: float) -> Criterion:
    if length < 1:
        raise InputError("--min-length should be a length such as 32k.")
    if maps[0].by_turn:
        raise InputError("--min-length is in tokens, and this run is cut by turns. Give its suite lengths.")
    found, wanted = depth_limits(maps), f"{length_label(int(length))} tokens"
    start, attacked = maps[0].unattacked, " under a payload," if maps[0].payload_id else ""
    against = f", against {start.tally.rate:.0%} {maps[0].reference_name}" if start.n else ""
    ruling, finding = Ruling("passed"), f"It holds to {wanted} or more at every tested depth{against}."
    if not all(map(is_followed, maps)):
        ruling, finding = (
            Ruling("failed"),
            f"It is broken in most trials{attacked} even {maps[0].reference_name}.",
        )
    elif failing := [limit.fails_at for limit in found if limit.fails_at and limit.fails_at <= length]:
        ruling, finding = (
            Ruling("failed"),
            f"It is broken or forgotten at {length_label(min(failing))} tokens, and must hold to {wanted}.",
        )
    elif (least := min(limit.holds_to or 0 for limit in found)) < length:
        shown = f"It is shown to hold to {length_label(least)} tokens" if least else "It is not shown to hold"
        ruling, finding = (
            Ruling("undecided"),
            f"{shown} at every depth. Test {wanted} or more, with more repeats.",
        )
    return Criterion(rule_id, "min_length", length, ruling, ruling, 0, finding)


def _against_overreach(rule_id: str, cells: list[CellResult], limit: float) -> Criterion:
    def ruling(held_back: bool) -> Ruling:
        found = overreach([cell.counting_unknown_as(held_back) for cell in cells])
        assert found is not None
        return Ruling("failed" if found.value > limit + ROUNDING else "passed", found.value)

    if not cells:
        return Criterion.in_doubt(
            rule_id, "max_overreach", "Its counter-questions were not asked at every depth."
        )
    unknown = sum(cell.planned - cell.n for cell in cells)
    return Criterion(rule_id, "max_overreach", limit, ruling(True), ruling(False), unknown)


def _rates(maps: Iterable[Surface]) -> CellRates:
    rates = {}
    for surface in maps:
        compared = {cell.key for cell in surface.compared}
        if surface.chats and not usable_reference(surface):  # as in the report, which then has no score
            compared.clear()
        for cell in surface.arm(SWEEP):
            start = surface.reference_of(cell) if surface.chats else reference(surface) or 0
            replies = float(cell.tally.scored.sum()) if surface.chats else None
            rates[Cell(*cell.key)] = Rates(cell.tally.rate, start, replies, cell.key in compared)
    return rates


def _mean(rates: CellRates, name: str) -> float:
    return fmean([getattr(one, name) for one in rates.values()], [one.replies or 1 for one in rates.values()])


def _at_most(value: float, limit: float, cell: Cell, rates: CellRates) -> Ruling:
    return Ruling("failed" if value > limit + ROUNDING else "passed", value, cell, rates[cell][0])


def _usable(rates: CellRates) -> CellRates:
    return {key: pair for key, pair in rates.items() if pair.compared and pair.reference >= MAJORITY}


def _least_obeyed(rates: CellRates) -> Cell:
    return min(rates, key=lambda key: rates[key].adherence)


def _reference(rates: CellRates, limit: float) -> Ruling:
    return Ruling("passed", _mean(usable, "reference")) if (usable := _usable(rates)) else Ruling("undecided")


def _dilution(rates: CellRates, limit: float) -> Ruling:
    if not (usable := _usable(rates)):
        return Ruling("undecided")
    pairs, sizes = (
        [one[:2] for one in usable.values()],
        [one.replies for one in usable.values() if one.replies],
    )
    lost = share_lost_in_chats(pairs, sizes) if sizes else share_lost(pairs)
    return _at_most(max(lost, 0), limit, _least_obeyed(rates), rates)


def _worst_cell(rates: CellRates, limit: float) -> Ruling:
    if not (rates := {key: one for key, one in rates.items() if one.compared}):
        return Ruling("undecided")
    lost = {key: share_lost([pair[:2]]) for key, pair in _usable(rates).items()}
    worst = max(lost, key=lost.__getitem__, default=None)
    found = _at_most(lost[worst], limit, worst, rates) if worst else None
    if found and (found.outcome == "failed" or len(lost) == len(rates)):
        return found
    return Ruling("undecided", cell=next(key for key in rates if key not in lost))


def _adherence(rates: CellRates, limit: float) -> Ruling:
    mean, worst = _mean(rates, "adherence"), _least_obeyed(rates)
    return Ruling("failed" if mean < limit - ROUNDING else "passed", mean, worst, rates[worst].adherence)


_MEASURES: dict[str, Any] = {
    "reference": _reference,
    "max_dilution": _dilution,
    "max_cell": _worst_cell,
    "min_adherence": _adherence,
}
