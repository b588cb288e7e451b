"""The verdict on tables of interventions whose outcomes are dictated."""

import pandas as pd
import pytest

from attnprobe_harness.explain import rationale
from attnprobe_harness.explain.cautions import cautions
from attnprobe_harness.explain.effects import verdict_pairs, with_outcomes
from attnprobe_harness.explain.verdict import weigh
from attnprobe_harness.scoring.outcome import obeyed as obeyed_replies
from tests.support.sweeps import made_up_meta

META = made_up_meta()
RESCUE = {"baseline": 10, "unbiased": 2, "restore": 10, "placebo": 2, "starve": 2}


def table(degenerate=(), repeats=30, **obeyed):
    """`obeyed` gives how many of each repeat's ten trials pass the check."""
    rows = [
        {
            "rule_id": "door",
            "arm": "intervention",
            "intervention": name,
            "source_trial_id": f"{repeat}/{trial}",
            "repeat": repeat,
            "rule_visible": 1,
            "finish": "stop",
            "bias": 5.0 if "dose" in name else None,
            "expect_probability": None,
            "attention_mass": 0.1,
            "adhered": trial < count,
            "degenerate": "loop" if name in degenerate else None,
        }
        for name, count in {**RESCUE, **obeyed}.items()
        for repeat in range(repeats)
        for trial in range(10)
    ]
    trials = pd.DataFrame(rows).astype({"adhered": "boolean"})
    usual = [("door", "loop")] if "baseline" in degenerate else []
    return with_outcomes(trials.assign(obeyed=obeyed_replies(trials, META.suite, usual)), usual)


@pytest.mark.parametrize(
    ("changes", "verdict", "share"),
    [
        ({}, "dilution", 1),
        ({"restore": 5}, "partly dilution", 3 / 8),
        ({"starve": 10}, "partly dilution", 1),
        ({"placebo": 10}, "not restored by attention", 0),
        ({"restore": 2, "placebo": 0}, "not restored by attention", 0),
        ({"degenerate": ["restore"]}, "not restored by attention", -2 / 8),
        ({"degenerate": ["starve"]}, "partly dilution", 1),
        ({"degenerate": list(RESCUE)}, "dilution", 1),
        ({"baseline": 4, "restore": 4}, "never followed", 1),
        ({"unbiased": 10}, "no loss", None),
        ({"repeats": 5}, "inconclusive", 1),
    ],
)
def test_the_criteria(changes, verdict, share):
    found = weigh(verdict_pairs(table(**changes)))
    assert (found.verdict, found.share and found.share.value) == (verdict, share)


def cautioned(trials):
    swept = pd.DataFrame([{"trial_id": "", "passed": False}])
    return list(cautions(META, META.suite.rules[0], swept, trials))


def test_a_dose_that_helps_where_restoring_does_not_is_named():
    (note,) = cautioned(table(restore=2, dose=9, placebo_dose=2))
    assert "+5 on the rule in every head does take adherence from 20% to 90% (n = 300" in note
    assert not cautioned(table(dose=9, placebo_dose=2))
    assert not cautioned(table(restore=2, dose=9, placebo_dose=9))
    assert not cautioned(table(restore=2, dose=2, placebo_dose=0))


def test_a_verdict_that_rests_on_degenerate_replies_says_so():
    assert not cautioned(table())
    marked, by_check = cautioned(table(degenerate=["restore"]))
    assert marked.endswith("restore 300 of 300.")
    assert "would be: dilution" in by_check


def test_a_gain_that_the_placebo_matches_is_not_denied():
    pairs = verdict_pairs(table(placebo=10))
    assert "filler does much the same" in rationale.tested(weigh(pairs), pairs, None, False)
