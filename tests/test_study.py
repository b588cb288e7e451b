"""The study's runs are in format 1, so they must always open, and give what was published."""

import json

import pytest

from attnprobe_harness.report.findings_of_run import RunFindings
from attnprobe_harness.report.summary import run_summary
from tests.support.docs import ROOT
from tests.support.sweeps import shown, stored_tables


@pytest.mark.parametrize("model", ["smol-360m", "smol-135m"])
def test_a_published_run_gives_its_published_findings(model):
    folder = ROOT / "results/study" / model
    tables, published = stored_tables(folder), json.loads((folder / "summary.json").read_bytes())
    assert tables.complete
    for found, rule in zip(run_summary(RunFindings.of(tables))["rules"], published["rules"], strict=True):
        # An earlier release's passes show nothing until `score` has run, and neither does its lack of a loss.
        assert "stale" in [reason["kind"] for reason in found["reasons"]]
        assert (found["verdict"], found["dilution_score"]) == (
            rule["verdict"].replace("no loss", "inconclusive"),
            pytest.approx(rule["dilution_score"]),
        )
    trial = shown(folder, tables.trials["trial_id"].iloc[-1])
    assert len(trial["token_ids"]) == trial["prompt_tokens"]
