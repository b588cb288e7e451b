"""The page of several runs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attnprobe_harness.analysis.comparison import Comparison, Entry
from attnprobe_harness.report.labels import run_line
from attnprobe_harness.report.page.cell_details import CellDetails, RuleTrials
from attnprobe_harness.report.page.grids import Grids
from attnprobe_harness.report.page.render import render
from attnprobe_harness.report.words import sentences
from attnprobe_harness.report.words.answers import state
from attnprobe_harness.scoring.outcome import applicable_trials, with_verdicts
from attnprobe_harness.store.tables import RunTables


def comparison_page(
    comparison: Comparison, runs: Mapping[str, RunTables], histories: Mapping[str, Path]
) -> str:
    details = CellDetails()
    rules = [
        {
            "id": rule_id,
            "headline": sentences.comparison_line(entries),
            "entries": [_entry(entry, details) for entry in entries],
            "history": histories[rule_id],
        }
        for rule_id, entries in comparison.rules.items()
    ]
    described = {name: f"{run_line(tables.meta)} · run {tables.meta.run_id}" for name, tables in runs.items()}
    return render(
        "comparison.html",
        details,
        rules=rules,
        meta=next(iter(runs.values())).meta,
        notes=comparison.notes,
        runs=described,
    )


def _entry(entry: Entry, details: CellDetails) -> dict[str, Any]:
    meta, found = entry.tables.meta, entry.found
    grids = Grids(
        found,
        RuleTrials(applicable_trials(with_verdicts(entry.tables.trials, meta.suite))),
        meta,
        details,
        entry.name,
    )
    return {
        "run": entry,
        "model_version": meta.model_version,
        "state": state(found, meta),
        "worst_cell": sentences.worst_cell_label(found.worst_cell, meta),
        "flags": found.flags,
        # Runs may list their payloads in different orders.
        "grids": dict(sorted((mapped.surface.title, next(grids.of(mapped))) for mapped in found.maps)),
    }
