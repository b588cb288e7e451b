"""The verdict on tables of interventions whose outcomes are dictated."""

import pandas as pd
import pytest

from harness.analysis.explain.effects import verdict_pairs, with_outcomes
from harness.analysis.explain.verdict import weigh

RESCUE = {"baseline": 10, "unbiased": 2, "restore": 10, "placebo": 2, "starve": 2}


def finding(degenerate=(), repeats=30, **obeyed):
    """`obeyed` gives how many of each repeat's ten trials pass the check."""
    rows = [
        {
            "intervention": name,
            "source_trial_id": f"{repeat}/{trial}",
            "repeat": repeat,
            "adhered": trial < count,
            "degenerate": "loop" if name in degenerate else None,
        }
        for name, count in {**RESCUE, **obeyed}.items()
        for repeat in range(repeats)
        for trial in range(10)
    ]
    return weigh(verdict_pairs(with_outcomes(pd.DataFrame(rows).astype({"adhered": "boolean"}))))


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
    found = finding(**changes)
    assert (found.verdict, found.share and found.share.value) == (verdict, share)
