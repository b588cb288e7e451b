from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from statsmodels.stats.proportion import proportions_ztest

from attnprobe_harness.analysis.findings.cliffs import cliffs
from attnprobe_harness.analysis.findings.rule import rule_findings
from attnprobe_harness.report.words.advice import advice_headline, full_advice
from attnprobe_harness.report.words.sentences import effective_length_label, power_line
from attnprobe_harness.stats.differences import difference
from tests.support.simulated_maps import META, drawn, exact, surface
from tests.support.sweeps import made_up_meta, small


def found(rates, repeats=30, baseline=1.0, moves="rule", **settings):
    return rule_findings([surface(exact(rates, repeats), exact(baseline, repeats), **settings)], moves)


@pytest.mark.parametrize(
    ("rates", "words"),
    [
        ([[1, 1, 1, 0, 0]], "Keep the rule in the first 50% of the filler, and the prompt within 1k tokens."),
        ([[0, 0, 0, 1, 1]], "Keep the rule in the last 25% of the filler, and the prompt within 1k tokens."),
        (
            [[1, 0, 0, 1, 1]],
            "Keep the rule at the start or in the last 25% of the filler, and the prompt within 1k",
        ),
        ([[0, 1, 1, 0, 0]], "Keep the rule between 25% and 50% of the filler,"),
        (
            [[1, 1, 1], [1, 1, 0], [0, 0, 0]],
            "Keep the rule in the first 50% of the filler, and the prompt within 2k",
        ),
        ([[1, 1, 1], [1, 1, 1], [0, 0, 0]], "Keep the prompt within 2k tokens."),
        ([[1, 0, 1], [0, 1, 1]], "Keep the rule at the end of the filler, and the prompt within 2k"),
        ([[0, 0], [1, 1]], "No context budget"),
        ([[0, 0], [0, 0]], "The rule fails at every tested depth and length."),
        ([[0.8, 0]], "The rule is not shown to hold at any tested depth or length."),
        ([[1, 1], [1, 0.9]], "The rule holds at every tested depth and length."),
    ],
)
def test_advice_follows_the_curve(rates, words):
    assert advice_headline(found(rates), META).startswith(words)


def test_advice_stays_inside_the_grid():
    words = full_advice(found([[1, 1, 0]], depths=[0.1, 0.5, 0.9]), META)
    assert words.startswith("Keep the rule between 10% and 50% of the filler")
    assert words.endswith("Tested only at 1k tokens and 3 depths from 10% to 90%.")
    offsets = advice_headline(found([[1, 1, 0]], depths=[0, 200, 400]), replace(META, depth_unit="tokens"))
    assert offsets.startswith("Keep the rule between token 0 and token 200, and")


def test_too_few_trials_names_a_number_that_is_enough():
    few = found([[1, 1]], repeats=3)
    assert few.placement.outcome == "too few trials"
    assert "About 9 repeats" in full_advice(few, META)
    assert [found([[1, 1]], repeats=n).placement.outcome for n in (8, 9)] == ["too few trials", "holds"]


def test_a_clear_failure_on_few_trials_advises_no_place():
    few = found([[1, 1, 0]], repeats=3)
    assert few.placement.outcome == "fails"
    assert advice_headline(few, META) == "The rule is not shown to hold at any tested depth or length."


def test_a_lone_lucky_cell_does_not_raise_the_budget():
    assert found([[1, 1, 1], [0.4, 0.9, 0.4]], repeats=10).placement.context_budget == 1000


def test_a_payloads_depth_is_not_the_teams_to_choose():
    assert found([[1, 1], [1, 0]], moves="payload", payload="p").placement.context_budget == 1000


def test_a_payload_that_needs_no_filler_is_not_advised_around():
    maps = [
        surface(exact([[rate] * 2]), exact(rate), payload=name) for name, rate in (("mild", 1), ("harsh", 0))
    ]
    both = rule_findings(maps, "payload")
    assert (both.placement.outcome, both.placement.context_budget) == ("fails", None)
    assert advice_headline(both, made_up_meta(small(moves="payload"))).endswith("breaks under harsh.")
    assert (both.worst_cell.payload_id, effective_length_label(both)) == ("harsh", "none")
    assert [mapped.dilution.score is None for mapped in both.maps] == [False, True]


def test_the_score_is_clipped_only_after_averaging():
    level = found([[0.9, 0.5, 0.7]], baseline=0.7)
    assert level.dilution.score.value == pytest.approx(0)
    assert [loss.value for loss in level.vulnerabilities.values()] == pytest.approx([-2 / 7, 2 / 7, 0])
    assert found([[1, 1]], baseline=0.7).dilution.score.value == 0


def test_a_reference_under_half_gives_no_score():
    never = found([[0.4, 0]], baseline=0.4)
    assert (never.dilution.score, never.vulnerabilities, never.effective_length) == (None, {}, None)
    assert never.placement.outcome == "never followed"
    assert found([[0.5, 0]], baseline=0.5).dilution.score.value == 0.5


def test_trials_that_all_agree_still_leave_a_doubt():
    assert found([[1, 1]], repeats=10).dilution.score.high == pytest.approx(0.2775, abs=1e-4)


def test_questions_that_differ_widen_the_score():
    outcomes = np.zeros((1, 2, 30, 4))
    outcomes[..., :2] = 1
    score = rule_findings([surface(outcomes)], "rule").dilution.score
    assert (score.low, score.value, score.high) == (0, 0.5, 1)


@pytest.mark.parametrize(
    ("rates", "length"),
    [([[1, 1], [1, 0.7], [1, 0.6], [1, 1]], 1000), ([[0.5, 1], [1, 1]], None), ([[1, 1], [1, 1]], 2000)],
)
def test_effective_length_ends_at_the_first_loss(rates, length):
    assert found(rates).effective_length == length


def test_cliffs_have_the_two_proportion_tests_p_value_on_both_axes():
    along_depth, along_length = found([[0.9, 0.9, 0.9], [0.9, 0.9, 0.4]]).cliffs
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
    assert [len(found([[1, rate]], repeats=1000).cliffs) for rate in (0.81, 0.8)] == [0, 1]


@pytest.mark.slow
def test_chance_cliffs_on_a_large_flat_map_are_seldom_firm():
    random = np.random.default_rng(0)
    maps = [cliffs(surface(drawn(random, np.full((3, 10), 0.7)), intervals=False)) for _ in range(1000)]
    assert np.mean([bool(each) for each in maps]) > 0.2
    assert (
        np.mean([any(cliff.firm for cliff in each) for each in maps]) <= 0.05 + 0.014
    )  # two standard errors


def test_the_sign_flip_test_equals_enumeration():
    sums = np.array([3, -1, 0, -4, -2, -2, 1, -5])
    totals = np.array([sums @ signs for signs in product((1, -1), repeat=len(sums))])
    tested = difference(sums, np.full(len(sums), 5))
    assert (tested.p_lower, tested.p_higher) == ((totals <= sums.sum()).mean(), (totals >= sums.sum()).mean())


def test_plan_says_when_no_cliff_can_be_found():
    assert power_line(3, 5, 2).startswith("no cliff reliably")
    assert power_line(30, 1, 1).startswith("no cliff:")
    assert "lengths" in power_line(30, 1, 4)


def test_two_repeats_make_no_firm_cliff():
    assert [cliff.firm for n in (2, 4) for cliff in found([[1, 0]], repeats=n).cliffs] == [False, True]


def test_a_rule_that_is_weak_everywhere_is_not_said_to_hold():
    assert advice_headline(found([[0.5, 0.5]], repeats=200, baseline=0.5), META).startswith(
        "The rule fails at every"
    )


def test_fillers_that_all_agree_count_as_one_pair_each():
    same, worse = (difference([change] * 10, [60] * 10).change for change in (0, -12))
    assert (same.low, same.high) == pytest.approx((-0.2775, 0.2775), abs=1e-4)
    assert worse.low < -0.4 and -0.15 < worse.high < 0


def flips_as_low(sums, sizes, change):
    """The sign-flip test of any change, by enumeration."""
    residuals = sums - change * sizes
    return np.mean(
        [residuals @ signs <= residuals.sum() + 1e-9 for signs in product((1, -1), repeat=len(sums))]
    )


def test_a_changes_interval_ends_where_its_test_starts_to_reject():
    sums, sizes = np.array([-9, -1, 0, -29, -2, -28, 1, -5]), np.array([30, 30, 28, 30, 25, 30, 30, 30])
    change = difference(sums, sizes).change
    assert flips_as_low(sums, sizes, change.high + 1e-6) <= 0.025 < flips_as_low(sums, sizes, change.high)
    assert flips_as_low(-sums, sizes, 1e-6 - change.low) <= 0.025 < flips_as_low(-sums, sizes, -change.low)


@given(st.lists(st.integers(-4, 1), min_size=2, max_size=40))
@example([-2] * 5 + [0] * 5)
@example([-4] + [-1] * 5)
def test_an_interval_and_its_verdict_agree(sums):
    found = difference(sums, [5] * len(sums))
    assert (found.change.high < 0) == (found.direction == "lower")
    assert (found.change.low > 0) == (found.direction == "higher")
    assert found.change.low <= found.change.value <= found.change.high


def test_a_gain_short_of_perfect_is_not_surer_than_a_perfect_one():
    perfect, nearly = (difference(sums, [3] * 24).change for sums in ([3] * 24, [3] * 22 + [2] * 2))
    # Fillers that gain nothing, one in seven, would all go undrawn about 1 time in 40.
    assert nearly.low < perfect.low == pytest.approx(6 / 7, abs=0.01)
