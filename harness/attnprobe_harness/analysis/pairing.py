"""Pairs the trials of two runs by case, and says what the runs do not share."""

from typing import Any

import pandas as pd

from attnprobe_harness.analysis.cells import KEY
from attnprobe_harness.scoring.outcome import with_verdicts
from attnprobe_harness.stats.differences import difference
from attnprobe_harness.stats.intervals import Interval
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.store.tables import RunTables, pool_shared_fillers
from attnprobe_harness.trials.arms.core import SWEEP

COLUMNS = ["case_id", "request_id", "rule_id", *KEY, "repeat", "status", "adhered", "timestamp"]


def planned(tables: RunTables) -> dict[str, pd.DataFrame]:
    """Return each rule's cases, with `adhered` saying whether each obeyed. One that has not run has no verdict."""
    trials = with_verdicts(tables.trials, tables.meta.suite)
    cases = pd.concat([trials[COLUMNS], tables.missing[COLUMNS]], ignore_index=True)
    cases = pool_shared_fillers(cases, tables.meta)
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


def unlike_settings(first: RunMeta, second: RunMeta) -> list[str]:
    """Return how the replies were asked for differently. A model or a prompt is meant to differ, and is not named."""
    return [name for name in ("max_tokens", "sampling") if getattr(first, name) != getattr(second, name)]


def unlike_tests(first: RunMeta, second: RunMeta, rule_id: str) -> list[str]:
    """Return the settings in which two runs' tests of a rule differ, so that their rates measure different things."""
    one, other = _test_of(first, rule_id), _test_of(second, rule_id)
    return [name for name in one if one[name] != other[name]]


def _test_of(meta: RunMeta, rule_id: str) -> dict[str, object]:
    suite = meta.suite
    (rule,) = (rule for rule in suite.rules if rule.id == rule_id)
    checks = {"check": rule.check, "applies": rule.applies, "when": rule.when}
    return {
        **{name: check and _portable(check.as_data()) for name, check in checks.items()},
        "kind": rule.kind,
        "questions": set(rule.questions),
        "payloads": {payload.id: payload.text for payload in suite.payloads},
        # The files' paths are absolute, so they differ between checkouts.
        "filler": "conversations" if suite.conversations else suite.filler.source,
        "turns": suite.turns,
        "role": meta.role,
        "moves": suite.moves,
        "score_first": suite.score_first,
        "judge": meta.judge["model_version"]
        if meta.judge and (rule.rubric or meta.scorer == "judge")
        else None,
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
