"""The exit codes, and the printing that commands share. Data goes to stdout, and messages go to stderr."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from attnprobe_harness.errors import RunStopped
from attnprobe_harness.report.labels import money, printable

if TYPE_CHECKING:
    from rich.console import RenderableType

    from attnprobe_harness.report.run_findings import RunFindings
    from attnprobe_harness.report.terminal import ReportSection
    from attnprobe_harness.runs.budget import Budget
    from attnprobe_harness.store.shards import Shard
    from attnprobe_harness.store.tables import RunTables

EXIT_FAILED = 1  # A gate has failed, or a rule still fails after `fix`.
EXIT_BAD_INPUT = 2
EXIT_INCOMPLETE = 3  # The work is unfinished, or its trials cannot decide.
EXIT_INTERRUPTED = 130


def say(message: str) -> None:
    """Print a message on stderr, with any control characters escaped."""
    print(printable(message), file=sys.stderr)


def say_notes(tables: "RunTables") -> None:
    """Print the caveats on a run's numbers, such as that some trials have no verdict."""
    from attnprobe.api.results import notes_on_run

    for note in notes_on_run(tables):
        say(note)


def say_report_written(page: Path) -> None:
    say(f"Wrote {page}, with summary.json and figures beside it.")


def say_shard_ended(shard: "Shard", folder: Path) -> None:
    say(f"Shard {shard} has ended. When all have: attnprobe merge {folder}")


def print_fields(fields: Mapping[str, object]) -> None:
    """Print names and values in two columns on stdout. A field whose value is None is left out."""
    width = max(map(len, fields))
    for name, value in fields.items():
        if value is not None:
            print(f"{name:<{width}}  {printable(value)}")


def print_rich(renderable: "RenderableType") -> None:
    """Print Rich's tables and text on stdout."""
    from rich.console import Console

    Console(highlight=False).print(renderable)


def describe_memory(memory_bytes: int | None) -> str | None:
    """Return an estimate of a model's memory in words, or None if there is none."""
    if not memory_bytes:
        return None
    return f"about {memory_bytes / 1e9:.1f} GB for unquantised weights and one cache"


@contextmanager
def resumable(folder: Path, budget: "Budget | None" = None) -> Iterator[None]:
    """Exit with a message on how to resume if the work inside stops early. Otherwise say what it has spent."""
    try:
        yield
    except (KeyboardInterrupt, RunStopped) as stop:
        say(f"Stopped. {stop}".strip())
        say(f"The finished trials are saved in {folder}; run the same command to go on.")
        raise typer.Exit(EXIT_INCOMPLETE if isinstance(stop, RunStopped) else EXIT_INTERRUPTED) from None
    if budget and budget.spent:
        say(f"This command spent about {money(budget.spent)}.")


def print_and_write_report(
    folder: Path,
    tables: "RunTables",
    *,
    scorer: str = "check",
    in_full: "tuple[ReportSection, ...]" = ("where",),
    min_drop: float | None = None,
    max_figures: int | None = None,
    rule_ids: Sequence[str] = (),
) -> "RunFindings":
    """Print a run's findings, write its report into the folder, and return the findings.

    The sections are "where" a rule fails, "why", and its "fix". Each prints its conclusion, and those in `in_full`
    their evidence too. The other options are `attnprobe report`'s --scorer, --min-drop, --figures and --rule.
    """
    from attnprobe.api.reporting import analyse_run, write_run_report
    from attnprobe_harness.report.terminal import terminal_report

    findings = analyse_run(folder, tables, scorer, min_drop)
    tables.meta.suite.rules_named(rule_ids)  # This refuses an id that the run lacks.
    print_rich(terminal_report(findings, in_full, rule_ids))
    if findings.fix and "fix" in in_full:
        fix_files = sorted(path.name for path in folder.glob("fix/*.*"))
        say(f"{folder / 'fix'} holds {', '.join(fix_files)}.")
    say_notes(findings.tables)
    written = write_run_report(folder, findings, max_figures)
    say_report_written(written.page)
    if written.unsaved_maps:
        say(
            f"Maps that are in the page and not saved as figures: {written.unsaved_maps:,}. "
            "`report --figures N` saves more."
        )
    return findings
