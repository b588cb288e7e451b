"""A few runs with known rates. scripts/benchmark/bench_fix.py measures the error rates on many."""

import pytest

from tests.support.fixable_models import among_useless

RUNS = 3


@pytest.mark.slow
@pytest.mark.parametrize("best", [0.3, 0.95])
def test_the_one_useful_candidate_is_found_and_no_other(tmp_path_factory, best):
    rules = [
        among_useless(tmp_path_factory.mktemp("fix"), f"{best} {seed}", 0.3, best) for seed in range(RUNS)
    ]
    right = sum(rule["candidate"] == ("try 5.md" if best > 0.3 else None) for rule in rules)
    assert right >= RUNS - 1
