"""The summary.json of a comparison against its JSON Schema."""

import json

import jsonschema
import pytest

import attnprobe
from attnprobe_harness.compare.summary import RankingSummary
from tests.support.rival_models import SUITE, steady

SCHEMA = RankingSummary.model_json_schema()


def test_a_written_summary_meets_the_schema_and_has_no_key_that_it_lacks(tmp_path):
    attnprobe.compare([steady("a", 1), steady("b", 0.5)], SUITE, budget=1000, out=tmp_path, progress=False)
    summary = json.loads((tmp_path / "summary.json").read_text())
    jsonschema.validate(summary, SCHEMA)
    assert RankingSummary.model_validate(summary).as_data() == summary
    assert "lengths" in summary and "turns" not in summary
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(summary | {"outcome": "tie"}, SCHEMA)


def test_the_schema_describes_every_key():
    for model in (SCHEMA, *SCHEMA["$defs"].values()):
        assert [key for key, field in model["properties"].items() if not field.get("description")] == []
