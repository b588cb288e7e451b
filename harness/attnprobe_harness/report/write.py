"""Writes report.html, the figures and summary.json into a folder."""

import json
from collections.abc import Collection, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from attnprobe_harness.analysis.comparison import Comparison
from attnprobe_harness.analysis.findings.rule import MapFindings
from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.analysis.scorers import VERDICTS
from attnprobe_harness.files import atomic_write
from attnprobe_harness.report.figures.course import course_figure
from attnprobe_harness.report.figures.explanation import explanation_figure
from attnprobe_harness.report.figures.fonts import with_fonts
from attnprobe_harness.report.figures.history import history_figure
from attnprobe_harness.report.figures.rule import rule_figure
from attnprobe_harness.report.findings_of_run import RunFindings
from attnprobe_harness.report.labels import file_stem
from attnprobe_harness.report.page.comparison_page import comparison_page
from attnprobe_harness.report.page.run_page import run_page
from attnprobe_harness.report.summary import comparison_summary, run_summary
from attnprobe_harness.store.tables import RunTables

PAGE, SUMMARY, FIGURES = "report.html", "summary.json", "figures"
DPI = 200
ENDINGS = (".png", ".svg")
MOST_MAPS = 6  # each takes seconds to draw
EMBEDDED_FIGURES = 12


def write_report(folder: Path, run: RunFindings, most_maps: int = MOST_MAPS) -> int:
    """Returns how many maps were left without a figure."""
    maps, written = _worst_first(run), []
    explained: dict[str, Path] = {}
    by_turn: dict[str, Path] = {}
    for mapped in maps[:most_maps]:
        stem = figure_stem(mapped.surface, run.scorer)
        draw = course_figure if mapped.surface.chats else rule_figure
        written += (files := save_figure(draw(mapped, run.scored.meta), folder, stem))
        if mapped.surface.chats:
            by_turn[mapped.surface.rule_id] = files[0]
    for found in run.explained:
        files = save_figure(
            explanation_figure(found, run.tables.meta), folder, f"{file_stem(found.rule_id)}=explained"
        )
        written += files
        if len(explained) < EMBEDDED_FIGURES:
            explained[found.rule_id] = files[0]
    stems = [figure_stem(m.surface, other) for m in maps for other in VERDICTS if other != run.scorer]
    write_outputs(folder, run_page(run, explained, by_turn), run_summary(run), written, kept_stems=stems)
    return len(maps[most_maps:])


def write_comparison(
    folder: Path, comparison: Comparison, runs: Mapping[str, RunTables], scorer: str
) -> None:
    figures = {
        rule: save_figure(history_figure(rule, entries), folder, f"{file_stem(rule)}=history")
        for rule, entries in comparison.rules.items()
    }
    page = comparison_page(comparison, runs, {rule: svg for rule, (_, svg) in figures.items()})
    written = [file for files in figures.values() for file in files]
    write_outputs(folder, page, comparison_summary(comparison, scorer), written)


def figure_stem(surface: ResultGrid, scorer: str) -> str:
    """No stem holds a plus or an equals sign, so distinct maps get distinct names."""
    parts = [
        file_stem(surface.rule_id),
        surface.payload_id and file_stem(surface.payload_id),
        surface.density and f"noise={surface.density:g}",
        scorer != "check" and f"scorer={scorer}",
    ]
    return "+".join(str(part) for part in parts if part)


def _worst_first(run: RunFindings) -> list[MapFindings]:
    """Rules take turns."""
    by_rule = [sorted(found.maps, key=lambda mapped: mapped.mean_adherence) for found in run.rules]
    by_rule.sort(key=lambda maps: maps[0].mean_adherence)
    return [mapped for turn in zip_longest(*by_rule) for mapped in turn if mapped]


def save_figure(figure: Figure, folder: Path, stem: str) -> list[Path]:
    (folder / FIGURES).mkdir(parents=True, exist_ok=True)
    png, svg = (folder / FIGURES / f"{stem}{ending}" for ending in ENDINGS)
    # Laid out once here, or each file would be drawn twice.
    with_fonts(figure).set_dpi(DPI)
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    figure.set_layout_engine(None)
    with atomic_write(png) as file:
        figure.savefig(file, format="png", dpi=DPI)
    with rc_context({"svg.hashsalt": stem}), atomic_write(svg) as file:
        # With no date, the same data gives the same file.
        figure.savefig(file, format="svg", metadata={"Date": None})
    return [png, svg]


def write_outputs(
    folder: Path, page: str, summary: dict[str, Any], written: list[Path], kept_stems: Collection[str] = ()
) -> None:
    """Of the figures that earlier reports wrote, deletes those that would now be stale."""
    try:
        ours = set(json.loads((folder / SUMMARY).read_bytes())["figures"])
    except (OSError, ValueError, LookupError, TypeError):
        ours = set()
    names = {file.name for file in written} | ours & {stem + end for stem in kept_stems for end in ENDINGS}
    for figure in (folder / FIGURES).glob("*"):
        if figure.name in ours - names:
            figure.unlink()
    contents = json.dumps({**summary, "figures": sorted(names)}, indent=1)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in ((SUMMARY, f"{contents}\n"), (PAGE, page)):
        with atomic_write(folder / name) as file:
            file.write(text.encode(errors="replace"))
