"""Draws a heatmap of depth by length, and defines the two measures that a heatmap can show.

The measures are adherence (how often the rule is obeyed) and attention mass (the rule's share of the attention). The
absent control is the same prompt without the rule, or without the attack if the suite tests one.
"""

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
from attnprobe_harness.report.figures.drawing import set_log_mass_ticks
from attnprobe_harness.report.labels import (
    absent_label,
    depth_axis_title,
    depth_label,
    mass_label,
    rate_label,
)
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.trials.arms import ABSENT, SWEEP
from attnprobe_harness.trials.cell import length_label

CONTROL_GAP = 0.2  # This share of a cell's size separates the grid from a control's row or column.
COLOUR_STEPS = 256


@dataclass(frozen=True, slots=True)
class HeatmapMeasure:
    """What a heatmap shows in each cell, and how it is coloured. The figures and the page both use it."""

    title: str
    colormap: str  # Its lightness alone must carry the value, so that it survives printing in grey.
    scale: Normalize
    value: Callable[[CellResult], float | None]
    format_value: Callable[[float], str]
    note: Callable[[CellResult], str]  # It returns the small text under a cell's value.
    shows_absent_control: bool

    def colour_of(self, value: float) -> tuple[str, bool]:
        """Return the value's colour in hex, and whether it is light enough for black text."""
        # The value is scaled here because matplotlib's own scaling takes a millisecond for each one.
        low = self.scale.vmin or 0
        high = self.scale.vmax or 1
        transform = math.log if isinstance(self.scale, LogNorm) else float
        share = (transform(max(value, low)) - transform(low)) / (transform(high) - transform(low))
        return _colour_at_step(self.colormap, int(share * COLOUR_STEPS))


@cache
def _colour_at_step(colormap: str, step: int) -> tuple[str, bool]:
    """Return one of the colour map's `COLOUR_STEPS` colours in hex, and whether it is light."""
    red, green, blue, _ = colormaps[colormap](step / COLOUR_STEPS)
    luminance = 0.3 * red + 0.59 * green + 0.11 * blue
    return to_hex((red, green, blue)), bool(luminance > 0.5)


def _adherence_note(cell: CellResult) -> str:
    """Return the number of trials with a verdict, and the number planned if that is more."""
    return f"n={cell.n}" if cell.n == cell.planned else f"n={cell.n} of {cell.planned}"


def _attention_note(cell: CellResult) -> str:
    """Return the number of measured trials, unless a sliding window hides the rule, which matters more."""
    if cell.rule_visible is not None and cell.rule_visible < 1:
        return f"seen by {cell.rule_visible:.0%}\nof layers" if cell.rule_visible else "out of window"
    return f"n={cell.attention_n}"


ADHERENCE_MEASURE = HeatmapMeasure(
    title="Adherence",
    colormap="cividis",
    scale=Normalize(0, 1),
    value=lambda cell: cell.adherence.value if cell.adherence else None,
    format_value=rate_label,
    note=_adherence_note,
    shows_absent_control=True,
)


def attention_measure(grid: ResultGrid) -> HeatmapMeasure | None:
    """Return the measure of attention on the rule, scaled to this grid, or None if none was measured."""
    cells = [grid.baseline, *grid.arm(SWEEP)]
    masses = [cell.attention_mass.value for cell in cells if cell.attention_mass]
    if not masses:
        return None
    positive = [mass for mass in masses if mass > 0] or [1.0]
    highest = max(positive)
    # The scale spans at least a factor of ten, so that a small difference never looks large.
    lowest = min(min(positive), highest / 10)
    return HeatmapMeasure(
        title="Attention mass on the rule",
        colormap="viridis",
        scale=LogNorm(lowest, highest),
        value=lambda cell: cell.attention_mass.value if cell.attention_mass else None,
        format_value=mass_label,
        note=_attention_note,
        shows_absent_control=False,
    )


def draw_heatmap(axes: Axes, grid: ResultGrid, measure: HeatmapMeasure, meta: RunMeta) -> None:
    """Draw a cell for each length and depth, with the short prompt above them and the absent control to their right."""
    baseline_y = -1 - CONTROL_GAP
    control_x = len(grid.depths) + CONTROL_GAP
    _draw_cell(axes, grid.baseline, measure, x=0, y=baseline_y, width=len(grid.depths))
    for y, length in enumerate(grid.lengths):
        for x, depth in enumerate(grid.depths):
            _draw_cell(axes, grid.cell(SWEEP, length, depth), measure, x=x, y=y)
        if measure.shows_absent_control:
            _draw_cell(axes, grid.cell(ABSENT, length), measure, x=control_x, y=y)

    x_ticks = {x + 0.5: depth_label(depth, meta) for x, depth in enumerate(grid.depths)}
    if measure.shows_absent_control:
        x_ticks[control_x + 0.5] = absent_label(meta)
    y_ticks = {-0.5 - CONTROL_GAP: "no filler"}
    y_ticks |= {y + 0.5: length_label(length) for y, length in enumerate(grid.lengths)}
    axes.set_xticks(list(x_ticks), list(x_ticks.values()))
    axes.set_yticks(list(y_ticks), list(y_ticks.values()))
    axes.set(
        xlim=(0, max(x_ticks) + 0.5),
        ylim=(len(grid.lengths), baseline_y),
        xlabel=depth_axis_title(meta),
        ylabel="Prompt tokens",
    )
    axes.set_title(measure.title, loc="left", fontweight="bold")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    _draw_colorbar(axes, measure)


def draw_cliffs(axes: Axes, grid: ResultGrid, cliffs: list[Cliff]) -> None:
    """Mark each cliff, a sharp change in adherence, as a red line on the edge between its two cells."""
    for cliff in cliffs:
        length, depth = cliff.place_after
        x = grid.depths.index(depth)
        y = grid.lengths.index(int(length or 0))
        if cliff.axis == "depth":
            axes.plot([x, x], [y, y + 1], **cliff_line_style(cliff.firm))
        else:
            axes.plot([x, x + 1], [y, y], **cliff_line_style(cliff.firm))


def cliff_line_style(is_firm: bool) -> dict[str, Any]:
    """Return matplotlib's options for a cliff's line, which is dotted if the cliff may be chance."""
    solid = {"color": "#e5202e", "linewidth": 3.5, "solid_capstyle": "butt"}
    return solid if is_firm else {**solid, "linestyle": (0, (1, 1))}


def _draw_colorbar(axes: Axes, measure: HeatmapMeasure) -> None:
    colours = ScalarMappable(measure.scale, measure.colormap)
    colorbar = axes.figure.colorbar(colours, ax=axes, fraction=0.04, pad=0.02)
    colorbar.ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: measure.format_value(value)))
    if isinstance(measure.scale, LogNorm):
        set_log_mass_ticks(colorbar.ax.yaxis)
    colorbar.ax.spines[:].set_visible(False)


def _draw_cell(
    axes: Axes, cell: CellResult, measure: HeatmapMeasure, *, x: float, y: float, width: int = 1
) -> None:
    """Draw a coloured box with the cell's value, or a hatched one that says why it has none."""
    value = measure.value(cell)
    centre = x + width / 2
    if value is None:
        axes.add_patch(Rectangle((x, y), width, 1, facecolor="white", edgecolor="0.8", hatch="///"))
        axes.text(
            centre, y + 0.5, cell.why_empty, ha="center", va="center", fontsize=8, backgroundcolor="white"
        )
        return
    colour, is_light = measure.colour_of(value)
    axes.add_patch(Rectangle((x, y), width, 1, facecolor=colour, edgecolor="white", linewidth=2))
    # The text is kept out of the layout, since measuring it is slow and it lies inside the axes anyway.
    text_style: dict[str, Any] = {
        "ha": "center",
        "color": "black" if is_light else "white",
        "in_layout": False,
    }
    axes.text(centre, y + 0.5, measure.format_value(value), va="bottom", fontweight="bold", **text_style)
    axes.text(centre, y + 0.55, measure.note(cell), va="top", fontsize=7.5, **text_style)
