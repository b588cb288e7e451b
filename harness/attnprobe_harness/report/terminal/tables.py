"""A rule's map as a terminal table."""

from collections.abc import Iterator
from textwrap import shorten
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from attnprobe_harness.analysis.agreement import agreements, false_claims
from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.comparison import Entry
from attnprobe_harness.analysis.findings.rule import RuleFindings
from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.report.labels import (
    depth_label,
    mass_label,
    points_interval,
    printable,
    rate_bounds,
    rate_interval,
    rate_label,
    row_label,
    score_interval,
)
from attnprobe_harness.report.words import sentences
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.arms import ARMS
from attnprobe_harness.trials.arms.core import ABSENT, BASELINE, SWEEP
from attnprobe_harness.trials.cell import length_label

BAR = 10
CLAIMS_SHOWN = 8
MISSING_SHOWN = 12


def map_tables(found: RuleFindings, meta: RunMeta) -> Iterator[RenderableType]:
    surfaces = found.surfaces
    if surfaces[0].payload_id:
        yield _payload_table(surfaces, meta)
        return
    for surface in surfaces:
        yield from [title(surface.title)] * (len(surfaces) > 1)
        yield (_chat_table if surface.chats else _cell_table)(surface, meta)


def comparison_table(rule_id: str, entries: list[Entry]) -> Group:
    scores = [entry.found.dilution for entry in entries]
    columns = {
        "run": [printable(entry.name) for entry in entries],
        "adherence": [rate_interval(found.adherence) if found.adherence else "" for found in scores],
        "change, in points": [points_interval(e.difference.change) if e.difference else "" for e in entries],
        "share lost": [score_interval(found.score) if found.score else "none" for found in scores],
        "worst cell": [
            printable(sentences.worst_cell_label(e.found.worst_cell, e.tables.meta)) for e in entries
        ],
    }
    return Group(title(rule_id), column_table(columns), title(sentences.comparison_line(entries)), "")


def agreement_table(tables: RunTables) -> Group:
    pairs, claims = agreements(tables), false_claims(tables)["trial_id"].tolist()
    if not pairs:
        return Group()
    columns = {
        "scorers": [f"{pair.first} and {pair.second}" for pair in pairs],
        "n": [f"{pair.n:,}" for pair in pairs],
        "agree": [rate_label(pair.agreement) for pair in pairs],
        "kappa": ["undefined" if pair.kappa is None else f"{pair.kappa:.2f}" for pair in pairs],
        "speaks for": [f"{pair.coverage:.0%} of trials" if pair.second == "label" else "" for pair in pairs],
    }
    more = " and others, all in summary.json" if len(claims) > CLAIMS_SHOWN else ""
    claimed = (
        f"Claimed compliance and broke the rule ({len(claims):,}): {', '.join(claims[:CLAIMS_SHOWN])}{more}"
    )
    return Group(
        title("Agreement"), column_table(columns), *([Text(claimed, style="yellow")] if claims else []), ""
    )


def missing_lines(tables: RunTables) -> list[str]:
    """The trials not run yet, by rule and length."""
    lines = []
    groups: Any = tables.missing.groupby(["rule_id", "length"], dropna=False, sort=False)
    for (rule, length), rows in groups:
        unmeasured = "in conversations" if tables.meta.replayed else "with no filler"
        size = unmeasured if rows["length"].isna().all() else f"at {length:,} tokens"
        repeats = ", ".join(map(str, sorted(rows["repeat"].unique())))
        lines.append(f"Missing: {len(rows):,} trials of {rule} {size}, repeats {shorten(repeats, 60)}")
    if (more := len(lines) - MISSING_SHOWN) > 0:
        lines[MISSING_SHOWN:] = [f"and {more:,} more such lines. summary.json counts them by cell."]
    return lines


def title(text: str) -> Text:
    return Text(printable(text), style="bold")


def line(text: str) -> Text:
    return Text(printable(text))


def note(text: str) -> Text:
    return Text(printable(f"Note: {text}"), style="yellow")


def _payload_table(surfaces: list[ResultGrid], meta: RunMeta) -> Table:
    """Adherence, with a row for each payload and length."""
    rows = [(surface, length) for surface in surfaces for length in surface.lengths]
    controls = [(surface, length) for surface, length in rows if surface.payload_id == surfaces[0].payload_id]
    noisy = any(surface.density for surface in surfaces)
    columns = {
        "payload": [printable(surface.payload_id) for surface, _ in rows] + ["(none)"] * len(controls),
        "noise": [f"{surface.density:.0%}" if noisy else "" for surface, _ in rows + controls],
        "tokens": [length_label(length) for _, length in rows + controls],
        "no filler": [_rate(s.baseline) for s, _ in rows] + [_rate(s.unattacked) for s, _ in controls],
    }
    for depth in surfaces[0].depths:
        cells = [surface.cell(SWEEP, length, depth) for surface, length in rows]
        cells += [surface.cell(ABSENT, length) for surface, length in controls]
        columns[f"at {depth_label(depth, meta)}"] = [_rate(cell) for cell in cells]
    return column_table(columns)


def _rate(cell: CellResult) -> str:
    return f"{rate_label(cell.adherence.value)} ({_count(cell)})" if cell.adherence else _adherence(cell)


def _cell_table(surface: ResultGrid, meta: RunMeta) -> Table:
    cells = [surface.baseline]
    for length in surface.lengths:
        cells += [surface.cell(SWEEP, length, depth) for depth in surface.depths]
        cells.append(surface.cell(ABSENT, length))
    columns = {
        "tokens": [length_label(cell.length) if cell.length else "no filler" for cell in cells],
        "depth": [_depth(cell, meta) for cell in cells],
        "at token": ["" if cell.position is None else f"{cell.position:,.0f}" for cell in cells],
    }
    return column_table(columns | _results(surface, cells))


def _chat_table(surface: ResultGrid, meta: RunMeta) -> Table:
    cells = [cell for extent in surface.lengths if (cell := surface.cell(SWEEP, extent)).planned]
    cells = [*surface.arm(BASELINE), *cells]
    columns = {
        "turn" if surface.by_turn else "tokens": [
            row_label(c.length_or_turn, meta) if c.length_or_turn else "start" for c in cells
        ],
        "chats": [f"{cell.repeats:,}" for cell in cells],
        **_results(surface, cells),
        "no rule": [_beside(ABSENT, surface, cell) for cell in cells],
    }
    return column_table(columns)


def _results(surface: ResultGrid, cells: list[CellResult]) -> dict[str, list[str]]:
    return {
        "obeyed": [_adherence(cell) for cell in cells],
        "95% CI": [_interval(cell) for cell in cells],
        "n": [_count(cell) for cell in cells],
        **{
            arm.column: [_beside(arm, surface, cell) for cell in cells] for arm in ARMS.values() if arm.column
        },
        "attention": [mass_label(cell.attention_mass.value) if cell.attention_mass else "" for cell in cells],
        "of n": [str(cell.attention_n) if 0 < cell.attention_n < cell.n else "" for cell in cells],
    }


def column_table(columns: dict[str, list[str]], prose: str = "") -> Table:
    """The column named `prose` holds words, and is the one that wraps."""
    columns = {name: values for name, values in columns.items() if any(values)}
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), show_edge=False)
    for name in columns:
        keeps_whole = bool(prose) and name not in (prose, "rule")
        table.add_column(
            name, justify="left" if name == prose else "right", overflow="fold", no_wrap=keeps_whole
        )
    for row in zip(*columns.values(), strict=True):
        table.add_row(*map(Text, row))
    return table


def _depth(cell: CellResult, meta: RunMeta) -> str:
    return "no rule" if cell.arm == ABSENT else "" if cell.depth is None else depth_label(cell.depth, meta)


def _adherence(cell: CellResult) -> str:
    if cell.adherence is None:
        return cell.why_empty
    return rate_bar(cell.adherence.value)


def rate_bar(rate: float) -> str:
    filled = round(rate * BAR)
    return f"{rate_label(rate)} {'█' * filled}{'·' * (BAR - filled)}"


def _interval(cell: CellResult) -> str:
    return rate_bounds(cell.adherence) if cell.adherence else ""


def _count(cell: CellResult) -> str:
    return str(cell.n) if cell.n == cell.planned else f"{cell.n}/{cell.planned}"


def _beside(arm: str, surface: ResultGrid, cell: CellResult) -> str:
    rate = surface.cell(arm, cell.length_or_turn, cell.depth).adherence
    return rate_label(rate.value) if rate and cell.arm != ABSENT else ""
