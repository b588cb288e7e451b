"""`show`, `export`, `report` and `merge`: the commands that need no model."""

from __future__ import annotations

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from attnprobe.cli.options import Run
from attnprobe.cli.output import INCOMPLETE, print_fields, say
from harness.errors import InputError
from harness.report.labels import printable, run_line

if TYPE_CHECKING:
    from harness.analysis.explain.explanation import Explanation
    from harness.runs.tables import RunTables


class ScorerName(StrEnum):
    CHECK = "check"
    SELF = "self"
    JUDGE = "judge"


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
    from harness.runs.folder import open_run
    from harness.runs.tables import INTERVENTION_COLUMNS, read_trial

    with open_run(run) as opened:
        trial = read_trial(opened, trial_id)
    if as_json:
        print(json.dumps(trial))
        return
    texts = [(message["role"], message["content"]) for message in trial["messages"]]
    texts += [(name, trial[name]) for name in ("reasoning", "response") if trial[name] is not None]
    for kind in ("self", "judge"):
        attempts = enumerate(trial.get(f"{kind}_attempts", ()), 1)
        texts += [
            (f"{kind}, attempt {n}", attempt["error"] or attempt["raw_reply"]) for n, attempt in attempts
        ]
    for title, text in texts:
        print(f"── {title} ──\n{printable(text)}\n")
    print_fields(
        {name: trial.get(name) for name in INTERVENTION_COLUMNS if name not in ("reasoning", "response")}
    )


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
) -> None:
    """Write one row a trial."""
    from harness.runs.export import WRITERS

    ending = output.suffix.lower().lstrip(".") if output else ""
    name = file_format or (ending if ending in WRITERS else "jsonl")
    if output is None and name == "parquet":
        raise InputError("Parquet is not text. Name a file with -o.")
    tables = read(run)
    rows = tables.interventions if interventions else tables.trials
    if output is None:
        WRITERS[name](rows, sys.stdout.buffer)
    else:
        with output.open("wb") as file:
            WRITERS[name](rows, file)
    _say_notes(tables)


def report(
    run: Run,
    scorer: Annotated[
        ScorerName, typer.Option(case_sensitive=False, help="Whose verdict is mapped.")
    ] = ScorerName.CHECK,
) -> None:
    """Print each rule's map, and write the figures and summary.json into RUN."""
    present(run, read(run), scorer.value)


def merge(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, with their shards.")],
    out: Annotated[Path | None, typer.Option(help="The joined run.  [default: RUN, if there is one]")] = None,
) -> None:
    """Join shards into one run, report on it, and name what is missing."""
    from harness.report.terminal import missing_lines
    from harness.runs.merge import merge

    if out is None and len(runs) > 1:
        raise InputError("Name the joined run with --out.")
    folder = out or runs[0]
    gaps = merge(runs, folder)
    tables = read(folder)
    unexplained = not all(found.complete for found in present(folder, tables))
    if not tables.missing.empty or tables.unprobed or unexplained:
        for line in gaps + missing_lines(tables):
            say(line)
    if not tables.complete or tables.unprobed or unexplained:
        raise typer.Exit(INCOMPLETE)


def present(
    folder: Path, tables: RunTables, scorer: str = "check", with_maps: bool = True
) -> list[Explanation]:
    from rich.console import Console

    from harness.analysis.explain.explanation import explanations
    from harness.analysis.scorers import scored_by
    from harness.analysis.surface import by_rule, surfaces
    from harness.report.explain_terminal import explanation_table
    from harness.report.terminal import agreement_table, rule_table
    from harness.report.write import write_report

    scored = scored_by(tables, scorer)
    maps, console = surfaces(scored), Console(highlight=False)
    print(printable(run_line(scored.meta)), end="\n\n", flush=True)
    if with_maps:
        for of_rule in by_rule(maps).values():
            console.print(rule_table(of_rule, scored.meta))
        console.print(agreement_table(tables), end="")
    explained = explanations(tables)
    for explanation in explained:
        console.print(explanation_table(explanation, tables.meta))
    _say_notes(tables)
    *figures, summary = write_report(folder, tables, maps, scorer, explained)
    say(f"Wrote {figures[0] if len(figures) == 1 else figures[0].parent} and {summary}")
    return explained


def read(run: Path) -> RunTables:
    from harness.runs.folder import open_run
    from harness.runs.tables import read_tables

    with open_run(run) as opened:
        return read_tables(opened)


def _say_notes(tables: RunTables) -> None:
    from harness.analysis.notes import run_notes

    for note in run_notes(tables):
        say(note)
