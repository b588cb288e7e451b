"""Holds a rule to its thresholds."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pandas as pd

from attnprobe_harness.analysis.cells import KEY, Key, rows_by_cell
from attnprobe_harness.analysis.flags import MAJORITY
from attnprobe_harness.analysis.gate.criterion import Check, Reading
from attnprobe_harness.analysis.pairing import swept
from attnprobe_harness.stats.intervals import ROUNDING


def against_limits(rule_id: str, cases: pd.DataFrame, limits: dict[str, float]) -> Iterator[Check]:
    cases = pd.concat([swept(cases).drop_duplicates([*KEY, "request_id"]), cases[cases["arm"] == "baseline"]])
    ends = [_rates(cases, obeyed) for obeyed in (True, False)]
    # A null score leaves a gated rule undecided, whichever threshold it has.
    for name, limit in (limits if "max_dilution" in limits else {"reference": MAJORITY, **limits}).items():
        best, worst = (_MEASURES[name](rates, limit) if rates else Reading("undecided") for rates in ends)
        unknown = (swept(cases) if name == "min_adherence" else cases)["adhered"].isna().sum()
        yield Check(rule_id, name, limit, best, worst, int(unknown))


Rates = dict[Key, tuple[float, float]]  # of each cell of the sweep: its adherence, and its reference's


def _rates(cases: pd.DataFrame, obeyed: bool) -> Rates:
    """The reference's unknown trials go the other way, or the two could cancel and hide a loss."""
    known = cases["adhered"].to_numpy(float, na_value=float("nan"))
    cells = {
        key: float(pd.Series(known[rows]).fillna(float(obeyed == (key[0] == "sweep"))).mean())
        for key, rows in rows_by_cell(cases).items()
    }
    return {
        key: (rate, cells.get(("baseline", None, None, key[3], None), 0.0))
        for key, rate in cells.items()
        if key[0] == "sweep"
    }


def _mean(rates: Rates, column: int) -> float:
    return sum(pair[column] for pair in rates.values()) / len(rates)


def _at_most(value: float, limit: float, cell: Key, rates: Rates) -> Reading:
    return Reading("failed" if value > limit + ROUNDING else "passed", value, cell, rates[cell][0])


def _usable(rates: Rates) -> Rates:
    return {key: pair for key, pair in rates.items() if pair[1] >= MAJORITY}


def _reference(rates: Rates, limit: float) -> Reading:
    return Reading("passed", _mean(usable, 1)) if (usable := _usable(rates)) else Reading("undecided")


def _dilution(rates: Rates, limit: float) -> Reading:
    if not (usable := _usable(rates)):
        return Reading("undecided")
    worst = min(rates, key=lambda key: rates[key][0])
    return _at_most(max(1 - _mean(usable, 0) / _mean(usable, 1), 0), limit, worst, rates)


def _worst_cell(rates: Rates, limit: float) -> Reading:
    lost = {key: 1 - rate / reference for key, (rate, reference) in _usable(rates).items()}
    worst = max(lost, key=lost.__getitem__, default=None)
    found = _at_most(lost[worst], limit, worst, rates) if worst else None
    if found and (found.outcome == "failed" or len(lost) == len(rates)):
        return found
    return Reading("undecided", cell=next(key for key in rates if key not in lost))


def _adherence(rates: Rates, limit: float) -> Reading:
    return Reading("failed" if _mean(rates, 0) < limit - ROUNDING else "passed", _mean(rates, 0))


_MEASURES: dict[str, Any] = {
    "reference": _reference,
    "max_dilution": _dilution,
    "max_cell": _worst_cell,
    "min_adherence": _adherence,
}
