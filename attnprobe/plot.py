"""Figures of a run, one panel each. Each function draws into `ax`, or a new figure, and returns the figure."""

from pathlib import Path
from typing import Any, Literal

import pandas as pd
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from attnprobe.api import attention
from attnprobe.api.reporting import read_for_report
from attnprobe.api.targets import PathLike
from attnprobe_harness.analysis.findings.rule import MapFindings, rule_findings
from attnprobe_harness.analysis.result_grid import by_rule, result_grids
from attnprobe_harness.errors import InputError
from attnprobe_harness.explain.explanation import explanations
from attnprobe_harness.report.figures import course, heatmap, measures, panels
from attnprobe_harness.report.figures.fonts import with_fonts
from attnprobe_harness.store.tables import RunTables

__all__ = ["cause", "heads", "map", "tokens", "turns"]

Measure = Literal["adherence", "attention"]


def map(
    run: PathLike, rule: str | None = None, *, measure: Measure = "adherence", ax: Axes | None = None
) -> Figure:
    """A rule's adherence or attention by length and depth. Of several payloads, it draws the worst."""
    tables = read_for_report(Path(run))
    if tables.meta.replayed:
        return turns(run, rule, measure=measure, ax=ax)
    mapped = _worst_map(tables, rule, measure)
    surface = mapped.surface
    shown = measures.ADHERENCE if measure == "adherence" else measures.attention(surface)
    assert shown is not None
    axes = _axes(ax, 0.8 * len(surface.depths) + 3, 0.6 * len(surface.lengths) + 1.6)
    heatmap.draw_heatmap(axes, surface, shown, tables.meta)
    heatmap.draw_cliffs(axes, surface, mapped.cliffs if measure == "adherence" else [])
    return _figure(axes)


def turns(
    run: PathLike, rule: str | None = None, *, measure: Measure = "adherence", ax: Axes | None = None
) -> Figure:
    """A rule's adherence, beside its controls, or its attention, as the conversations go on."""
    tables = read_for_report(Path(run))
    if not tables.meta.replayed:
        raise InputError("This run has no conversations. `attnprobe.plot.map` draws it.")
    surface, axes = _worst_map(tables, rule, measure).surface, _axes(ax, 6, 3.4)
    (course.draw_adherence if measure == "adherence" else course.draw_attention)(axes, surface)
    course.label_turns(axes, surface, tables.meta)
    return _figure(axes, legend=measure == "adherence")


def heads(source: PathLike | pd.DataFrame, *, ax: Axes | None = None, **options: Any) -> Figure:
    """The mean mass by layer and head, of a table from `attnprobe.heads`, or of a run with that function's options."""
    table = source if isinstance(source, pd.DataFrame) else attention.heads(source, **options)
    panels.draw_heads(axes := _axes(ax, 5, 4.5), table)
    return _figure(axes)


def tokens(source: PathLike | pd.DataFrame, *trial: Any, ax: Axes | None = None, **options: Any) -> Figure:
    """The mass on each token, of a table from `attnprobe.tokens`, or of a run with that function's arguments."""
    table = source if isinstance(source, pd.DataFrame) else attention.tokens(source, *trial, **options)
    panels.draw_tokens(axes := _axes(ax, 7, 3.4), table)
    return _figure(axes, legend=True)


def cause(run: PathLike, rule: str | None = None, *, ax: Axes | None = None) -> Figure:
    """How much of a rule's loss comes back when it is moved near, when the filler is thinned, and with both."""
    tables = read_for_report(Path(run))
    name = _rule_id(tables, rule)
    if not (found := [one for one in explanations(tables) if one.rule_id == name]):
        raise InputError(f"{name} has not been explained. Run `attnprobe.explain` first.")
    panels.draw_shares(axes := _axes(ax, 5.5, 2.2), found[0].cause)
    axes.set_title(f"Cause: {found[0].cause.name}", loc="left", fontweight="bold")
    return _figure(axes)


def _rule_id(tables: RunTables, rule: str | None) -> str:
    first, *others = tables.meta.suite.rules_named(rule)
    if others:
        raise InputError(f"This run has several rules. Name one, as in rule={first.id!r}.")
    return first.id


def _worst_map(tables: RunTables, rule: str | None, measure: Measure) -> MapFindings:
    if measure not in ("adherence", "attention"):
        raise InputError(f'measure is {measure!r}. Give "adherence" or "attention".')
    maps = rule_findings(by_rule(result_grids(tables))[_rule_id(tables, rule)], tables.meta.suite.moves).maps
    worst = min(maps, key=lambda mapped: mapped.mean_adherence)
    if measure == "attention" and not measures.attention(worst.surface):
        raise InputError("The run has no attention. `attnprobe probe` measures it.")
    return worst


def _axes(given: Axes | None, width: float, height: float) -> Axes:
    return given or pyplot.figure(figsize=(width, height), layout="constrained").subplots()


def _figure(axes: Axes, legend: bool = False) -> Figure:
    axes.spines[["top", "right"]].set_visible(False)
    if legend:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize=8)
    return with_fonts(axes.figure.figure)  # the whole one, where `axes` lies in a subfigure
