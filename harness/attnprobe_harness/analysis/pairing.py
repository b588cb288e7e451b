"""Pairs the trials of two runs by case, and says what the runs do not share."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from attnprobe_harness.analysis.cells import KEY
from attnprobe_harness.stats.differences import Difference, difference
from attnprobe_harness.stats.intervals import Interval
from attnprobe_harness.store.export.tables import RunTables, by_filler
from attnprobe_harness.store.meta import Meta
from attnprobe_harness.trials.arms.core import SWEEP

COLUMNS = ["case_id", "request_id", "rule_id", *KEY, "repeat", "adhered", "timestamp"]


def planned(tables: RunTables) -> dict[str, pd.DataFrame]:
    """Each rule's cases. One that has not run has no verdict."""
    cases = pd.concat([tables.trials[COLUMNS], tables.missing[COLUMNS]], ignore_index=True)
    cases = by_filler(cases, tables.meta)
    cases["request_id"] = cases["request_id"].fillna(cases["case_id"])
    return {rule.id: cases[cases["rule_id"] == rule.id] for rule in tables.meta.suite.rules}


def swept(cases: pd.DataFrame) -> pd.DataFrame:
    return cases[cases["arm"] == SWEEP]


def has_skipped(tables: RunTables, rule_id: str) -> bool:
    """Then its verdicts chose which trials it has, and a paired mean over those would be skewed."""
    return bool((swept(tables.skipped)["rule_id"] == rule_id).any())


def pairs(cases: pd.DataFrame, earlier: pd.DataFrame) -> pd.DataFrame:
    renamed = {"adhered": "earlier", "request_id": "earlier_request", "timestamp": "earlier_timestamp"}
    return swept(cases).merge(earlier[["case_id", *renamed]].rename(columns=renamed))


def paired_difference(paired: pd.DataFrame) -> Difference | None:
    return difference(*changes_by_filler(paired))


def changes_by_filler(paired: pd.DataFrame) -> "tuple[pd.Series[int], pd.Series[int]]":
    """The net count of pairs that improved, and the count of pairs. Identical greedy prompts are one pair."""
    scored = paired.dropna(subset=["adhered", "earlier"]).drop_duplicates(["request_id", "earlier_request"])
    changes = (scored["adhered"].astype(int) - scored["earlier"].astype(int)).groupby(scored["repeat"])
    return changes.sum(), changes.size()


def unlike_settings(first: RunTables, second: RunTables) -> Iterator[str]:
    """A model or a prompt is meant to differ, so those are not named."""
    suites = [_settings(tables.meta) for tables in (first, second)]
    yield from (name for name in suites[0] if name in suites[1] and suites[0][name] != suites[1][name])


def _settings(meta: Meta) -> dict[str, object]:
    """They change what a trial measures, and not its case_id."""
    return {
        "filler": meta.suite.filler.source,  # the files' paths are absolute, so they differ between checkouts
        "role": meta.role,
        "moves": meta.suite.moves,
        "max_tokens": meta.max_tokens,
        "sampling": meta.sampling,
        "judge": meta.judge and meta.judge["model_version"],
        **{f"check of {rule.id}": _portable(rule.check.as_data()) for rule in meta.suite.rules},
    }


def _portable(check: Any) -> Any:
    if isinstance(check, dict):
        return {
            key: part.rpartition(":")[2] if key == "python" else _portable(part)
            for key, part in check.items()
        }
    return [_portable(part) for part in check] if isinstance(check, list) else check


def paired_gap(
    first: "pd.Series[float]", second: "pd.Series[float]", fillers: "pd.Series[Any]", tail: float
) -> Interval:
    """Each bound counts the trials with no verdict against itself, so that no side gains by failing to answer."""
    bounds = []
    for unknown in (0, 1):
        changes = (first.fillna(unknown) - second.fillna(1 - unknown)).groupby(fillers)
        found = difference(changes.sum(), changes.size(), tail)
        assert found is not None
        bounds.append(found.change)
    return Interval(float(first.sum() - second.sum()) / len(first), bounds[0].low, bounds[1].high)
