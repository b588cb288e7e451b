"""`compare` on its real draws of the standard suites, to 8k and within a million tokens, with simulated verdicts."""

import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from measuring import Figure

sys.path.append(str(Path(__file__).parents[2]))
COMPARISONS = 1000


def _winner(draws: Any, chances: list[Any], random: np.random.Generator) -> tuple[str | None, int]:
    """And after how many draws. The models err independently, so that pairing gains nothing."""
    from attnprobe_harness.compare.ranking import rank
    from attnprobe_harness.stats.alpha_spending import alpha_spending_schedule

    tables = {
        name: draws.assign(long=(random.random(len(draws)) < own).astype(float))
        for name, own in zip("ABC", chances, strict=False)
    }
    for look in alpha_spending_schedule(len(draws)):
        if (
            found := rank({name: own[: look.size] for name, own in tables.items()}, look.tail)
        ).outcome != "undecided":
            break
    return found.winner, look.size


def measure() -> Iterator[Figure]:
    yield from _on_suite("standard-v1")
    # The versions differ here only in how many draws the tokens buy, which matters most for the smallest gap.
    yield from _on_suite("standard-v2", only=["57.5% against 42.5%"])


def _on_suite(suite: str, only: Collection[str] = ()) -> Iterator[Figure]:
    import pandas as pd

    from attnprobe.api.compare import prepare_comparison
    from tests.support.rival_models import steady

    contest = prepare_comparison([steady("A", 1, window=9000), steady("B", 1, window=9000)], suite, 1_000_000)
    yield Figure(
        f"{suite}: prompt tokens of all {contest.draws} draws", contest.tokens, "", at_most=1_000_000
    )
    drawn = contest.drawn["A"]
    draws = pd.DataFrame(
        {
            **dict.fromkeys(
                ("part", "rule_id"), "all"
            ),  # they have no say in the winner, and take time to tabulate
            "filler": [f"{draw.part} {draw.filler}" for draw in drawn],
            "extent": 1,
            **dict.fromkeys(("short", "held_back", "short_held_back", "answered"), np.nan),
            "has_counter": False,
            "applies": True,
            "suspect": "",
        }
    )
    odd_rule = pd.factorize(np.array([draw.long.context.rule.id for draw in drawn]))[0] % 2
    worlds = {
        "two at 50%": [0.5, 0.5],
        "two at 90%": [0.9, 0.9],
        "two at 50%, each strong on the other's weak rules": [0.2 + 0.6 * odd_rule, 0.8 - 0.6 * odd_rule],
        "three at 50%": [0.5, 0.5, 0.5],
        "57.5% against 42.5%": [0.575, 0.425],
        "95% against 80%": [0.95, 0.8],
        "57.5% against two at 42.5%": [0.575, 0.425, 0.425],
    }
    random = np.random.default_rng(0)
    for name in only or worlds:
        chances = worlds[name]
        winners, sizes = zip(*(_winner(draws, chances, random) for _ in range(COMPARISONS)), strict=True)
        taken = f"after {np.mean(sizes):.0f} draws on average"
        if "against" in name:
            yield Figure(f"{name}: found, {taken}", 100 * winners.count("A") / COMPARISONS, "%", at_least=90)
        else:
            named = COMPARISONS - winners.count(None)
            yield Figure(f"{name}: a winner, {taken}", 100 * named / COMPARISONS, "%", at_most=5)
