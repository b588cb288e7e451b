"""Which changes between neighbouring cells count as cliffs."""

import numpy as np
import pytest
from statsmodels.stats.proportion import proportions_ztest

from attnprobe_harness.analysis.findings.cliffs import find_cliffs
from tests.support.simulated_maps import drawn, findings_at, simulated_grid


def test_cliffs_have_the_two_proportion_tests_p_value_on_both_axes():
    along_depth, along_length = findings_at([[0.9, 0.9, 0.9], [0.9, 0.9, 0.4]]).cliffs
    chance = proportions_ztest([27, 12], [30, 30])[1]
    assert (along_depth.axis, along_depth.length, along_depth.before, along_depth.after) == (
        "depth",
        2000,
        0.5,
        1,
    )
    assert (along_length.axis, along_length.depth, along_length.before, along_length.after) == (
        "length",
        1,
        1000,
        2000,
    )
    assert (along_depth.p_value, along_length.p_value) == pytest.approx((2 * chance, chance))
    assert along_depth.drop == pytest.approx(0.5)


def test_a_significant_change_must_also_be_large():
    assert [len(findings_at([[1, rate]], repeats=1000).cliffs) for rate in (0.81, 0.8)] == [0, 1]


@pytest.mark.slow
def test_chance_cliffs_on_a_large_flat_map_are_seldom_firm():
    random = np.random.default_rng(0)
    maps = [
        find_cliffs(simulated_grid(drawn(random, np.full((3, 10), 0.7)), intervals=False))
        for _ in range(1000)
    ]
    assert np.mean([bool(each) for each in maps]) > 0.2
    assert (
        np.mean([any(cliff.firm for cliff in each) for each in maps]) <= 0.05 + 0.014
    )  # two standard errors


def test_two_repeats_make_no_firm_cliff():
    assert [cliff.firm for n in (2, 4) for cliff in findings_at([[1, 0]], repeats=n).cliffs] == [False, True]
