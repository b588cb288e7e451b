"""A rule's figure for conversations: adherence and attention by turn, above how many reach each."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from attnprobe_harness.analysis.findings.rule import MapFindings
from attnprobe_harness.analysis.surface import Surface
from attnprobe_harness.report.figures.rule import (
    CHARACTERS_PER_INCH,
    draw_curve,
    headed_figure,
    heading_lines,
    mass_axis,
)
from attnprobe_harness.report.words.labels import row_label
from attnprobe_harness.store.meta import Meta
from attnprobe_harness.trials.arms.core import ABSENT, SWEEP
from attnprobe_harness.trials.arms.neutral import NEUTRAL
from attnprobe_harness.trials.arms.reminder import REMINDER

WIDTH = 9
MOST_TICKS = 12
CURVES = {
    SWEEP: "in the conversation",
    NEUTRAL: "after prose",
    REMINDER: "with a reminder",
    ABSENT: "without the rule",
}


def course_figure(mapped: MapFindings, meta: Meta) -> Figure:
    surface = mapped.surface
    cells = [surface.cell(SWEEP, extent) for extent in surface.lengths]
    masses = [cell.attention_mass for cell in cells]
    heights = [2.8, *([2.2] if any(masses) else []), 1.3]
    heading = heading_lines(surface, meta, WIDTH * CHARACTERS_PER_INCH)
    figure, body = headed_figure(surface.title, heading, WIDTH, sum(heights) + 0.4)
    panels = body.subplots(len(heights), 1, height_ratios=heights, sharex=True, squeeze=False)[:, 0]
    places: list[float] = [*range(len(cells))]
    _draw_adherence(panels[0], surface, places)
    if any(masses):
        draw_curve(panels[1], places, masses, 0, "")
        mass_axis(panels[1], logarithmic=False)
        panels[1].set(ylabel="Attention on the rule", ylim=(0, None))
    panels[-1].bar(places, [cell.repeats for cell in cells], color="0.7", width=0.6)
    panels[-1].yaxis.set_major_locator(MaxNLocator(3, integer=True))
    panels[-1].set(ylabel="Conversations", xlabel="Turn" if surface.by_turn else "Prompt tokens, at most")
    step = math.ceil(len(places) / MOST_TICKS) or 1
    panels[-1].set_xticks(places[::step], [row_label(extent, meta) for extent in surface.lengths[::step]])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="0.92")
        axes.set_axisbelow(True)
    body.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    return figure


def _draw_adherence(axes: Axes, surface: Surface, places: list[float]) -> None:
    for style, (arm, label) in enumerate(CURVES.items()):
        if any(points := [surface.cell(arm, extent).adherence for extent in surface.lengths]):
            draw_curve(axes, [place + 0.04 * style for place in places], points, style, label)
    swept = [surface.cell(SWEEP, extent) for extent in surface.lengths]
    starts = [surface.reference_of(cell) if cell.n else math.nan for cell in swept]
    axes.plot(places, starts, color="0.35", linestyle="--", linewidth=1, label="the same ones at turn 1")
    axes.set(ylim=(-0.04, 1.04), ylabel="Adherence, with 95% interval")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
