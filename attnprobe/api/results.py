"""Reads a run's stored trials: all of them, one in full, as an export, or joined from shards.

A trial is one question to the model, with its reply and verdict. A shard is one process's share of a run.
"""

import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from attnprobe_harness.errors import InputError
from attnprobe_harness.files import atomic_write
from attnprobe_harness.store.columns import INTERVENTION_COLUMNS, read_trial
from attnprobe_harness.store.export_files import WRITERS
from attnprobe_harness.store.folder import open_run
from attnprobe_harness.store.histories import HistoryReader
from attnprobe_harness.store.merge import merge
from attnprobe_harness.store.tables import RunTables, read_tables

if TYPE_CHECKING:
    from attnprobe.api.targets import PathLike

REPLY_COLUMNS = ("reasoning", "response", "tool_calls")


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


def read_transcript(folder: Path, trial_id: str) -> tuple[list[tuple[str, str]], dict[str, Any]]:
    """Return one trial for a reader: (title, text) for each message, reply and assessment, and its other columns."""
    from attnprobe_harness.report.transcript import labelled_history, reply_calls

    with open_run(folder) as opened:
        trial = read_trial(opened, trial_id)
        messages = labelled_history(
            HistoryReader(opened), opened.description(), trial["measurement_id"], trial["turn"]
        )
    sections = [(message.label, _with_calls(message.text, message.calls)) for message in messages]
    if trial["reasoning"] is not None:
        sections.append(("reasoning", trial["reasoning"]))
    if trial["response"] is not None or trial["tool_calls"]:
        sections.append(("response", _with_calls(trial["response"], reply_calls(trial["tool_calls"]))))
    for scorer in ("self", "judge"):
        for number, attempt in enumerate(trial.get(f"{scorer}_attempts", ()), 1):
            sections.append((f"{scorer}, attempt {number}", attempt["error"] or attempt["raw_reply"]))
    fields = {column: trial.get(column) for column in INTERVENTION_COLUMNS if column not in REPLY_COLUMNS}
    return sections, fields


def _with_calls(text: str | None, calls: Iterable[tuple[str, str]]) -> str:
    """Return a message's text, followed by a line for each of its tool calls."""
    return "\n".join(filter(None, [text, *(f"→ {name}({arguments})" for name, arguments in calls)]))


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
