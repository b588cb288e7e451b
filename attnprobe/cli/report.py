"""`report` and `merge`, and the report that other commands end with."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from attnprobe.cli.options import ScorerName, ScorerOption, share
from attnprobe.cli.output import INCOMPLETE, say
from attnprobe.cli.results import read, say_notes
from attnprobe_harness.errors import InputError

if TYPE_CHECKING:
    from attnprobe_harness.explain.explanation import Explanation
    from attnprobe_harness.report.terminal.story import Question
    from attnprobe_harness.store.tables import RunTables


def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Several are compared with the first.")
    ],
    scorer: ScorerOption = ScorerName.CHECK,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="[default: RUN, or comparison/ in the last of several]"),
    ] = None,
    min_drop: Annotated[float | None, share("The least change that is a cliff.  [default: 20%]")] = None,
    figures: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Save the N worst maps as figures.  [default: 6]")
    ] = None,
    no_text: Annotated[
        bool | None,
        typer.Option(
            "--no-text/--text",
            help="Leave all message text out, for private logs. The run remembers it until --text.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Print the findings, and write report.html, the figures and summary.json."""
    from attnprobe.api.comparing import tables_of

    if len(runs) == 1:
        present(out or runs[0], tables_of(runs[0], no_text), scorer.value, min_drop=min_drop, figures=figures)
    else:
        _compare(runs, out, scorer.value, min_drop, no_text)


def merge(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, with their shards.")],
    out: Annotated[Path | None, typer.Option(help="The joined run.  [default: RUN, if there is one]")] = None,
) -> None:
    """Join shards into one run, report on it, and name what is missing."""
    from attnprobe_harness.report.private import is_private, set_private
    from attnprobe_harness.report.terminal.tables import missing_lines
    from attnprobe_harness.store.merge import merge

    if out is None and len(runs) > 1:
        raise InputError("Name the joined run with --out.")
    folder = out or runs[0]
    gaps = merge(runs, folder)
    if any(map(is_private, runs)):
        set_private(folder, True)
    tables = read(folder)
    unexplained = not all(found.complete for found in present(folder, tables))
    if not tables.missing.empty or tables.unprobed or unexplained:
        for line in gaps + missing_lines(tables):
            say(line)
    if not tables.complete or tables.unprobed or unexplained:
        raise typer.Exit(INCOMPLETE)


def present(
    folder: Path,
    tables: "RunTables",
    scorer: str = "check",
    in_full: "tuple[Question, ...]" = ("where",),
    min_drop: float | None = None,
    figures: int | None = None,
) -> "list[Explanation]":
    from rich.console import Console

    from attnprobe_harness.analysis.findings.cliffs import MIN_DROP
    from attnprobe_harness.report.findings_of_run import RunFindings
    from attnprobe_harness.report.private import is_private, without_text
    from attnprobe_harness.report.terminal.story import story
    from attnprobe_harness.report.write import MOST_MAPS, PAGE, write_report

    if is_private(folder):
        tables = without_text(tables)
    run = RunFindings.of(tables, scorer, MIN_DROP if min_drop is None else min_drop)
    Console(highlight=False).print(story(run, in_full))
    if run.fix and "fix" in in_full:
        say(f"Wrote {', '.join(sorted(path.name for path in folder.glob('fix/*.*')))} in {folder / 'fix'}.")
    say_notes(tables)
    undrawn = write_report(folder, run, MOST_MAPS if figures is None else figures)
    say(f"Wrote {folder / PAGE}, with summary.json and figures beside it.")
    if undrawn:
        say(
            f"Maps that are in the page and not saved as figures: {undrawn:,}. `report --figures N` saves more."
        )
    return run.explained


def _compare(
    folders: list[Path], out: Path | None, scorer: str, min_drop: float | None, no_text: bool | None
) -> None:
    from rich.console import Console

    from attnprobe.api.comparing import COMPARISON, compare_runs
    from attnprobe_harness.report.terminal.tables import comparison_table
    from attnprobe_harness.report.write import PAGE

    comparison = compare_runs(folders, out := out or folders[-1] / COMPARISON, scorer, min_drop, no_text)
    for rule, entries in comparison.rules.items():
        Console(highlight=False).print(comparison_table(rule, entries))
    for note in comparison.notes:
        say(note)
    say(f"Wrote {out / PAGE}, with summary.json and figures beside it.")
