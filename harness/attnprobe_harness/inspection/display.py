"""The tables and the figure of `attnprobe inspect`."""

import math
from collections.abc import Sequence
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter
from rich.console import Group
from rich.text import Text

from attnprobe_harness.inspection.result import AtTurn, Inspection, Region
from attnprobe_harness.report.figures.rule import STYLES
from attnprobe_harness.report.labels import mass_label, printable
from attnprobe_harness.report.terminal.tables import column_table, title

FIGURE_FORMATS = (".png", ".svg", ".pdf")
LIFT = "Lift is mass per token, against that of the messages' text outside the spans."


def inspection_tables(inspection: Inspection) -> Group:
    spans, parts, regions = inspection.spans, inspection.parts, inspection.spans + inspection.others
    overall = {
        "span": [*_names(spans, 40), *(region.name for region in inspection.others)],
        "at token": [f"{span.start:,}" for span in spans] + [""] * len(inspection.others),
        "tokens": [f"{region.tokens:,}" for region in regions],
        "mass": [mass_label(region.mass) for region in regions],
        "lift": [_lift(region.lift) for region in regions],
    }
    by_layer = {"layer": [*map(str, inspection.layers)]}
    for number, span in enumerate(spans, 1):
        masses = zip(span.mass_by_layer, span.visible_by_layer, strict=True)
        by_layer[f"mass {number}"] = [mass_label(mass) if seen else "out of window" for mass, seen in masses]
        by_layer[f"lift {number}"] = [*map(_lift, span.lift_by_layer)]
    along = {
        "tokens": [f"{part.start:,}–{part.stop - 1:,}" for part in parts],
        "mass": [mass_label(part.mass) for part in parts],
        "lift": [_lift(part.lift) for part in parts],
        "holds span": [
            ", ".join(
                str(n) for n, span in enumerate(spans, 1) if span.start < part.stop and part.start < span.stop
            )
            for part in parts
        ],
    }
    return Group(
        *(Text(_heading(inspection)), Text(LIFT), "", column_table(overall), ""),
        *(title("By layer"), column_table(by_layer), ""),
        *(title("Along the prompt"), column_table(along)),
        *(("", title("By turn"), column_table(_by_turn(inspection.by_turn))) if inspection.by_turn else ()),
    )


def _by_turn(replies: Sequence[AtTurn]) -> dict[str, list[str]]:
    table = {"turn": [str(at.turn) for at in replies], "tokens": [f"{at.prompt_tokens:,}" for at in replies]}
    for number in range(len(replies[0].mass)):
        table[f"mass {number + 1}"] = [mass_label(at.mass[number]) for at in replies]
        table[f"lift {number + 1}"] = [_lift(at.lift[number]) for at in replies]
    return table


def inspection_figure(inspection: Inspection) -> Figure:
    figure = Figure(figsize=(12, 6.6 + 0.22 * len(inspection.spans)), layout="constrained")
    figure.suptitle(f"{_heading(inspection)}\n{LIFT}", x=0.01, ha="left", parse_math=False)
    grid = figure.subplots(2, 3 if inspection.by_turn else 2, sharex="col")
    (layer_mass, along_mass), (layer_lift, along_lift) = grid[:, :2]
    if inspection.by_turn:
        _draw_turns(grid[0, 2], grid[1, 2], inspection.by_turn)
    lines: list[Line2D] = []
    for span, (colour, marker) in zip(inspection.spans, cycle(STYLES), strict=False):
        for axes, values in ((layer_lift, span.lift_by_layer), (layer_mass, span.mass_by_layer)):
            (line,) = axes.plot(inspection.layers, _known(values), color=colour, marker=marker, markersize=4)
        lines.append(line)
        for axes in (along_mass, along_lift):
            axes.axvspan(span.start, span.stop, color=colour, alpha=0.3, linewidth=1.5)
        along_lift.plot((span.start + span.stop) / 2, _known([span.lift]), color=colour, marker=marker)
    _draw_parts(along_mass, inspection.parts, [part.mass for part in inspection.parts])
    _draw_parts(along_lift, inspection.parts, [part.lift for part in inspection.parts])
    layer_mass.set_title("Each span, by layer", loc="left", fontweight="bold")
    along_mass.set_title("The messages' text, in equal parts", loc="left", fontweight="bold")
    for axes in grid[0]:
        axes.set(ylabel="Attention mass", ylim=(0, None))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in grid[1]:
        axes.axhline(1, color="0.35", linestyle="--", linewidth=1)
        axes.set(ylabel="Lift (log scale)", yscale="log")
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    layer_lift.set_xlabel("Layer")
    along_lift.set(xlabel="Token", xlim=(0, inspection.prompt_tokens))
    legend = figure.legend(lines, _names(inspection.spans, 120), loc="outside lower left", frameon=False)
    for label in legend.get_texts():
        label.set_parse_math(False)
    return figure


def _draw_turns(mass: Axes, lift: Axes, replies: Sequence[AtTurn]) -> None:
    turns = [at.turn for at in replies]
    for number, (colour, marker) in zip(range(len(replies[0].mass)), cycle(STYLES), strict=False):
        mass.plot(turns, [at.mass[number] for at in replies], color=colour, marker=marker, markersize=4)
        lift.plot(
            turns, _known([at.lift[number] for at in replies]), color=colour, marker=marker, markersize=4
        )
    mass.set_title("Each span, at every reply", loc="left", fontweight="bold")
    lift.set_xlabel("Turn")


def _draw_parts(axes: Axes, parts: Sequence[Region], values: Sequence[float | None]) -> None:
    edges = [edge for part in parts for edge in (part.start, part.stop)]
    axes.plot(edges, [value for value in _known(values) for _ in range(2)], color="0.2")


def _known(values: Sequence[float | None]) -> list[float]:
    return [math.nan if value is None else value for value in values]


def _heading(inspection: Inspection) -> str:
    parts = (inspection.model_version, inspection.dtype, f"{inspection.prompt_tokens:,} tokens")
    return printable(f"{' · '.join(parts)} · attention from the last prompt position")


def _names(spans: Sequence[Region], width: int) -> list[str]:
    quotes = [printable(" ".join(span.name.split())) for span in spans]
    return [f"{n}. “{quote[:width]}{'…' if len(quote) > width else ''}”" for n, quote in enumerate(quotes, 1)]


def _lift(lift: float | None) -> str:
    return "" if lift is None else f"{lift:,.2f}"
