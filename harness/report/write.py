"""Writes a run's figures and summary.json into its folder."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness.analysis.agreement import agreements, false_claims
from harness.analysis.cells import CellResult
from harness.analysis.flags import rule_flags
from harness.analysis.notes import run_notes
from harness.analysis.surface import Surface, by_rule
from harness.report.figure import rule_figure
from harness.report.labels import file_stem
from harness.runs.tables import RunTables

DPI = 130


def write_report(
    folder: Path, tables: RunTables, surfaces: list[Surface], scorer: str = "check"
) -> list[Path]:
    figures = folder / "figures"
    figures.mkdir(exist_ok=True)
    written = []
    for surface in surfaces:
        written.append(figures / f"{figure_stem(surface, scorer)}.png")
        rule_figure(surface, {**tables.meta, "scorer": scorer}).savefig(written[-1], dpi=DPI)
    summary = folder / "summary.json"
    summary.write_text(json.dumps(_summary(tables, surfaces, scorer), indent=1) + "\n", encoding="utf-8")
    return [*written, summary]


def figure_stem(surface: Surface, scorer: str) -> str:
    """No stem holds a plus or an equals sign, so distinct maps get distinct names."""
    parts = [
        file_stem(surface.rule_id),
        surface.payload_id and file_stem(surface.payload_id),
        surface.density and f"noise={surface.density:g}",
        scorer != "check" and f"scorer={scorer}",
    ]
    return "+".join(str(part) for part in parts if part)


def _summary(tables: RunTables, surfaces: list[Surface], scorer: str) -> dict[str, Any]:
    meta = tables.meta
    statuses = {str(status): int(count) for status, count in tables.trials["status"].value_counts().items()}
    return {
        **{key: meta[key] for key in ("run_id", "model", "model_version", "window", "role", "depth_unit")},
        "moves": meta["suite"]["moves"],
        "scorer": scorer,
        "provenance": meta["provenance"],
        "trials": {**statuses, "missing": len(tables.missing)},
        "notes": run_notes(tables),
        "rules": [_rule(maps, meta["window"]) for maps in by_rule(surfaces).values()],
        "agreement": [asdict(pair) for pair in agreements(tables)],
        "false_claims": false_claims(tables)["trial_id"].tolist(),
    }


def _rule(maps: list[Surface], window: int) -> dict[str, Any]:
    bare = maps[0].unattacked
    cells = dict.fromkeys([bare, *(cell for surface in maps for cell in surface.cells.values())])
    return {
        "id": maps[0].rule_id,
        "baseline": bare.adherence.value if bare.adherence else None,
        "labels": maps[0].labels,
        "flags": [asdict(flag) for flag in rule_flags(maps)],
        "cells": [_cell(cell, window) for cell in cells],
    }


def _cell(cell: CellResult, window: int) -> dict[str, Any]:
    return {**asdict(cell), "share_of_window": None if cell.position is None else cell.position / window}
