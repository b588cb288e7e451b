"""Measures the error rates of `fix`, on scripted models that obey a lost rule with one question 30% of the time."""

import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from measuring import Figure

sys.path.append(str(Path(__file__).parents[2]))
RUNS = 100
FEWER_RUNS = 30


def _simulate_one(useless: float, best: float, seed: int) -> dict[str, Any]:
    from tests.support.fixable_models import among_useless

    with TemporaryDirectory() as folder:
        return among_useless(Path(folder), f"{useless} {best} {seed}", useless, best)


def _simulate(useless: float, best: float, runs: int = RUNS) -> list[dict[str, Any]]:
    """Return the rule's result in each run, where 15 candidates give the adherence `useless` and one gives `best`."""
    with ProcessPoolExecutor() as pool:
        return list(pool.map(partial(_simulate_one, useless, best), range(runs)))


def _percent(flags: Iterable[bool]) -> float:
    return 100 * fmean(flags)


def _gain_figures(name: str, rules: list[dict[str, Any]], true_gain: float) -> Iterator[Figure]:
    """Yield the mean of the gains that were claimed, and how often their intervals hold the true one."""
    claimed = [rule for rule in rules if rule["gain"] is not None]
    mean = 100 * fmean(rule["gain"] for rule in claimed)
    true_points = 100 * true_gain
    yield Figure(
        f"{name}: mean reported gain, where {true_points:.0f} is true", mean, "", at_most=true_points + 3
    )
    covered = _percent(rule["low"] <= true_gain <= rule["high"] for rule in claimed)
    yield Figure(f"{name}: intervals that hold the true gain", covered, "%", at_least=90)


def measure() -> Iterator[Figure]:
    rules = _simulate(useless=0.3, best=0.3)
    claims = _percent(rule["gain"] is not None for rule in rules)
    yield Figure("16 useless candidates: runs that claim a gain", claims, "%", at_most=5)

    rules = _simulate(useless=0.3, best=0.95, runs=FEWER_RUNS)
    finds = _percent("try 5.md" in (rule["candidate"] or "") for rule in rules)
    yield Figure("one of 16 gives 95%: runs that find it", finds, "%", at_least=90)
    stacked = _percent(" + " in (rule["candidate"] or "") for rule in rules)
    yield Figure("one of 16 gives 95%: runs that add a useless second change", stacked, "%")
    fixed = _percent(rule["outcome"] == "fixed" for rule in rules)
    yield Figure("one of 16 gives 95%: runs that call it fixed", fixed, "%")
    yield from _gain_figures("one of 16 gives 95%", rules, true_gain=0.65)

    rules = _simulate(useless=0.8, best=0.8, runs=FEWER_RUNS)
    claims = _percent(rule["gain"] is not None for rule in rules)
    yield Figure("all 16 give 80%: runs that claim a gain", claims, "%")
    fixed = _percent(rule["outcome"] == "fixed" for rule in rules)
    yield Figure("all 16 give 80%: runs that call it fixed", fixed, "%")
    yield from _gain_figures("all 16 give 80%", rules, true_gain=0.5)
