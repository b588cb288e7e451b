"""Reads several runs, and writes their comparison."""

from collections.abc import Sequence
from pathlib import Path

from attnprobe_harness.analysis.comparison import Comparison, compare
from attnprobe_harness.analysis.findings.cliffs import MIN_DROP
from attnprobe_harness.analysis.scorers import scored_by
from attnprobe_harness.errors import InputError
from attnprobe_harness.report.private import is_private, set_private, without_text
from attnprobe_harness.report.write import write_comparison
from attnprobe_harness.store.folder import DATABASE, open_run
from attnprobe_harness.store.tables import RunTables, read_tables

COMPARISON = "comparison"  # a folder in the last run


def tables_of(folder: Path, no_text: bool | None = None) -> RunTables:
    """Read a run for a report. The run remembers `no_text`, and None stands for its last choice."""
    with open_run(folder) as opened:
        tables = read_tables(opened)
    if no_text is None:
        no_text = is_private(folder)
    set_private(folder, no_text)
    return without_text(tables) if no_text else tables


def compare_runs(
    folders: Sequence[Path], out: Path, scorer: str, min_drop: float | None, no_text: bool | None
) -> Comparison:
    if (out / DATABASE).exists():
        raise InputError(f"{out} is a run, and has a report of its own. Name another folder with --out.")
    paths = [folder.resolve() for folder in folders]
    if len(set(paths)) < len(paths):
        raise InputError("A run is named twice. Keep one.")
    distinct = len({path.name for path in paths}) == len(paths)
    runs = {
        path.name if distinct else str(folder): scored_by(tables_of(folder, no_text), scorer)
        for folder, path in zip(folders, paths, strict=True)
    }
    # Runs share their rules and often their messages, so one private run keeps all text out.
    if no_text is None and any(map(is_private, folders)):
        runs = {name: without_text(tables) for name, tables in runs.items()}
    comparison = compare(runs, MIN_DROP if min_drop is None else min_drop)
    if not comparison.rules:
        raise InputError(" ".join(["These runs have nothing to compare.", *comparison.notes]))
    write_comparison(out, comparison, runs, scorer)
    return comparison
