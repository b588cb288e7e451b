"""A depth × length heatmap, with the controls set apart above it and to its right."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize, to_hex
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter

from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.findings.cliffs import Cliff
from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.report.figures.ticks import mass_ticks
from attnprobe_harness.report.labels import absent_label, depth_axis, depth_label
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.trials.arms.core import ABSENT, SWEEP
from attnprobe_harness.trials.cell import length_label

GAP = 0.2  # of a cell, between the grid and a control
_CLIFF = {"color": "#e5202e", "linewidth": 3.5, "solid_capstyle": "butt"}
# By firmness.
CLIFF_STYLES: dict[bool, dict[str, Any]] = {True: _CLIFF, False: {**_CLIFF, "linestyle": (0, (1, 1))}}
SHADES = 256


@dataclass(frozen=True, slots=True)
class Measure:
    title: str
    colours: str  # a colour map whose lightness alone carries the value
    scale: Normalize
    value: Callable[[CellResult], float | None]
    label: Callable[[float], str]
    note: Callable[[CellResult], str]
    has_absent: bool


def draw_heatmap(axes: Axes, surface: ResultGrid, measure: Measure, meta: RunMeta) -> None:
    columns, rows = len(surface.depths), len(surface.lengths)
    _draw_cell(axes, surface.baseline, measure, 0, -1 - GAP, width=columns)
    for y, length in enumerate(surface.lengths):
        for x, depth in enumerate(surface.depths):
            _draw_cell(axes, surface.cell(SWEEP, length, depth), measure, x, y)
        if measure.has_absent:
            _draw_cell(axes, surface.cell(ABSENT, length), measure, columns + GAP, y)
    ticks = {x + 0.5: depth_label(depth, meta) for x, depth in enumerate(surface.depths)}
    if measure.has_absent:
        ticks[columns + GAP + 0.5] = absent_label(meta)
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_yticks(
        [-0.5 - GAP, *(y + 0.5 for y in range(rows))], ["no filler", *map(length_label, surface.lengths)]
    )
    axes.set(
        xlim=(0, max(ticks) + 0.5), ylim=(rows, -1 - GAP), xlabel=depth_axis(meta), ylabel="Prompt tokens"
    )
    axes.set_title(measure.title, loc="left", fontweight="bold")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    bar = axes.figure.colorbar(
        ScalarMappable(measure.scale, measure.colours), ax=axes, fraction=0.04, pad=0.02
    )
    bar.ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: measure.label(value)))
    if isinstance(measure.scale, LogNorm):
        mass_ticks(bar.ax.yaxis)
    bar.ax.spines[:].set_visible(False)


def draw_cliffs(axes: Axes, surface: ResultGrid, cliffs: list[Cliff]) -> None:
    for cliff in cliffs:
        length, depth = cliff.lands_on
        x, y = surface.depths.index(depth), surface.lengths.index(int(length or 0))
        xs, ys = ([x, x], [y, y + 1]) if cliff.axis == "depth" else ([x, x + 1], [y, y])
        axes.plot(xs, ys, **CLIFF_STYLES[cliff.firm])


def shade(measure: Measure, value: float) -> tuple[str, bool]:
    """The colour, and whether it is light. Matplotlib's own scaling takes a millisecond for each value."""
    low, high = measure.scale.vmin or 0, measure.scale.vmax or 1
    spacing = math.log if isinstance(measure.scale, LogNorm) else float
    share = (spacing(max(value, low)) - spacing(low)) / (spacing(high) - spacing(low))
    return _shade(measure.colours, int(share * SHADES))


@cache
def _shade(colours: str, step: int) -> tuple[str, bool]:
    colour = colormaps[colours](step / SHADES)
    return to_hex(colour), bool(0.3 * colour[0] + 0.59 * colour[1] + 0.11 * colour[2] > 0.5)


def _draw_cell(axes: Axes, cell: CellResult, measure: Measure, x: float, y: float, width: int = 1) -> None:
    value, centre = measure.value(cell), x + width / 2
    if value is None:
        axes.add_patch(Rectangle((x, y), width, 1, facecolor="white", edgecolor="0.8", hatch="///"))
        reason = cell.why_empty
        axes.text(centre, y + 0.5, reason, ha="center", va="center", fontsize=8, backgroundcolor="white")
        return
    colour, light = shade(measure, value)
    axes.add_patch(Rectangle((x, y), width, 1, facecolor=colour, edgecolor="white", linewidth=2))
    ink = "black" if light else "white"
    inside: dict[str, Any] = {"ha": "center", "color": ink, "in_layout": False}  # measuring text is slow
    axes.text(centre, y + 0.5, measure.label(value), va="bottom", fontweight="bold", **inside)
    axes.text(centre, y + 0.55, measure.note(cell), va="top", fontsize=7.5, **inside)
