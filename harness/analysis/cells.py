"""Adherence and attention in each cell of a rule's grid."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pandas as pd

from harness.analysis.intervals import Interval, clustered_mean, clustered_rate

KEY = ["arm", "length", "depth", "payload_id", "noise_density"]
Key = tuple[str, int | None, float | None, str | None, float | None]


@dataclass(frozen=True, slots=True)
class CellResult:
    arm: str
    length: int | None
    depth: float | None
    payload_id: str | None = None
    noise_density: float | None = None
    n: int = 0  # scored trials; identical greedy prompts count once
    unscored: int = 0
    missing: int = 0
    recited: int = 0  # of the trials that adhered
    blank: int = 0  # likewise
    leaked: int | None = None  # by the judge
    adherence: Interval | None = None
    attention_n: int = 0
    attention_mass: Interval | None = None
    attention_lift: float | None = None
    rule_visible: float | None = None
    position: float | None = None


def cell_results(trials: pd.DataFrame, missing: pd.DataFrame) -> list[CellResult]:
    done, waiting = _by_cell(trials), _by_cell(missing)
    return [_result(key, done.get(key, trials[:0]), len(waiting.get(key, ()))) for key in done | waiting]


def _by_cell(table: pd.DataFrame) -> dict[Key, pd.DataFrame]:
    groups: Any = table.groupby(KEY, dropna=False, sort=False)
    return {
        (arm, _known(int, length), _known(float, depth), _known(str, payload), _known(float, density)): rows
        for (arm, length, depth, payload, density), rows in groups
    }


def _known(kind: type[Any], value: Any) -> Any:
    return None if pd.isna(value) else kind(value)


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
        blank=int(((scored["response"].str.strip() == "") & scored["adhered"]).sum()),
        leaked=int(trials["judge_leaked"].sum()) if trials["judge_leaked"].count() else None,
        adherence=clustered_rate(scored["adhered"], _clusters(scored)) if len(scored) else None,
        attention_n=len(measured),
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
