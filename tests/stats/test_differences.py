"""The sign-flip test and Newcombe's interval, against enumeration and statsmodels."""

from itertools import product

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from statsmodels.stats.proportion import confint_proportions_2indep

from attnprobe_harness.stats.counts import VerdictCounts
from attnprobe_harness.stats.differences import paired_difference, unpaired_difference


def test_the_sign_flip_test_equals_enumeration():
    sums = np.array([3, -1, 0, -4, -2, -2, 1, -5])
    totals = np.array([sums @ signs for signs in product((1, -1), repeat=len(sums))])
    tested = paired_difference(sums, np.full(len(sums), 5))
    assert (tested.p_lower, tested.p_higher) == ((totals <= sums.sum()).mean(), (totals >= sums.sum()).mean())


def test_fillers_that_all_agree_count_as_one_pair_each():
    same, worse = (paired_difference([change] * 10, [60] * 10).change for change in (0, -12))
    assert (same.low, same.high) == pytest.approx((-0.2775, 0.2775), abs=1e-4)
    assert worse.low < -0.4 and -0.15 < worse.high < 0


def flips_as_low(sums, sizes, change):
    """Return the sign-flip test's lower p-value for any change, by enumeration."""
    residuals = sums - change * sizes
    return np.mean(
        [residuals @ signs <= residuals.sum() + 1e-9 for signs in product((1, -1), repeat=len(sums))]
    )


def test_a_changes_interval_ends_where_its_test_starts_to_reject():
    sums, sizes = np.array([-9, -1, 0, -29, -2, -28, 1, -5]), np.array([30, 30, 28, 30, 25, 30, 30, 30])
    change = paired_difference(sums, sizes).change
    assert flips_as_low(sums, sizes, change.high + 1e-6) <= 0.025 < flips_as_low(sums, sizes, change.high)
    assert flips_as_low(-sums, sizes, 1e-6 - change.low) <= 0.025 < flips_as_low(-sums, sizes, -change.low)


@given(st.lists(st.integers(-4, 1), min_size=2, max_size=40))
@example([-2] * 5 + [0] * 5)
@example([-4] + [-1] * 5)
def test_an_interval_and_its_verdict_agree(sums):
    difference = paired_difference(sums, [5] * len(sums))
    assert (difference.change.high < 0) == (difference.direction == "lower")
    assert (difference.change.low > 0) == (difference.direction == "higher")
    assert difference.change.low <= difference.change.value <= difference.change.high


def test_a_gain_short_of_perfect_is_not_surer_than_a_perfect_one():
    perfect, nearly = (paired_difference(sums, [3] * 24).change for sums in ([3] * 24, [3] * 22 + [2] * 2))
    # Fillers that gain nothing, one in seven, would all go undrawn about 1 time in 40.
    assert nearly.low < perfect.low == pytest.approx(6 / 7, abs=0.01)


@pytest.mark.parametrize(
    ("after", "before"), [((72, 100), (50, 80)), ((3, 40), (30, 40)), ((40, 40), (37, 40))]
)
def test_the_unpaired_interval_is_newcombes_and_agrees_with_its_test(after, before):
    counts = [
        VerdictCounts.of([trial < obeyed] for trial in range(total)) for obeyed, total in (after, before)
    ]
    difference = unpaired_difference(*counts)
    assert (difference.change.low, difference.change.high) == pytest.approx(
        confint_proportions_2indep(*after, *before, method="newcomb"), abs=1e-9
    )
    assert (difference.direction == "lower") == (difference.change.high < 0)
