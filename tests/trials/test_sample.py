from collections import Counter
from itertools import product

import pytest

from attnprobe_harness.trials.cell import Cell
from attnprobe_harness.trials.probe_sample import StoredCase, draw

REPEATS, QUESTIONS, DEPTHS = 4, 3, (0.0, 0.5, 1.0)
SLOTS = [
    StoredCase(f"{depth} {repeat} {question}", "rule", "sweep", Cell(1000, depth, None, 0.0), repeat)
    for repeat, depth, question in product(range(REPEATS), DEPTHS, range(QUESTIONS))
]


@pytest.mark.parametrize("size", [3, 8, 16])
def test_weighted_totals_are_unbiased(size):
    draws, weight = 1200, Counter()
    for seed in range(draws):
        drawn = draw(SLOTS, size, seed)
        sizes = Counter(slot.cell for slot in drawn)
        weight.update({slot: REPEATS * QUESTIONS / sizes[slot.cell] for slot in drawn})
    # Four standard errors of the noisiest case, one pick in twelve.
    assert [weight[slot] / draws for slot in SLOTS] == pytest.approx([1] * len(SLOTS), abs=0.38)


def test_samples_are_even_nested_and_spread_over_repeats_first():
    smaller = set()
    for size in range(1, len(SLOTS) + 3):
        drawn = draw(SLOTS, size, seed=5)
        sizes = Counter(slot.cell for slot in drawn)
        assert len(drawn) == min(max(size, len(DEPTHS)), len(SLOTS))
        assert len(sizes) == len(DEPTHS)
        assert max(sizes.values()) - min(sizes.values()) <= 1
        assert len({(slot.cell, slot.repeat) for slot in drawn}) == min(len(drawn), REPEATS * len(DEPTHS))
        assert smaller <= set(drawn)
        smaller = set(drawn)
