"""The clustered intervals, against other implementations and by their coverage."""

import numpy as np
import pytest
from scipy.stats import binomtest

from attnprobe_harness.stats.intervals import clustered_mean, clustered_rate


@pytest.mark.parametrize(("passed", "n"), [(10, 10), (0, 10), (7, 10), (1, 30), (1, 1)])
def test_one_trial_a_filler_gives_wilsons_interval(passed, n):
    found = clustered_rate([True] * passed + [False] * (n - passed), range(n))
    assert (found.low, found.high) == pytest.approx(
        tuple(binomtest(passed, n).proportion_ci(method="wilson"))
    )


def test_the_clustered_interval_equals_that_of_rs_survey_package():
    """From survey 4.5: svyciprop(~y, svydesign(ids = ~filler), method = "wilson")."""
    obeyed, trials = [8, 5, 7, 2, 6, 8, 3, 7, 4, 6], [8, 8, 8, 6, 8, 8, 7, 8, 8, 8]
    outcomes = [trial < k for k, n in zip(obeyed, trials, strict=True) for trial in range(n)]
    found = clustered_rate(outcomes, np.repeat(range(10), trials))
    assert (found.low, found.high) == pytest.approx((0.5498147500, 0.8534269821), abs=1e-9)


def test_copies_of_a_trial_add_no_confidence():
    outcomes = [True] * 7 + [False] * 3
    assert clustered_rate(np.repeat(outcomes, 8), np.repeat(range(10), 8)) == clustered_rate(
        outcomes, range(10)
    )


@pytest.mark.parametrize("correlation", [0.001, 0.3, 0.9])
@pytest.mark.parametrize(("truth", "fillers"), [(0.5, 3), (0.7, 10), (0.95, 10), (0.7, 30)])
def test_the_rate_interval_covers_the_truth(correlation, truth, fillers):
    random, size = np.random.default_rng(0), 1 / correlation - 1
    chances = random.beta(truth * size, (1 - truth) * size, (1000, fillers, 1))
    draws = random.random((1000, fillers, 8)) < chances
    found = [clustered_rate(draw.ravel(), np.repeat(range(fillers), 8)) for draw in draws]
    assert np.mean([interval.low <= truth <= interval.high for interval in found]) >= 0.925
    if fillers == 30 and correlation < 0.01:
        assert np.mean([interval.high - interval.low for interval in found]) < 0.14


def test_the_mass_interval_covers_the_truth():
    random = np.random.default_rng(0)
    draws = 0.01 * random.lognormal(0, 0.3, (1000, 6, 1)) * random.lognormal(0, 0.4, (1000, 6, 4))
    found = [clustered_mean(draw.ravel(), np.repeat(range(6), 4)) for draw in draws]
    truth = 0.01 * np.exp((0.3**2 + 0.4**2) / 2)
    assert 0.92 <= np.mean([interval.low <= truth <= interval.high for interval in found]) <= 0.98
    assert clustered_mean([0.1, 0.2], [0, 0]).low is None
