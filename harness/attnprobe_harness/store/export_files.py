"""Writes a table of trials as JSON Lines, CSV or Parquet."""

import json
from typing import BinaryIO

import pandas as pd

# A spreadsheet runs a cell that starts with one of these as a formula.
FORMULA_START = r"^(?=\s*[=+\-@]|[\t\r])"


def write_jsonl(trials: pd.DataFrame, output: BinaryIO) -> None:
    for record in trials.to_dict("records"):
        output.write(json.dumps(record).encode() + b"\n")


def write_csv(table: pd.DataFrame, output: BinaryIO) -> None:
    """Write the table as CSV, with an apostrophe before any text that a spreadsheet would run as a formula."""
    texts = [str(name) for name, kind in table.dtypes.items() if isinstance(kind, pd.StringDtype)]
    guarded = {name: table[name].str.replace(FORMULA_START, "'", regex=True) for name in texts}
    table.assign(**guarded).to_csv(output, index=False, lineterminator="\r\n")


def write_parquet(trials: pd.DataFrame, output: BinaryIO) -> None:
    trials.to_parquet(output, index=False)


WRITERS = {"jsonl": write_jsonl, "csv": write_csv, "parquet": write_parquet}
