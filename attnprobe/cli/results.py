"""`show` and `export`."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from attnprobe.cli.options import Run
from attnprobe.cli.output import print_fields, say
from attnprobe_harness.errors import InputError
from attnprobe_harness.files import replacing
from attnprobe_harness.logs.conversation import calls_in
from attnprobe_harness.report.labels import printable

if TYPE_CHECKING:
    from attnprobe_harness.store.tables import RunTables


class Format(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"
    PARQUET = "parquet"


def show(
    run: Run,
    trial_id: Annotated[str, typer.Argument(help="A trial_id, or the start of one.")],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, with the token ids or the raw request.")
    ] = False,
) -> None:
    """Print one trial whole."""
    from attnprobe_harness.store.folder import open_run
    from attnprobe_harness.store.tables import INTERVENTION_COLUMNS, read_trial

    with open_run(run) as opened:
        trial = read_trial(opened, trial_id)
    if as_json:
        print(json.dumps(trial))
        return
    texts = [(message["role"], _with_calls(message)) for message in trial["messages"]]
    texts += [(name, trial[name]) for name in ("reasoning", "response") if trial[name] is not None]
    for kind in ("self", "judge"):
        attempts = enumerate(trial.get(f"{kind}_attempts", ()), 1)
        texts += [(f"{kind}, attempt {n}", one["error"] or one["raw_reply"]) for n, one in attempts]
    for title, text in texts:
        print(f"── {title} ──\n{printable(text)}\n")
    print_fields(
        {key: trial.get(key) for key in INTERVENTION_COLUMNS if key not in ("reasoning", "response")}
    )


def _with_calls(message: dict[str, Any]) -> str:
    calls = [f"→ {name}({arguments})" for name, arguments in calls_in(message)]
    return "\n".join(filter(None, [message["content"], *calls]))


def export(
    run: Run,
    file_format: Annotated[
        Format | None,
        typer.Option("--format", case_sensitive=False, help="[default: FILE's ending, or jsonl]"),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="[default: stdout]")
    ] = None,
    interventions: Annotated[
        bool, typer.Option("--interventions", help="The trials of `explain`, in place of the sweep's.")
    ] = False,
    db: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Upsert into postgresql://USER@HOST/DATABASE or sqlite:///FILE."),
    ] = None,
) -> None:
    """Write one row a trial."""
    from attnprobe_harness.store.export.files import WRITERS

    if db is not None:
        if file_format or output or interventions:
            raise InputError("--db goes without --format, --output and --interventions.")
        _export_to_database(read(run), db)
        return
    ending = output.suffix.lower().lstrip(".") if output else ""
    name = file_format or (ending if ending in WRITERS else "jsonl")
    if output is None and name == "parquet":
        raise InputError("Parquet is not text. Name a file with -o.")
    tables = read(run)
    rows = tables.interventions if interventions else tables.trials
    if output is None:
        WRITERS[name](rows, sys.stdout.buffer)
    else:
        with replacing(output) as file:
            WRITERS[name](rows, file)
    say_notes(tables)


def _export_to_database(tables: "RunTables", url: str) -> None:
    from attnprobe_harness.store.export.database import TABLE, export_to_database

    shown = export_to_database(tables, url)
    say_notes(tables)
    say(f"Wrote {len(tables.trials):,} trials to {TABLE} in {shown}")


def read(run: Path) -> "RunTables":
    from attnprobe_harness.store.folder import open_run
    from attnprobe_harness.store.tables import read_tables

    with open_run(run) as opened:
        return read_tables(opened)


def say_notes(tables: "RunTables") -> None:
    from attnprobe_harness.analysis.notes import run_notes

    for note in run_notes(tables):
        say(note)
