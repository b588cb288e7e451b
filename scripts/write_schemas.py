"""Writes the JSON Schemas in attnprobe/data/schemas from the pydantic models. With --check, it only compares."""

import argparse
import json
import sys
from typing import Any

from pydantic import TypeAdapter

from attnprobe.api.catalog import DATA
from attnprobe_harness.compare.summary import RankingSummary
from attnprobe_harness.config.json_schema import models_schema, suite_schema
from attnprobe_harness.fixes.result import FixResult
from attnprobe_harness.report.summary import RunComparisonSummary, RunSummary

OUTPUTS = {
    "summary": RunSummary,
    "run-comparison": RunComparisonSummary,
    "ranking": RankingSummary,
    "fix": FixResult,
}


def schemas() -> dict[str, dict[str, Any]]:
    """Return the schemas of the files that users write, and of those that attnprobe writes, by name."""
    written = {name: TypeAdapter(model).json_schema(mode="serialization") for name, model in OUTPUTS.items()}
    return {"suite": suite_schema(), "models": models_schema(), **written}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="exit 1 if a file is out of date")
    only_check = parser.parse_args().check
    for name, schema in schemas().items():
        path = DATA / "schemas" / f"{name}.schema.json"
        text = json.dumps(schema, indent=1) + "\n"
        if not only_check:
            path.write_text(text, encoding="utf-8")
        elif path.read_text(encoding="utf-8") != text:
            sys.exit(f"{path} is out of date. Run scripts/write_schemas.py.")


if __name__ == "__main__":
    main()
