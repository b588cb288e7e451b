"""The `attnprobe` command. Each command imports what it needs, so that --help answers at once."""

import os
import sys
import warnings
from collections.abc import Callable
from itertools import chain
from typing import Any

import typer
from typer.core import TyperGroup

from attnprobe.attention.errors import UnsupportedModelError
from attnprobe.cli import attention, compare, explain, fix, gate, report, results, scoring, starters, sweeps
from attnprobe.cli.output import BAD_INPUT, say
from attnprobe.cli.repeats import CarefulCommand
from attnprobe_harness.errors import DISK_FULL, InputError, disk_full

JOBS: dict[str, list[Callable[..., None]]] = {
    "Get started": [starters.demo, starters.init],
    "Find where a rule fails": [sweeps.plan, sweeps.run, compare.compare, report.report],
    "Find out why": [explain.explain, attention.probe, attention.inspect],
    "Fix it, and keep it fixed": [fix.fix, gate.gate],
    "Work with a run's trials": [results.show, results.export, scoring.score, scoring.review, report.merge],
}


class ByJob(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for job, functions in JOBS.items():
            with formatter.section(job):
                formatter.write_dl([(one.__name__.ljust(7), one.__doc__ or "") for one in functions])


app = typer.Typer(
    cls=ByJob,
    help="Find where a model stops obeying a rule in a long prompt or conversation, why, and what brings it back.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in chain(*JOBS.values()):
    app.command(cls=CarefulCommand)(command)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except (InputError, UnsupportedModelError, OSError) as error:
        full = isinstance(error, OSError) and error.errno in DISK_FULL
        say(f"Error: {disk_full(getattr(error, 'filename', None)) if full else error}")
        sys.exit(BAD_INPUT)
