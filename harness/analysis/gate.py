"""Holds each rule to its thresholds, at both ends of what its missing and unscored trials could be."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from harness.analysis.cells import KEY, Key, rows_by_cell
from harness.analysis.differences import ALPHA, Difference
from harness.analysis.flags import MAJORITY
from harness.analysis.intervals import ROUNDING
from harness.analysis.pairing import paired_difference, pairs, planned, swept
from harness.errors import InputError
from harness.runs.tables import RunTables
from harness.spec.base import suggestion

Outcome = Literal["passed", "failed", "undecided"]


@dataclass(frozen=True, slots=True)
class Reading:
    outcome: Outcome
    value: float | None = None
    cell: Key | None = None  # the worst, or one with no usable reference
    difference: Difference | None = None


@dataclass(frozen=True, slots=True)
class Check:
    rule_id: str
    name: str  # a threshold's, baseline, or reference
    limit: float
    best: Reading
    worst: Reading
    unknown: int  # trials with no verdict that it rests on

    @property
    def outcome(self) -> Outcome:
        return self.best.outcome if self.best.outcome == self.worst.outcome else "undecided"


def overall(checks: Sequence[Check]) -> Outcome:
    """A failure stands, whatever the undecided checks would turn out to be."""
    outcomes = {check.outcome for check in checks}
    return "failed" if "failed" in outcomes else "undecided" if "undecided" in outcomes else "passed"


def gate(
    tables: RunTables,
    limits: Mapping[str, float | None],
    baseline: RunTables | None = None,
    only: Sequence[str] = (),
) -> list[Check]:
    cases, earlier = planned(tables), planned(baseline) if baseline else {}
    for name in only:
        if name not in cases:
            raise InputError(f"This run has no rule {name!r}. {suggestion(name, cases)}")
    rules = [rule for rule in tables.meta["suite"]["rules"] if not only or rule["id"] in only]
    compared = sum(rule["id"] in earlier for rule in rules)
    if baseline and not compared:
        raise InputError("The baseline has none of the gated rules, so there is nothing to compare.")
    checks: list[Check] = []
    for rule in rules:
        name = rule["id"]
        own = {key: limit for key, limit in limits.items() if limit is not None} | rule.get("gate", {})
        if own or name in earlier:
            checks += _against_limits(name, cases[name], own)
        if name in earlier:
            checks.append(_against_baseline(name, pairs(cases[name], earlier[name]), ALPHA / compared))
    if not checks:
        raise InputError(
            "Nothing is gated. Pass --max-dilution, --max-cell, --min-adherence or --baseline, "
            "or give a rule gate: {max_dilution: 0.2}."
        )
    return checks


def _against_limits(rule_id: str, cases: pd.DataFrame, limits: dict[str, float]) -> Iterator[Check]:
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


def _at_most(value: float, limit: float, cell: Key | None = None) -> Reading:
    return Reading("failed" if value > limit + ROUNDING else "passed", value, cell)


def _usable(rates: Rates) -> Rates:
    return {key: pair for key, pair in rates.items() if pair[1] >= MAJORITY}


def _reference(rates: Rates, limit: float) -> Reading:
    return Reading("passed", _mean(usable, 1)) if (usable := _usable(rates)) else Reading("undecided")


def _dilution(rates: Rates, limit: float) -> Reading:
    if not (usable := _usable(rates)):
        return Reading("undecided")
    return _at_most(max(1 - _mean(usable, 0) / _mean(usable, 1), 0), limit)


def _worst_cell(rates: Rates, limit: float) -> Reading:
    lost = {key: 1 - rate / reference for key, (rate, reference) in _usable(rates).items()}
    worst = max(lost, key=lost.__getitem__, default=None)
    found = _at_most(lost[worst], limit, worst) if worst else None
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


def _against_baseline(rule_id: str, paired: pd.DataFrame, alpha: float) -> Check:
    best, worst = (
        judge_fall(paired_difference(paired.fillna({"adhered": obeyed, "earlier": not obeyed})), alpha)
        for obeyed in (True, False)
    )
    return Check(
        rule_id, "baseline", alpha, best, worst, int(paired[["adhered", "earlier"]].isna().sum().sum())
    )


def judge_fall(found: Difference | None, alpha: float) -> Reading:
    if found is None:
        return Reading("undecided")
    # With so few fillers no fall could be significant, and passing would claim that none was there.
    blind = 0.5**found.fillers > alpha and found.change.value < 0
    outcome: Outcome = "failed" if found.p_lower <= alpha else "undecided" if blind else "passed"
    return Reading(outcome, found.change.value, difference=found)
