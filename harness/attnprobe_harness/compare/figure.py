"""Each model's adherence against length, in each kind of context."""

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from attnprobe_harness.compare.ranked import PART_NAMES, Ranked
from attnprobe_harness.report.figures.drawing import draw_curve
from attnprobe_harness.report.labels import printable
from attnprobe_harness.trials.cell import length_label

NUDGE, MOST_TICKS = 0.06, 10  # models stand a little apart, so that no interval hides another


def ranking_figure(ranked: Ranked) -> Figure:
    standings, extents = ranked.ranking.standings, [0, *ranked.extents]
    parts = [part for part in PART_NAMES if any(standing.curves.get(part) for standing in standings)]
    figure = Figure(figsize=(max(4.2 * len(parts), 6.5), 3.6 + 0.22 * len(standings)), layout="constrained")
    names = ["1" if ranked.by_turn else "short", *map(str if ranked.by_turn else length_label, extents[1:])]
    ticks = range(0, len(extents), -(-len(extents) // MOST_TICKS))
    panels = figure.subplots(1, max(len(parts), 1), sharey=True, squeeze=False)[0]
    for axes, part in zip(panels, parts, strict=False):
        for style, standing in enumerate(standings):
            curve, shift = standing.curves.get(part, {}), NUDGE * (style - (len(standings) - 1) / 2)
            label = f" {printable(standing.model)}"  # a legend skips a name that starts with _
            draw_curve(axes, [extents.index(at) + shift for at in curve], [*curve.values()], style, label)
        axes.set_xticks(ticks, [names[at] for at in ticks])
        axes.set(xlabel="Turn" if ranked.by_turn else "Prompt tokens", ylim=(-0.04, 1.04))
        axes.set_title(PART_NAMES[part], loc="left", fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="0.92")
    panels[0].set_ylabel("Adherence, with 95% interval")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    legend = figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower left", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure
