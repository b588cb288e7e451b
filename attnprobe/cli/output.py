"""Exit codes, and the split of data on stdout from messages on stderr."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from attnprobe_harness.errors import RunStopped
from attnprobe_harness.report.labels import money, printable

if TYPE_CHECKING:
    from attnprobe_harness.runs.budget import Budget

EXCEEDED = 1
BAD_INPUT = 2
INCOMPLETE = 3
INTERRUPTED = 130


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


@contextmanager
def resumable(folder: Path, budget: "Budget | None" = None) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, RunStopped) as stop:
        say(f"Stopped. {stop}".strip())
        say(f"The finished trials are saved in {folder}; run the same command to go on.")
        raise typer.Exit(INCOMPLETE if isinstance(stop, RunStopped) else INTERRUPTED) from None
    if budget and budget.spent:
        say(f"This command spent about {money(budget.spent)}.")


def print_fields(fields: dict[str, object]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        if value is not None:
            print(f"{name:<{width}}  {printable(value)}")
