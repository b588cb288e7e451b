"""Runs are compared only on the cases that they have all scored."""

from dataclasses import replace

import pandas as pd
import pytest

from attnprobe_harness.analysis.run_comparison import build_run_comparison
from attnprobe_harness.report.words.sentences import comparison_line
from tests.support.simulated_runs import edited, without
from tests.support.sweeps import suite_data, sweep


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Return a run that obeys at depths 0% and 50%, and with no filler. Each cell has 12 trials."""
    return sweep(tmp_path_factory.mktemp("run"), suite_data(lengths=[400], repeats=6))


def test_runs_are_compared_on_what_they_share(run):
    narrow = edited(without(run, "depth == 1", planned=False), "depth == 0.5", False)
    apart = replace(run, trials=run.trials.assign(case_id=run.trials["case_id"] + "0"))
    comparison = build_run_comparison({"apart": apart, "wide": run, "narrow": narrow}, 0.2)
    first, second = comparison.rules["door"]
    assert [entry.findings.dilution.score.value for entry in (first, second)] == [0, 0.5]
    assert (first.difference, second.difference.change.value, second.difference.pairs) == (None, -0.5, 24)
    assert (first.name, second.name) == ("wide", "narrow")
    assert "apart" in comparison.notes[0]
    assert "the 24 trials that every run has scored, of 36 in wide" in comparison.notes[1]


def test_a_run_is_no_better_for_erring_where_it_would_fail(run):
    entries = build_run_comparison({"old": run, "new": edited(run, "depth == 1", pd.NA)}, 0.2).rules["door"]
    assert [entry.findings.dilution.adherence.value for entry in entries] == [1, 1]


def test_a_collapse_on_few_repeats_is_not_called_no_difference(run):
    short = without(run, "repeat > 2", planned=False)
    entries = build_run_comparison({"old": short, "new": edited(short, "arm == 'sweep'", False)}, 0.2).rules[
        "door"
    ]
    assert comparison_line(entries).endswith("A test takes 6 repeats.")
