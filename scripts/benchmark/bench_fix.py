"""`fix` through the whole pipeline, on scripted models that obey a lost rule 30% of the time, with one question."""

import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from measuring import Figure

sys.path.append(str(Path(__file__).parents[2]))
RUNS, FEWER_RUNS = 100, 30


def _simulated(useless: float, best: float, seed: int) -> dict[str, Any]:
    from tests.support.fixable_models import among_useless

    with TemporaryDirectory() as folder:
        return among_useless(Path(folder), f"{useless} {best} {seed}", useless, best)


def _rules(useless: float, best: float, runs: int = RUNS) -> list[dict[str, Any]]:
    with ProcessPoolExecutor() as pool:
        return list(pool.map(partial(_simulated, useless, best), range(runs)))


def _gains(name: str, rules: list[dict[str, Any]], true: float) -> Iterator[Figure]:
    claimed = [rule for rule in rules if rule["gain"] is not None]
    mean = 100 * fmean(rule["gain"] for rule in claimed)
    yield Figure(
        f"{name}: mean reported gain, where {100 * true:.0f} is true", mean, "", at_most=100 * true + 3
    )
    covered = 100 * fmean(rule["low"] <= true <= rule["high"] for rule in claimed)
    yield Figure(f"{name}: intervals that hold the true gain", covered, "%", at_least=90)


def measure() -> Iterator[Figure]:
    claims = 100 * fmean(rule["gain"] is not None for rule in _rules(0.3, 0.3))
    yield Figure("13 useless candidates: runs that claim a gain", claims, "%", at_most=5)
    rules = _rules(0.3, 0.95)
    found = 100 * fmean(rule["candidate"] == "try 5.md" for rule in rules)
    yield Figure("one of 13 gives 95%: runs that find it", found, "%", at_least=90)
    yield Figure(
        "one of 13 gives 95%: runs that call it fixed",
        100 * fmean(r["outcome"] == "fixed" for r in rules),
        "%",
    )
    yield from _gains("one of 13 gives 95%", rules, 0.65)
    rules = _rules(0.8, 0.8, FEWER_RUNS)
    yield Figure(
        "all 13 give 80%: runs that claim a gain", 100 * fmean(r["gain"] is not None for r in rules), "%"
    )
    yield Figure(
        "all 13 give 80%: runs that call it fixed", 100 * fmean(r["outcome"] == "fixed" for r in rules), "%"
    )
    yield from _gains("all 13 give 80%", rules, 0.5)
