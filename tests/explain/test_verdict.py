"""The verdict on tables of interventions whose outcomes are dictated."""

import pytest

from attnprobe_harness.explain.effects import verdict_pairs
from attnprobe_harness.explain.verdict import weigh_evidence
from tests.support.simulated_causes import RESCUE, dictated_trials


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
    evidence = weigh_evidence(verdict_pairs(dictated_trials(**changes)))
    assert (evidence.verdict, evidence.share and evidence.share.value) == (verdict, share)
