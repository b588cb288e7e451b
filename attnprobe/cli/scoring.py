"""`score` and `review`: second opinions on a run's replies."""

from pathlib import Path
from typing import Annotated

import typer

from attnprobe.cli.options import Judge, MaxCost, Models, Run
from attnprobe.cli.output import INCOMPLETE, resumable, say
from attnprobe.cli.report import present
from attnprobe.cli.results import read
from attnprobe_harness.errors import InputError


def score(
    run: Run,
    suite: Annotated[
        str | None, typer.Option(metavar="FILE", help="Take the checks from this suite.")
    ] = None,
    judge: Judge = None,
    models: Models = None,
    max_cost: MaxCost = None,
) -> None:
    """Score the stored replies again, or add a judge. The swept model is not called."""
    from attnprobe.api.follow_up import score
    from attnprobe_harness.runs.budget import Budget

    budget = Budget(max_cost)
    with resumable(run, budget):
        tables = score(run, suite, judge, models, budget)
    present(run, tables)
    if not tables.complete:
        raise typer.Exit(INCOMPLETE)


def review(
    run: Run,
    size: Annotated[int, typer.Option("--size", "-n", min=1, help="Trials to draw.")] = 50,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="[default: RUN/review.csv]")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Decides the sample.")] = 0,
    labels: Annotated[Path | None, typer.Option(metavar="FILE", help="Read a labelled sheet back.")] = None,
) -> None:
    """Draw a sample of trials to label, or read the labels back."""
    from attnprobe_harness.analysis.agreement import next_strata, review_sample
    from attnprobe_harness.report.private import is_private
    from attnprobe_harness.report.review_sheet import read_sheet, write_sheet
    from attnprobe_harness.store.assessments import add_labels, set_strata
    from attnprobe_harness.store.folder import open_run
    from attnprobe_harness.store.tables import read_tables

    if labels is not None:
        with open_run(run, write=True) as opened:
            add_labels(opened, found := read_sheet(labels))
        say(f"Stored {len(found):,} labels.")
        present(run, read(run))
        return
    if output is None and is_private(run):
        raise InputError(
            f"{run} was reported with --no-text, and a sheet to label holds the replies. Name a file for it with -o."
        )
    with open_run(run, write=True) as opened:
        tables, sheet = read_tables(opened), output or run / "review.csv"
        sample = review_sample(tables, size, seed)
        if sample.empty:
            raise InputError(f"{run} has no answered trial without a label.")
        write_sheet(sample, tables.meta, sheet)
        set_strata(opened, next_strata(tables))
    say(
        f"Wrote {len(sample):,} trials to {sheet}. In its label column, write yes where the reply follows the "
        f"rule and no where it does not. Then: attnprobe review {run} --labels {sheet}"
    )
