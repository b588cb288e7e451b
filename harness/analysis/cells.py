"""Adherence and attention in each cell of a rule's grid."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pandas as pd

from harness.analysis.intervals import Interval, clustered_mean, clustered_rate

Key = tuple[str, int | None, float | None]  # arm, length, depth


@dataclass(frozen=True, slots=True)
class CellResult:
    arm: str
    length: int | None
    depth: float | None
    n: int = 0  # scored trials; identical greedy prompts count once
    unscored: int = 0
    missing: int = 0
    recited: int = 0  # of the trials that adhered
    adherence: Interval | None = None
    attention_mass: Interval | None = None
    attention_lift: float | None = None
    rule_visible: float | None = None
    position: float | None = None


def cell_results(trials: pd.DataFrame, missing: pd.DataFrame) -> dict[Key, CellResult]:
    done, waiting = _by_cell(trials), _by_cell(missing)
    return {key: _result(key, done.get(key, trials[:0]), len(waiting.get(key, ()))) for key in done | waiting}


def _by_cell(table: pd.DataFrame) -> dict[Key, pd.DataFrame]:
    groups: Any = table.groupby(["arm", "length", "depth"], dropna=False, sort=False)
    return {
        (arm, None if pd.isna(length) else int(length), None if pd.isna(depth) else float(depth)): rows
        for (arm, length, depth), rows in groups
    }


def _result(key: Key, trials: pd.DataFrame, missing: int) -> CellResult:
    trials = trials.drop_duplicates("request_id")
    scored = trials[trials["adhered"].notna()]
    measured = trials[trials["attention_mass"].notna()]
    return CellResult(
        *key,
        n=len(scored),
        unscored=len(trials) - len(scored),
        missing=missing,
        recited=int((scored["recited"] & scored["adhered"]).sum()),
        adherence=clustered_rate(scored["adhered"], _clusters(scored)) if len(scored) else None,
        attention_mass=clustered_mean(measured["attention_mass"], _clusters(measured))
        if len(measured)
        else None,
        attention_lift=_mean(trials["attention_lift"]),
        rule_visible=_mean(trials["rule_visible"]),
        position=_mean(trials["position"]),
    )


def _clusters(trials: pd.DataFrame) -> pd.Series[Any]:
    """Repeats. With no filler, and no canary to tell repeats apart, only the question varies."""
    only_questions_vary = trials["length"].isna().all() and trials["repeat"].nunique() == 1
    return trials["question"] if only_questions_vary else trials["repeat"]


def _mean(values: pd.Series[Any]) -> float | None:
    return float(values.mean()) if values.notna().any() else None
