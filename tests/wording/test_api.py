"""The sentences in which `explain` gives its rationale and its cautions."""

import pandas as pd

from attnprobe_harness.explain.effects import measure_effect, rows_for, verdict_pairs
from attnprobe_harness.explain.verdict import weigh_evidence
from attnprobe_harness.explain.wording import (
    describe_evidence,
    not_reproduced,
    payload_sentences,
    verdict_cautions,
)
from tests.support.simulated_causes import dictated_trials
from tests.support.sweeps import made_up_meta

META = made_up_meta()


def cautioned(trials):
    swept = pd.DataFrame([{"trial_id": "", "passed": False}])
    return list(verdict_cautions(META, META.suite.rules[0], swept, trials))


def test_a_dose_that_helps_where_restoring_does_not_is_named():
    (note,) = cautioned(dictated_trials(restore=2, dose=9, placebo_dose=2))
    assert "+5 on the rule in every head does take adherence from 20% to 90% (n = 300" in note
    assert not cautioned(dictated_trials(dose=9, placebo_dose=2))
    assert not cautioned(dictated_trials(restore=2, dose=9, placebo_dose=9))
    assert not cautioned(dictated_trials(restore=2, dose=2, placebo_dose=0))


def test_a_verdict_that_rests_on_degenerate_replies_says_so():
    assert not cautioned(dictated_trials())
    marked, by_check = cautioned(dictated_trials(degenerate=["restore"]))
    assert marked.endswith("restore 300 of 300.")
    assert "would be: dilution" in by_check


def test_a_gain_that_the_placebo_matches_is_not_denied():
    pairs = verdict_pairs(dictated_trials(placebo=10))
    assert "filler does much the same" in describe_evidence(weigh_evidence(pairs), pairs, None, False)


def test_a_loss_to_a_payload_names_the_payload():
    trials = dictated_trials(unbiased=0, starve_payload=10)
    pairs = verdict_pairs(trials)
    assert "100% with no filler or payload" in describe_evidence(weigh_evidence(pairs), pairs, None, True)
    hiding = measure_effect(rows_for(trials, "starve_payload"), rows_for(trials, "unbiased"))
    assert "Hiding the payload changes adherence by 100 points" in " ".join(payload_sentences(True, hiding))


def test_a_failure_that_does_not_recur_gives_both_rates():
    assert "0% in the sweep and 100% in fresh trials" in not_reproduced(0, 1)
