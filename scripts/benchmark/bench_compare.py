"""Measures how often `compare` names a false winner, and how often it finds a true one.

It uses the real samples of the standard suites, up to 8k and within a million tokens, with simulated verdicts.
"""

import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from measuring import Figure

sys.path.append(str(Path(__file__).parents[2]))
COMPARISONS = 1000


def _simulate(table: Any, chances: list[Any], random: np.random.Generator) -> tuple[str | None, int]:
    """Return the winner among models that obey with these chances, and the number of samples that it took.

    The models err independently, so that pairing gains nothing.
    """
    from attnprobe_harness.compare.ranking import rank
    from attnprobe_harness.stats.alpha_spending import alpha_spending_schedule

    tables = {
        name: table.assign(long=(random.random(len(table)) < chance).astype(float))
        for name, chance in zip("ABC", chances, strict=False)
    }
    for look in alpha_spending_schedule(len(table)):
        ranking = rank({name: verdicts[: look.size] for name, verdicts in tables.items()}, look.tail)
        if ranking.outcome != "undecided":
            break
    return ranking.winner, look.size


def measure() -> Iterator[Figure]:
    yield from _on_suite("standard-v1")
    # The versions differ here only in how many samples the tokens buy, which matters most for the smallest gap.
    yield from _on_suite("standard-v2", only=["57.5% against 42.5%"])


def _on_suite(suite: str, only: Collection[str] = ()) -> Iterator[Figure]:
    """Yield the error rates on one suite, in the scenarios named by `only` or else in all."""
    import pandas as pd

    from attnprobe.api.compare import prepare_comparison
    from tests.support.rival_models import steady

    models = [steady("A", 1, window=9000), steady("B", 1, window=9000)]
    comparison = prepare_comparison(models, suite, 1_000_000)
    yield Figure(
        f"{suite}: prompt tokens of all {comparison.max_samples} draws",
        comparison.max_prompt_tokens,
        "",
        at_most=1_000_000,
    )
    samples = comparison.samples["A"]
    table = pd.DataFrame(
        {
            # The part and the rule have no say in the winner, and take time to tabulate.
            "part": "all",
            "rule_id": "all",
            "filler": [f"{sample.part} {sample.filler}" for sample in samples],
            "length_or_turn": 1,
            **dict.fromkeys(("short", "counter", "short_counter", "ordinary"), np.nan),
            "has_counter": False,
            "applies": True,
            "suspect": "",
            "disturbance": "",
        }
    )
    odd_rule = pd.factorize(np.array([sample.rule_id for sample in samples]))[0] % 2
    scenarios = {
        "two at 50%": [0.5, 0.5],
        "two at 90%": [0.9, 0.9],
        "two at 50%, each strong on the other's weak rules": [0.2 + 0.6 * odd_rule, 0.8 - 0.6 * odd_rule],
        "three at 50%": [0.5, 0.5, 0.5],
        "57.5% against 42.5%": [0.575, 0.425],
        "95% against 80%": [0.95, 0.8],
        "57.5% against two at 42.5%": [0.575, 0.425, 0.425],
    }
    random = np.random.default_rng(0)
    for name in only or scenarios:
        results = [_simulate(table, scenarios[name], random) for _ in range(COMPARISONS)]
        winners, sizes = zip(*results, strict=True)
        taken = f"after {np.mean(sizes):.0f} draws on average"
        if "against" in name:
            yield Figure(f"{name}: found, {taken}", 100 * winners.count("A") / COMPARISONS, "%", at_least=90)
        else:
            named = COMPARISONS - winners.count(None)
            yield Figure(f"{name}: a winner, {taken}", 100 * named / COMPARISONS, "%", at_most=5)
