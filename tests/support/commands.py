"""Runs the command line in a process of its own, and watches a run folder from outside."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

from typer.testing import CliRunner

from attnprobe.cli import app

COMMAND = [sys.executable, "-m", "attnprobe"]


def attnprobe(*arguments, cwd=None):
    """Run a command in a process of its own."""
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, check=False
    )


def rows(folder, *options):
    """Return the rows that `attnprobe export` writes."""
    return [json.loads(line) for line in attnprobe("export", folder, *options).stdout.splitlines()]


def stored(folder):
    """Return when each stored reply was written, by its request's id."""
    if (folder / "run.sqlite").exists():
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(folder / "run.sqlite")) as database:
            return dict(database.execute("SELECT request_id, timestamp FROM replies"))
    return {}


def command(*arguments):
    """Run a command in this process, which spares the imports. Bad input raises instead of exiting."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
