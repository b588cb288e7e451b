"""The commands that work with a run's stored trials: `show`, `export`, `score`, `review` and `merge`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from attnprobe.api.options import make_budget
from attnprobe.cli.options import JudgeOption, MaxCostOption, ModelsFileOption, RunArgument
from attnprobe.cli.output import (
    EXIT_INCOMPLETE,
    print_and_write_report,
    print_fields,
    resumable,
    say,
    say_notes,
)
from attnprobe_harness.errors import InputError
from attnprobe_harness.report.labels import printable


class ExportFormat(StrEnum):
    """The choices of `export --format`."""

    JSONL = "jsonl"
    CSV = "csv"
    PARQUET = "parquet"


def show(
    run: RunArgument,
    trial_id: Annotated[str, typer.Argument(help="A trial_id, or the start of one.")],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, with the token ids or the raw request.")
    ] = False,
) -> None:
    """Print one trial whole."""
    from attnprobe.api.results import read_transcript, read_whole_trial

    if as_json:
        print(json.dumps(read_whole_trial(run, trial_id)))
        return
    sections, fields = read_transcript(run, trial_id)
    for title, text in sections:
        print(printable(f"── {title} ──\n{text}\n"))
    print_fields(fields)


def export(
    run: RunArgument,
    file_format: Annotated[
        ExportFormat | None,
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
    from attnprobe.api.results import export_trials, read_run, upsert_trials

    if db is None:
        tables = export_trials(run, output, file_format, interventions)
        say_notes(tables)
        return
    if file_format or output or interventions:
        raise InputError("--db goes without --format, --output and --interventions.")
    tables = read_run(run)
    table_name, safe_url = upsert_trials(tables, db)
    say_notes(tables)
    say(f"Wrote {len(tables.trials):,} trials to {table_name} in {safe_url}")


def score(
    run: RunArgument,
    suite: Annotated[
        str | None, typer.Option(metavar="FILE", help="Take the checks from this suite.")
    ] = None,
    judge: JudgeOption = None,
    models: ModelsFileOption = None,
    max_cost: MaxCostOption = None,
) -> None:
    """Score the stored replies again, or add a judge. The swept model is not called."""
    from attnprobe.api.scoring import score_folder

    budget = make_budget(max_cost)
    with resumable(run, budget):
        tables = score_folder(run, suite, judge, models, budget)
    print_and_write_report(run, tables)
    if not tables.complete:
        raise typer.Exit(EXIT_INCOMPLETE)


def review(
    run: RunArgument,
    size: Annotated[int, typer.Option("--size", "-n", min=1, help="Trials to draw.")] = 50,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="[default: RUN/review.csv]")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Decides the sample.")] = 0,
    labels: Annotated[Path | None, typer.Option(metavar="FILE", help="Read a labelled sheet back.")] = None,
) -> None:
    """Draw a sample of trials to label, or read the labels back."""
    from attnprobe.api.results import read_run
    from attnprobe.api.scoring import draw_review_sheet, store_review_labels

    if labels is not None:
        label_count = store_review_labels(run, labels)
        say(f"Stored {label_count:,} labels.")
        print_and_write_report(run, read_run(run))
        return
    sheet, trial_count = draw_review_sheet(run, size=size, seed=seed, output=output)
    say(
        f"Wrote {trial_count:,} trials to {sheet}. In its label column, write yes where the reply follows the "
        f"rule and no where it does not. Then: attnprobe review {run} --labels {sheet}"
    )


def merge(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, with their shards.")],
    out: Annotated[Path | None, typer.Option(help="The joined run.  [default: RUN, if there is one]")] = None,
) -> None:
    """Join shards into one run, report on it, and name what is missing."""
    from attnprobe.api.results import merge_runs, read_run
    from attnprobe_harness.report.terminal import missing_lines

    if out is None and len(runs) > 1:
        raise InputError("Name the joined run with --out.")
    folder = out or runs[0]
    missing_shards = merge_runs(runs, folder)
    tables = read_run(folder)
    findings = print_and_write_report(folder, tables)
    explain_is_unfinished = not all(explanation.complete for explanation in findings.explanations)
    follow_up_is_unfinished = tables.unprobed or explain_is_unfinished
    if not tables.missing.empty or follow_up_is_unfinished:
        for line in missing_shards + missing_lines(tables):
            say(line)
    if not tables.complete or follow_up_is_unfinished:
        raise typer.Exit(EXIT_INCOMPLETE)
