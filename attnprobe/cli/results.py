"""`show`, `export` and `report`: the commands that read a run."""

from __future__ import annotations

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from attnprobe.cli.output import print_fields, say
from harness.errors import InputError
from harness.report.labels import printable, run_line

if TYPE_CHECKING:
    from harness.runs.tables import RunTables

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]

STATUS_ADVICE = {
    "truncated": "they reached max_tokens before the check could decide. Raise max_tokens",
    "context_overflow": "the server refused or shortened the prompt. Check its window",
    "filtered": "the provider's content filter stopped them",
    "error": "see the error column of `attnprobe export`. Run the same command to try them again",
}


class Format(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"
    PARQUET = "parquet"


def show(
    run: Run,
    trial_id: Annotated[str, typer.Argument(help="A trial_id, or the start of one.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with the token ids.")] = False,
) -> None:
    """Print one trial whole."""
    from harness.runs.folder import open_run
    from harness.runs.tables import COLUMNS, read_trial

    with open_run(run) as opened:
        trial = read_trial(opened, trial_id)
    if as_json:
        print(json.dumps(trial))
        return
    texts = [(message["role"], message["content"]) for message in trial["messages"]]
    texts += [(name, trial[name]) for name in ("reasoning", "response") if trial[name] is not None]
    for title, text in texts:
        print(f"── {title} ──\n{printable(text)}\n")
    print_fields({name: trial[name] for name in COLUMNS if name not in ("reasoning", "response")})


def export(
    run: Run,
    file_format: Annotated[
        Format | None,
        typer.Option("--format", case_sensitive=False, help="[default: FILE's ending, or jsonl]"),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="[default: stdout]")
    ] = None,
) -> None:
    """Write one row a trial."""
    from harness.runs.export import WRITERS

    ending = output.suffix.lower().lstrip(".") if output else ""
    name = file_format or (ending if ending in WRITERS else "jsonl")
    if output is None and name == "parquet":
        raise InputError("Parquet is not text. Name a file with -o.")
    tables = _read(run)
    if output is None:
        WRITERS[name](tables.trials, sys.stdout.buffer)
    else:
        with output.open("wb") as file:
            WRITERS[name](tables.trials, file)
    _say_what_is_lacking(tables)


def report(run: Run) -> None:
    """Print each rule's map, and write the figures and summary.json into RUN."""
    present(run, _read(run))


def present(folder: Path, tables: RunTables) -> None:
    from rich.console import Console

    from harness.analysis.surface import surfaces
    from harness.report.terminal import surface_table
    from harness.report.write import write_report

    maps, console = surfaces(tables), Console(highlight=False)
    print(printable(run_line(tables.meta)), end="\n\n", flush=True)
    for surface in maps:
        console.print(surface_table(surface, tables.meta))
    _say_what_is_lacking(tables)
    for path in write_report(folder, tables, maps):
        say(f"Wrote {path}")


def _read(run: Path) -> RunTables:
    from harness.runs.folder import open_run
    from harness.runs.tables import read_tables

    with open_run(run) as opened:
        return read_tables(opened)


def _say_what_is_lacking(tables: RunTables) -> None:
    if len(tables.missing):
        say(f"Trials not run yet: {len(tables.missing):,}. `attnprobe run` resumes the sweep.")
    for status, count in tables.trials["status"].value_counts().items():
        if status != "ok":
            say(f"Trials with the status {status}: {count:,}; {STATUS_ADVICE[str(status)]}.")
    if tables.superseded:
        say(
            f"Trials from earlier settings of this run: {tables.superseded:,}. They are kept, and left out here."
        )
