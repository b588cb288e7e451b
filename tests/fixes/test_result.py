"""fix.json against its JSON Schema, and against files that earlier releases stored."""

import json

import jsonschema
import pytest
from pydantic import TypeAdapter

from attnprobe_harness.fixes.result import FIX_FILE, FixResult, load_result, write_fix
from tests.support.docs import ROOT

STORED = ROOT / "tests/support/stored_runs/format_2/fixed/fix" / FIX_FILE
SCHEMA = TypeAdapter(FixResult).json_schema()


def test_a_stored_file_is_written_back_unchanged_and_meets_the_schema(tmp_path):
    write_fix(tmp_path, load_result(STORED))
    assert (tmp_path / FIX_FILE).read_bytes() == STORED.read_bytes()
    jsonschema.validate(json.loads(STORED.read_text()), SCHEMA)


def test_the_schema_refuses_an_unknown_outcome():
    data = json.loads(STORED.read_text())
    data["rules"][0]["outcome"] = "mended"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(data, SCHEMA)


def test_the_schema_describes_every_key():
    for model in (SCHEMA, *SCHEMA["$defs"].values()):
        assert [key for key, field in model["properties"].items() if not field.get("description")] == []
