"""Reads a run's stored trials: all of them, one in full, as an export, or joined from shards.

A trial is one question to the model, with its reply and verdict. A shard is one process's share of a run.
"""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from attnprobe_harness.errors import InputError
from attnprobe_harness.files import atomic_write
from attnprobe_harness.logs.conversation import calls_in
from attnprobe_harness.store.columns import INTERVENTION_COLUMNS, read_trial
from attnprobe_harness.store.export_files import WRITERS
from attnprobe_harness.store.folder import open_run
from attnprobe_harness.store.merge import merge
from attnprobe_harness.store.tables import RunTables, read_tables

if TYPE_CHECKING:
    from attnprobe.api.targets import PathLike

REPLY_COLUMNS = ("reasoning", "response")


@contextmanager
def folder_or_temporary(out: "PathLike | None") -> Iterator[Path]:
    """Yield the folder that the user named, or else a temporary one that is removed afterwards."""
    if out is not None:
        yield Path(out)
    else:
        with TemporaryDirectory() as temporary:
            yield Path(temporary)


def read_run(folder: Path) -> RunTables:
    """Return the tables of the run in a folder."""
    with open_run(folder) as opened:
        return read_tables(opened)


def notes_on_run(tables: RunTables) -> list[str]:
    """Return what a reader of the run's numbers should know, such as that some trials have no verdict."""
    from attnprobe_harness.analysis.notes import run_notes

    return list(run_notes(tables))


def warn_of_notes(tables: RunTables) -> None:
    """Give each note on the run as a warning, which points at the caller of the public function."""
    for note in notes_on_run(tables):
        warnings.warn(note, stacklevel=3)


def read_whole_trial(folder: Path, trial_id: str) -> dict[str, Any]:
    """Return one trial with its prompt and reply. The start of its id is enough."""
    with open_run(folder) as opened:
        return read_trial(opened, trial_id)


def trial_transcript(trial: dict[str, Any]) -> list[tuple[str, str]]:
    """Return (title, text) for each message, reply, self-report and judgement in a `read_whole_trial` result."""
    sections = []
    for message in trial["messages"]:
        lines = [message["content"]] if message["content"] else []
        lines += [f"→ {name}({arguments})" for name, arguments in calls_in(message)]
        sections.append((message["role"], "\n".join(lines)))
    sections += [(column, trial[column]) for column in REPLY_COLUMNS if trial[column] is not None]
    for scorer in ("self", "judge"):
        for number, attempt in enumerate(trial.get(f"{scorer}_attempts", ()), 1):
            sections.append((f"{scorer}, attempt {number}", attempt["error"] or attempt["raw_reply"]))
    return sections


def trial_fields(trial: dict[str, Any]) -> dict[str, Any]:
    """Return a whole trial's export columns, apart from those that are in its transcript."""
    return {column: trial.get(column) for column in INTERVENTION_COLUMNS if column not in REPLY_COLUMNS}


def export_trials(
    folder: Path, output: Path | None, file_format: str | None, interventions: bool
) -> RunTables:
    """Write a run's trials to a file or else to stdout, and return the run's tables.

    `interventions` writes instead the trials that were rerun with their attention changed. The format is by
    default the one that the file's ending names, or else JSON Lines.
    """
    if not file_format:
        ending = output.suffix.lower().lstrip(".") if output else ""
        file_format = ending if ending in WRITERS else "jsonl"
    if output is None and file_format == "parquet":
        raise InputError("Parquet is not text. Name a file with -o.")
    tables = read_run(folder)
    rows = tables.interventions if interventions else tables.trials
    write = WRITERS[file_format]
    if output is None:
        write(rows, sys.stdout.buffer)
    else:
        with atomic_write(output) as file:
            write(rows, file)
    return tables


def upsert_trials(tables: RunTables, url: str) -> tuple[str, str]:
    """Write a run's trials to a SQL database. Return the table's name, and the URL with no secret in it."""
    from attnprobe_harness.store.export_database import TABLE, export_to_database

    return TABLE, export_to_database(tables, url)


def merge_runs(folders: Sequence[Path], out: Path) -> list[str]:
    """Join runs and their shards into `out`, and return a sentence on each shard that is lacking."""
    from attnprobe_harness.report.redaction import is_private, set_private

    gaps = merge(folders, out)
    if any(is_private(folder) for folder in folders):
        set_private(out, True)
    return gaps
