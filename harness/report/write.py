"""Writes a run's figures and summary.json into its folder."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness.analysis.cells import CellResult
from harness.analysis.surface import Surface
from harness.report.figure import rule_figure
from harness.report.labels import file_stem
from harness.runs.tables import RunTables

DPI = 130


def write_report(folder: Path, tables: RunTables, surfaces: list[Surface]) -> list[Path]:
    figures = folder / "figures"
    figures.mkdir(exist_ok=True)
    written = []
    for surface in surfaces:
        written.append(figures / f"{file_stem(surface.rule_id)}.png")
        rule_figure(surface, tables.meta).savefig(written[-1], dpi=DPI)
    summary = folder / "summary.json"
    summary.write_text(json.dumps(_summary(tables, surfaces), indent=1) + "\n", encoding="utf-8")
    return [*written, summary]


def _summary(tables: RunTables, surfaces: list[Surface]) -> dict[str, Any]:
    meta = tables.meta
    statuses = {str(status): int(count) for status, count in tables.trials["status"].value_counts().items()}
    return {
        **{key: meta[key] for key in ("run_id", "model", "model_version", "window", "role", "depth_unit")},
        "provenance": meta["provenance"],
        "trials": {**statuses, "missing": len(tables.missing)},
        "rules": [
            {
                "id": surface.rule_id,
                "baseline": surface.baseline.adherence.value if surface.baseline.adherence else None,
                "flags": [asdict(flag) for flag in surface.flags],
                "cells": [_cell(cell, meta["window"]) for cell in surface.cells.values()],
            }
            for surface in surfaces
        ],
    }


def _cell(cell: CellResult, window: int) -> dict[str, Any]:
    return {**asdict(cell), "share_of_window": None if cell.position is None else cell.position / window}
