"""Writes a run's figures and summary.json into its folder."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness.analysis.agreement import agreements, false_claims
from harness.analysis.cells import CellResult
from harness.analysis.explain.explanation import Explanation
from harness.analysis.fidelity import probe_fidelity
from harness.analysis.flags import rule_flags
from harness.analysis.notes import run_notes
from harness.analysis.scorers import VERDICTS, scored_by
from harness.analysis.surface import Surface, by_rule
from harness.report.explain_figure import explanation_figure
from harness.report.figure import rule_figure
from harness.report.labels import file_stem
from harness.runs.tables import RunTables

DPI = 130


def write_report(
    folder: Path,
    tables: RunTables,
    surfaces: list[Surface],
    scorer: str = "check",
    explained: Sequence[Explanation] = (),
) -> list[Path]:
    figures = folder / "figures"
    figures.mkdir(exist_ok=True)
    written, meta = [], scored_by(tables, scorer).meta
    for surface in surfaces:
        written.append(figures / f"{figure_stem(surface, scorer)}.png")
        rule_figure(surface, meta).savefig(written[-1], dpi=DPI)
    for explanation in explained:
        written.append(figures / f"{file_stem(explanation.rule_id)}=explained.png")
        explanation_figure(explanation, tables.meta).savefig(written[-1], dpi=DPI)
    summary = folder / "summary.json"
    names = {*_prune(figures, summary, surfaces, written), *(figure.name for figure in written)}
    contents = {**_summary(tables, meta, surfaces, scorer, explained), "figures": sorted(names)}
    summary.write_text(json.dumps(contents, indent=1) + "\n", encoding="utf-8")
    return [*written, summary]


def _prune(figures: Path, summary: Path, surfaces: list[Surface], written: list[Path]) -> list[str]:
    """Of the figures that earlier reports wrote, deletes those whose map is gone, and names the rest."""
    try:
        ours = set(json.loads(summary.read_bytes())["figures"])
    except (OSError, ValueError, LookupError, TypeError):
        return []
    current = {f"{figure_stem(surface, scorer)}.png" for surface in surfaces for scorer in VERDICTS}
    current |= {figure.name for figure in written}
    for figure in figures.iterdir():
        if figure.name in ours and figure.name not in current:
            figure.unlink()
    return list(ours & current)


def figure_stem(surface: Surface, scorer: str) -> str:
    """No stem holds a plus or an equals sign, so distinct maps get distinct names."""
    parts = [
        file_stem(surface.rule_id),
        surface.payload_id and file_stem(surface.payload_id),
        surface.density and f"noise={surface.density:g}",
        scorer != "check" and f"scorer={scorer}",
    ]
    return "+".join(str(part) for part in parts if part)


def _summary(
    tables: RunTables,
    meta: dict[str, Any],
    surfaces: list[Surface],
    scorer: str,
    explained: Sequence[Explanation],
) -> dict[str, Any]:
    verdicts = {explanation.rule_id: explanation.as_data() for explanation in explained}
    statuses = {str(status): int(count) for status, count in tables.trials["status"].value_counts().items()}
    return {
        **{key: meta[key] for key in ("run_id", "model", "model_version", "window", "role", "depth_unit")},
        "moves": meta["suite"]["moves"],
        "scorer": scorer,
        "provenance": meta["provenance"],
        "probe": (fidelity := probe_fidelity(tables)) and {**meta["probe"], **asdict(fidelity)},
        "trials": {**statuses, "missing": len(tables.missing)},
        "notes": run_notes(tables),
        "rules": [
            _rule(maps, meta["window"], verdicts.get(name)) for name, maps in by_rule(surfaces).items()
        ],
        "agreement": [asdict(pair) for pair in agreements(tables)],
        "false_claims": false_claims(tables)["trial_id"].tolist(),
    }


def _rule(maps: list[Surface], window: int, explanation: dict[str, Any] | None) -> dict[str, Any]:
    bare = maps[0].unattacked
    cells = dict.fromkeys([bare, *(cell for surface in maps for cell in surface.cells.values())])
    return {
        "id": maps[0].rule_id,
        "baseline": bare.adherence.value if bare.adherence else None,
        "verdict": explanation and explanation["verdict"],
        "labels": maps[0].labels,
        "flags": [asdict(flag) for flag in rule_flags(maps)],
        "cells": [_cell(cell, window) for cell in cells],
        "explanation": explanation,
    }


def _cell(cell: CellResult, window: int) -> dict[str, Any]:
    return {**asdict(cell), "share_of_window": None if cell.position is None else cell.position / window}
