"""The `attnprobe` command. Each command imports what it needs, so that --help answers at once."""

import os
import sys
import warnings

import typer

from attnprobe.attention.errors import UnsupportedModelError
from attnprobe.cli import attention, compare, explain, fix, gate, report, results, scoring, starters, sweeps
from attnprobe.cli.output import BAD_INPUT, say
from attnprobe.cli.repeats import CarefulCommand
from attnprobe_harness.errors import DISK_FULL, InputError, disk_full

app = typer.Typer(
    help="Map where a model stops obeying a rule in a long prompt, with the attention on that rule beside it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    starters.demo,
    starters.init,
    sweeps.plan,
    sweeps.run,
    compare.compare,
    results.show,
    results.export,
    scoring.score,
    scoring.review,
    attention.probe,
    explain.explain,
    fix.fix,
    attention.inspect,
    report.report,
    gate.gate,
    report.merge,
):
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
