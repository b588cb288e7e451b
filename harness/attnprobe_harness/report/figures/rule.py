"""A rule's figure: adherence beside attention, as heatmaps and against depth."""

import math
from collections.abc import Callable

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, PercentFormatter

from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.findings.rule import MapFindings
from attnprobe_harness.analysis.flags import rule_flags
from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.report.figures.fonts import wrapped
from attnprobe_harness.report.figures.heatmap import CLIFF_STYLES, draw_cliffs, draw_heatmap
from attnprobe_harness.report.figures.measures import ADHERENCE, attention
from attnprobe_harness.report.figures.ticks import mass_ticks
from attnprobe_harness.report.labels import depth_axis, depth_label, mass_label, printable, run_line
from attnprobe_harness.stats.intervals import Interval
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.trials.arms.core import SWEEP
from attnprobe_harness.trials.cell import length_label

# Okabe and Ito's colours, each with a marker of its own.
STYLES = list(
    zip(("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000"), "os^Dv<P", strict=True)
)
CHARACTERS_PER_INCH = 12


def rule_figure(mapped: MapFindings, meta: RunMeta) -> Figure:
    surface = mapped.surface
    masses = attention(surface)
    width = max(6, 0.8 * len(surface.depths) + 2.2) * (2 if masses else 1.3)
    heading = heading_lines(mapped, meta, int(width * CHARACTERS_PER_INCH))
    heights = [0.62 * len(surface.lengths) + 1.5, 3]
    figure, body = headed_figure(surface.title, heading, width, sum(heights))
    grid = body.subplots(
        2, 2 if masses else 1, height_ratios=heights, squeeze=False, gridspec_kw={"hspace": 0.08}
    )
    draw_heatmap(grid[0, 0], surface, ADHERENCE, meta)
    draw_cliffs(grid[0, 0], surface, mapped.cliffs)
    _draw_curves(grid[1, 0], surface, lambda cell: cell.adherence, meta)
    grid[1, 0].set(ylim=(-0.04, 1.04), ylabel="Adherence")
    grid[1, 0].yaxis.set_major_formatter(PercentFormatter(1))
    if masses:
        draw_heatmap(grid[0, 1], surface, masses, meta)
        _draw_curves(grid[1, 1], surface, lambda cell: cell.attention_mass, meta)
        mass_axis(grid[1, 1], logarithmic=all(masses.value(cell) != 0 for cell in surface.arm(SWEEP)))
    handles, names = grid[1, 0].get_legend_handles_labels()
    for firm in sorted({cliff.firm for cliff in mapped.cliffs}, reverse=True):
        handles.append(Line2D([], [], **CLIFF_STYLES[firm]))
        names.append("cliff" if firm else "cliff that may be chance")
    if handles:
        body.legend(handles, names, loc="outside lower center", ncols=min(len(names), 6), frameon=False)
    return figure


def headed_figure(title: str, lines: list[str], width: float, height: float) -> tuple[Figure, SubFigure]:
    """The figure, and its body of that size below the text."""
    heading = 0.45 + 0.19 * len(lines)
    figure = Figure(figsize=(width, heading + height), layout="constrained")
    top, body = figure.subfigures(2, 1, squeeze=False, height_ratios=[heading, height])[:, 0]
    # parse_math: a rule may well hold two dollar signs.
    top.text(
        0.01, 1 - 0.08 / heading, printable(title), va="top", fontsize=15, fontweight="bold", parse_math=False
    )
    top.text(0.01, 1 - 0.38 / heading, "\n".join(lines), va="top", linespacing=1.4, parse_math=False)
    return figure, body


def heading_lines(mapped: MapFindings, meta: RunMeta, characters: int) -> list[str]:
    surface = mapped.surface
    texts = [surface.rule.wording]
    texts += [payload.text for payload in meta.suite.payloads if payload.id == surface.payload_id]
    texts, longest = [" ".join(text.split()) for text in texts], 2 * characters - 20
    lines = [f"“{text[:longest]}{' …' * (len(text) > longest)}”" for text in texts]
    lines = [
        lines[0],
        *(f"Payload: {line}" for line in lines[1:]),
        f"{run_line(meta)} · bars are 95% intervals",
    ]
    lines += [f"Note: {caution}" for caution in (meta.probe["cautions"] if meta.probe else ())]
    lines += [f"Note: {flag.message}" for flag in rule_flags([surface], mapped.verdict)]
    return [part for line in lines for part in wrapped(line, characters)]


def _draw_curves(
    axes: Axes, surface: ResultGrid, pick: Callable[[CellResult], Interval | None], meta: RunMeta
) -> None:
    if baseline := pick(surface.baseline):
        axes.axhline(baseline.value, color="0.35", linestyle="--", linewidth=1, label="no filler")
    depths = [depth for depth in surface.depths if depth is not None]
    if depths:
        spread = (max(depths) - min(depths) or 1) * 0.014  # keeps the intervals apart
        for index, length in enumerate(surface.lengths):
            xs = [depth + spread * (index - (len(surface.lengths) - 1) / 2) for depth in depths]
            points = [pick(surface.cell(SWEEP, length, depth)) for depth in depths]
            draw_curve(axes, xs, points, index, f"{length_label(length)} tokens")
        axes.set_xticks(depths, [depth_label(depth, meta) for depth in depths])
        axes.set_xlabel(depth_axis(meta))
    else:
        xs = [math.log(length) for length in surface.lengths]
        draw_curve(
            axes, xs, [pick(surface.cell(SWEEP, length)) for length in surface.lengths], 0, "with filler"
        )
        axes.set_xticks(xs, map(length_label, surface.lengths))
        axes.set_xlabel("Prompt tokens (log scale)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="0.92")


def draw_curve(axes: Axes, xs: list[float], points: list[Interval | None], style: int, label: str) -> None:
    colour, marker = STYLES[style % len(STYLES)]
    axes.plot(
        xs, [point.value if point else math.nan for point in points], color=colour, marker=marker, label=label
    )
    for x, point in zip(xs, points, strict=True):
        if point and point.low is not None and point.high is not None:
            axes.vlines(x, point.low, point.high, color=colour, linewidth=1.2, alpha=0.7)


def mass_axis(axes: Axes, logarithmic: bool) -> None:
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: mass_label(value)))
    if logarithmic:
        axes.set_yscale("log")
        mass_ticks(axes.yaxis)
    axes.set_ylabel("Attention on the rule")
