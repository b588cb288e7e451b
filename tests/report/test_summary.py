"""Real summaries fit the published JSON Schemas. tests/test_study.py checks those that have explanations."""

import json

import jsonschema
import pytest

from attnprobe_harness.analysis.run_comparison import build_run_comparison
from attnprobe_harness.report.run_findings import RunFindings
from attnprobe_harness.report.summary import RunComparisonSummary, RunSummary
from attnprobe_harness.report.summary.build import comparison_summary, run_summary
from attnprobe_harness.report.summary.parts import IntervalSummary, SummaryModel
from tests.support.docs import ROOT
from tests.support.sweeps import stored_tables

STORED = ROOT / "tests/support/stored_runs"


def validate(summary, model):
    schema = model.model_json_schema(mode="serialization")
    jsonschema.Draft202012Validator(schema).validate(json.loads(json.dumps(summary)))


def subclasses(model):
    for subclass in model.__subclasses__():
        yield subclass
        yield from subclasses(subclass)


@pytest.mark.parametrize("name", ["format_1/local", "format_2/adaptive", "format_2/fixed", "format_2/logged"])
def test_a_stored_runs_summary_fits_the_schema(name):
    validate(run_summary(RunFindings.of(stored_tables(STORED / name))), RunSummary)


def test_a_comparisons_summary_fits_its_own_schema_and_not_a_runs():
    tables = stored_tables(STORED / "format_2/fixed")
    summary = comparison_summary(build_run_comparison({"may": tables, "june": tables}, min_drop=0.2), "check")
    assert summary["rules"][0]["runs"][1]["difference"]["change"]["value"] == 0
    validate(summary, RunComparisonSummary)
    with pytest.raises(jsonschema.ValidationError):
        validate(summary, RunSummary)


def test_an_old_probe_keeps_the_order_of_its_keys():
    tables = stored_tables(STORED / "format_1/local")
    keys = list(run_summary(RunFindings.of(tables))["probe"])
    assert keys[: len(tables.meta.probe)] == list(tables.meta.probe)


def test_an_integer_and_a_whole_float_stay_apart():
    interval = IntervalSummary(value=1.0, low=0, high=None)
    assert json.dumps(interval.model_dump()) == '{"value": 1.0, "low": 0, "high": null}'


def test_every_key_has_a_description():
    for model in subclasses(SummaryModel):
        assert [name for name, field in model.model_fields.items() if not field.description] == []
