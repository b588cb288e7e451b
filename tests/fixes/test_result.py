"""fix.json against its JSON Schema, and against files that earlier releases stored."""

import json

import jsonschema
import pytest
from pydantic import TypeAdapter

from attnprobe_harness.fixes.result import FIX_FILE, FixResult, load_result, write_fix
from tests.support.docs import ROOT

STORED = ROOT / "tests/support/stored_runs/format_2/fixed/fix" / FIX_FILE
SCHEMA = TypeAdapter(FixResult).json_schema()


def with_keys_of(old, new):
    """Return `new` without the keys, at any depth, that `old` lacks."""
    if isinstance(old, dict):
        return {key: with_keys_of(value, new[key]) for key, value in old.items()}
    return [with_keys_of(*pair) for pair in zip(old, new, strict=True)] if isinstance(old, list) else new


def test_a_stored_file_is_written_back_whole_and_meets_the_schema(tmp_path):
    write_fix(tmp_path, load_result(STORED))
    stored = json.loads(STORED.read_text())
    assert with_keys_of(stored, json.loads((tmp_path / FIX_FILE).read_text())) == stored
    jsonschema.validate(stored, SCHEMA)


def test_the_schema_refuses_an_unknown_outcome():
    data = json.loads(STORED.read_text())
    data["rules"][0]["outcome"] = "mended"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(data, SCHEMA)


def test_the_schema_describes_every_key():
    for model in (SCHEMA, *SCHEMA["$defs"].values()):
        assert [key for key, field in model["properties"].items() if not field.get("description")] == []
