"""A rule's figure for conversations: adherence and attention by turn, above how many reach each."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from attnprobe_harness.analysis.findings.rule import MapFindings
from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.report.figures.rule import (
    CHARACTERS_PER_INCH,
    draw_curve,
    headed_figure,
    heading_lines,
    mass_axis,
)
from attnprobe_harness.report.labels import row_label
from attnprobe_harness.store.meta import RunMeta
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


def course_figure(mapped: MapFindings, meta: RunMeta) -> Figure:
    surface = mapped.surface
    cells = [surface.cell(SWEEP, extent) for extent in surface.lengths]
    masses = [cell.attention_mass for cell in cells]
    heights = [2.8, *([2.2] if any(masses) else []), 1.3]
    heading = heading_lines(mapped, meta, WIDTH * CHARACTERS_PER_INCH)
    figure, body = headed_figure(surface.title, heading, WIDTH, sum(heights) + 0.4)
    panels = body.subplots(len(heights), 1, height_ratios=heights, sharex=True, squeeze=False)[:, 0]
    draw_adherence(panels[0], surface)
    if any(masses):
        draw_attention(panels[1], surface)
    panels[-1].bar(range(len(cells)), [cell.repeats for cell in cells], color="0.7", width=0.6)
    panels[-1].yaxis.set_major_locator(MaxNLocator(3, integer=True))
    panels[-1].set_ylabel("Conversations")
    label_turns(panels[-1], surface, meta)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="0.92")
        axes.set_axisbelow(True)
    body.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    return figure


def draw_adherence(axes: Axes, surface: ResultGrid) -> None:
    places = range(len(surface.lengths))
    for style, (arm, label) in enumerate(CURVES.items()):
        if any(points := [surface.cell(arm, extent).adherence for extent in surface.lengths]):
            draw_curve(axes, [place + 0.04 * style for place in places], points, style, label)
    swept = [surface.cell(SWEEP, extent) for extent in surface.lengths]
    starts = [surface.reference_of(cell) if cell.n else math.nan for cell in swept]
    axes.plot(places, starts, color="0.35", linestyle="--", linewidth=1, label="the same ones at turn 1")
    axes.set(ylim=(-0.04, 1.04), ylabel="Adherence")
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def draw_attention(axes: Axes, surface: ResultGrid) -> None:
    masses = [surface.cell(SWEEP, extent).attention_mass for extent in surface.lengths]
    draw_curve(axes, [*range(len(masses))], masses, 0, "")
    mass_axis(axes, logarithmic=False)
    axes.set(ylim=(0, None))


def label_turns(axes: Axes, surface: ResultGrid, meta: RunMeta) -> None:
    shown = range(0, len(surface.lengths), math.ceil(len(surface.lengths) / MOST_TICKS) or 1)
    axes.set_xticks(shown, [row_label(surface.lengths[at], meta) for at in shown])
    axes.set_xlabel("Turn" if surface.by_turn else "Prompt tokens, at most")
