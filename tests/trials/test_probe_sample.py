from collections import Counter
from itertools import product

import pytest

from attnprobe_harness.trials.cell import Cell
from attnprobe_harness.trials.probe_sample import StoredCase, draw_probe_sample

REPEATS, QUESTIONS, DEPTHS = 4, 3, (0.0, 0.5, 1.0)
CASES = [
    StoredCase(f"{depth} {repeat} {question}", "rule", "sweep", Cell(1000, depth, None, 0.0), repeat)
    for repeat, depth, question in product(range(REPEATS), DEPTHS, range(QUESTIONS))
]


@pytest.mark.parametrize("size", [3, 8, 16])
def test_weighted_totals_are_unbiased(size):
    draws, weight = 1200, Counter()
    for seed in range(draws):
        drawn = draw_probe_sample(CASES, size, seed)
        sizes = Counter(case.cell for case in drawn)
        weight.update({case: REPEATS * QUESTIONS / sizes[case.cell] for case in drawn})
    # Four standard errors of the noisiest case, one pick in twelve.
    assert [weight[case] / draws for case in CASES] == pytest.approx([1] * len(CASES), abs=0.38)


def test_samples_are_even_nested_and_spread_over_repeats_first():
    smaller = set()
    for size in range(1, len(CASES) + 3):
        drawn = draw_probe_sample(CASES, size, seed=5)
        sizes = Counter(case.cell for case in drawn)
        assert len(drawn) == min(max(size, len(DEPTHS)), len(CASES))
        assert len(sizes) == len(DEPTHS)
        assert max(sizes.values()) - min(sizes.values()) <= 1
        assert len({(case.cell, case.repeat) for case in drawn}) == min(len(drawn), REPEATS * len(DEPTHS))
        assert smaller <= set(drawn)
        smaller = set(drawn)
