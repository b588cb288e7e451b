"""The tables and the figure of `attnprobe inspect`.

A span is text that the user quoted from a chat. Its mass is the share of the model's attention that falls on it.
"""

import math
from collections.abc import Sequence
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter
from rich.console import Group, RenderableType
from rich.text import Text

from attnprobe_harness.inspection.regions import Inspection, PromptRegion, TurnAttention
from attnprobe_harness.report.figures.drawing import CURVE_STYLES
from attnprobe_harness.report.labels import mass_label, printable
from attnprobe_harness.report.terminal_tables import column_table, title_text

LIFT_DEFINITION = "Lift is mass per token, against that of the messages' text outside the spans."


def inspection_tables(inspection: Inspection) -> Group:
    """Return the tables for the terminal: by region, by layer, along the prompt, and by turn if measured."""
    blocks: list[RenderableType] = [Text(_heading(inspection)), Text(LIFT_DEFINITION), ""]
    blocks.append(column_table(_region_columns(inspection)))
    blocks += ["", title_text("By layer"), column_table(_layer_columns(inspection))]
    blocks += ["", title_text("Along the prompt"), column_table(_part_columns(inspection))]
    if inspection.by_turn:
        blocks += ["", title_text("By turn"), column_table(_turn_columns(inspection.by_turn))]
    return Group(*blocks)


def _region_columns(inspection: Inspection) -> dict[str, list[str]]:
    regions = inspection.spans + inspection.others
    return {
        "span": _quote_labels(inspection.spans, width=40) + [region.name for region in inspection.others],
        "at token": [f"{span.start:,}" for span in inspection.spans] + [""] * len(inspection.others),
        "tokens": [f"{region.tokens:,}" for region in regions],
        "mass": [mass_label(region.mass) for region in regions],
        "lift": [_lift_label(region.lift) for region in regions],
    }


def _layer_columns(inspection: Inspection) -> dict[str, list[str]]:
    columns = {"layer": [str(layer) for layer in inspection.layers]}
    for number, span in enumerate(inspection.spans, 1):
        columns[f"mass {number}"] = [
            mass_label(mass) if is_visible else "out of window"
            for mass, is_visible in zip(span.mass_by_layer, span.visible_by_layer, strict=True)
        ]
        columns[f"lift {number}"] = [_lift_label(lift) for lift in span.lift_by_layer]
    return columns


def _part_columns(inspection: Inspection) -> dict[str, list[str]]:
    """Return the table of the equal parts that the messages' text is cut into, as columns by their headings."""

    def overlapping_quotes(part: PromptRegion) -> str:
        numbered = enumerate(inspection.spans, 1)
        return ", ".join(
            str(number) for number, span in numbered if span.start < part.stop and part.start < span.stop
        )

    return {
        "tokens": [f"{part.start:,}–{part.stop - 1:,}" for part in inspection.parts],
        "mass": [mass_label(part.mass) for part in inspection.parts],
        "lift": [_lift_label(part.lift) for part in inspection.parts],
        "holds span": [overlapping_quotes(part) for part in inspection.parts],
    }


def _turn_columns(replies: Sequence[TurnAttention]) -> dict[str, list[str]]:
    columns = {
        "turn": [str(reply.turn) for reply in replies],
        "tokens": [f"{reply.prompt_tokens:,}" for reply in replies],
    }
    for index in range(len(replies[0].mass)):
        columns[f"mass {index + 1}"] = [mass_label(reply.mass[index]) for reply in replies]
        columns[f"lift {index + 1}"] = [_lift_label(reply.lift[index]) for reply in replies]
    return columns


def inspection_figure(inspection: Inspection) -> Figure:
    """Return a figure with mass in its top row and lift below: by layer, along the prompt, and by turn."""
    figure = Figure(figsize=(12, 6.6 + 0.22 * len(inspection.spans)), layout="constrained")
    figure.suptitle(f"{_heading(inspection)}\n{LIFT_DEFINITION}", x=0.01, ha="left", parse_math=False)
    grid = figure.subplots(2, 3 if inspection.by_turn else 2, sharex="col")
    mass_row, lift_row = grid
    quote_lines = _draw_layers(mass_row[0], lift_row[0], inspection)
    _draw_parts(mass_row[1], lift_row[1], inspection)
    if inspection.by_turn:
        _draw_turns(mass_row[2], lift_row[2], inspection.by_turn)

    for axes in mass_row:
        axes.set(ylabel="Attention mass", ylim=(0, None))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in lift_row:
        axes.axhline(1, color="0.35", linestyle="--", linewidth=1)
        axes.set(ylabel="Lift (log scale)", yscale="log")
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))

    labels = _quote_labels(inspection.spans, width=120)
    legend = figure.legend(quote_lines, labels, loc="outside lower left", frameon=False)
    for label in legend.get_texts():
        label.set_parse_math(False)  # A quote may hold dollar signs.
    return figure


def _draw_layers(mass_axes: Axes, lift_axes: Axes, inspection: Inspection) -> list[Line2D]:
    """Draw each quote's curves over the layers, and return one line for each quote, for the legend."""
    lines = []
    for span, (colour, marker) in zip(inspection.spans, cycle(CURVE_STYLES), strict=False):
        lines += mass_axes.plot(
            inspection.layers, span.mass_by_layer, color=colour, marker=marker, markersize=4
        )
        lift_axes.plot(
            inspection.layers, _nan_for_none(span.lift_by_layer), color=colour, marker=marker, markersize=4
        )
    mass_axes.set_title("Each span, by layer", loc="left", fontweight="bold")
    lift_axes.set_xlabel("Layer")
    return lines


def _draw_parts(mass_axes: Axes, lift_axes: Axes, inspection: Inspection) -> None:
    """Draw the equal parts of the text as steps along the prompt, and shade where each quote stands."""
    for span, (colour, marker) in zip(inspection.spans, cycle(CURVE_STYLES), strict=False):
        for axes in (mass_axes, lift_axes):
            axes.axvspan(span.start, span.stop, color=colour, alpha=0.3, linewidth=1.5)
        lift_axes.plot((span.start + span.stop) / 2, _nan_for_none([span.lift]), color=colour, marker=marker)

    edges, masses, lifts = [], [], []
    for part in inspection.parts:
        edges += [part.start, part.stop]
        masses += [part.mass, part.mass]
        lifts += [part.lift, part.lift]
    mass_axes.plot(edges, masses, color="0.2")
    lift_axes.plot(edges, _nan_for_none(lifts), color="0.2")
    mass_axes.set_title("The messages' text, in equal parts", loc="left", fontweight="bold")
    lift_axes.set(xlabel="Token", xlim=(0, inspection.prompt_tokens))


def _draw_turns(mass_axes: Axes, lift_axes: Axes, replies: Sequence[TurnAttention]) -> None:
    """Draw each quote's curves over the turns."""
    turns = [reply.turn for reply in replies]
    for index, (colour, marker) in zip(range(len(replies[0].mass)), cycle(CURVE_STYLES), strict=False):
        masses = [reply.mass[index] for reply in replies]
        lifts = _nan_for_none([reply.lift[index] for reply in replies])
        mass_axes.plot(turns, masses, color=colour, marker=marker, markersize=4)
        lift_axes.plot(turns, lifts, color=colour, marker=marker, markersize=4)
    mass_axes.set_title("Each span, at every reply", loc="left", fontweight="bold")
    lift_axes.set_xlabel("Turn")


def _nan_for_none(values: Sequence[float | None]) -> list[float]:
    return [math.nan if value is None else value for value in values]


def _heading(inspection: Inspection) -> str:
    facts = (inspection.model_version, inspection.dtype, f"{inspection.prompt_tokens:,} tokens")
    return printable(f"{' · '.join(facts)} · attention from the last prompt position")


def _quote_labels(spans: Sequence[PromptRegion], width: int) -> list[str]:
    """Return each quote with its number, on one line and cut to `width` characters."""
    labels = []
    for number, span in enumerate(spans, 1):
        quote = printable(" ".join(span.name.split()))
        ellipsis = "…" if len(quote) > width else ""
        labels.append(f"{number}. “{quote[:width]}{ellipsis}”")
    return labels


def _lift_label(lift: float | None) -> str:
    return "" if lift is None else f"{lift:,.2f}"
