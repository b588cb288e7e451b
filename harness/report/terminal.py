"""A rule's map as a terminal table."""

from __future__ import annotations

from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from harness.analysis.cells import CellResult
from harness.analysis.surface import Surface
from harness.report.labels import depth_label, length_label, mass_label, printable, rate_label

BAR = 10


def surface_table(surface: Surface, meta: dict[str, Any]) -> Group:
    cells = [surface.baseline]
    for length in surface.lengths:
        cells += [
            *(surface.cell("sweep", length, depth) for depth in surface.depths),
            surface.cell("absent", length),
        ]
    columns = {
        "tokens": [length_label(cell.length) if cell.length else "no filler" for cell in cells],
        "depth": [_depth(cell, meta) for cell in cells],
        "at token": ["" if cell.position is None else f"{cell.position:,.0f}" for cell in cells],
        "adherence": [_adherence(cell) for cell in cells],
        "95% CI": [_interval(cell) for cell in cells],
        "n": [_count(cell) for cell in cells],
        "recall": [_recall(surface, cell) for cell in cells],
        "mass": [mass_label(cell.attention_mass.value) if cell.attention_mass else "" for cell in cells],
        "lift": ["" if cell.attention_lift is None else f"{cell.attention_lift:.1f}" for cell in cells],
    }
    columns = {name: values for name, values in columns.items() if any(values)}
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), show_edge=False)
    for name in columns:
        table.add_column(name, justify="right", overflow="fold")
    for row in zip(*columns.values(), strict=True):
        table.add_row(*row)
    notes = [Text(f"Note: {flag.message}", style="yellow") for flag in surface.flags]
    return Group(Text(printable(surface.rule_id), style="bold"), table, *notes, "")


def _depth(cell: CellResult, meta: dict[str, Any]) -> str:
    return "no rule" if cell.arm == "absent" else "" if cell.depth is None else depth_label(cell.depth, meta)


def _adherence(cell: CellResult) -> str:
    if cell.adherence is None:
        return "unscored" if cell.unscored else "missing" if cell.missing else "not run"
    filled = round(cell.adherence.value * BAR)
    return f"{rate_label(cell.adherence.value)} {'█' * filled}{'·' * (BAR - filled)}"


def _interval(cell: CellResult) -> str:
    rate = cell.adherence
    return f"{(rate.low or 0) * 100:.0f}–{rate.high:.0%}" if rate else ""


def _count(cell: CellResult) -> str:
    planned = cell.n + cell.unscored + cell.missing
    return str(cell.n) if cell.n == planned else f"{cell.n}/{planned}"


def _recall(surface: Surface, cell: CellResult) -> str:
    recall = surface.cell("recall", cell.length, cell.depth).adherence
    return rate_label(recall.value) if recall else ""
