"""Writes a comparison of models as a page with a figure and summary.json, and as a table for the terminal."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from rich.console import Group

from attnprobe_harness.compare.result import ModelRunInfo, RankingResult
from attnprobe_harness.report.figures.drawing import draw_curve
from attnprobe_harness.report.labels import engine_label, printable
from attnprobe_harness.report.page.cell_dialogs import CellDialogs
from attnprobe_harness.report.page.render import render_page
from attnprobe_harness.report.terminal_tables import column_table, plain_text, title_text
from attnprobe_harness.report.write import save_figure, write_outputs

PART_TITLES = {
    "prose": "In prose",
    "filler": "In filler",
    "conversations": "In conversations",
    "tools": "Tool calls, in prose",
}
CURVE_OFFSET = 0.06  # The models' curves stand this far apart, so that no interval hides another.
MOST_TICKS = 10


def write_ranking(folder: Path, result: RankingResult) -> None:
    """Write report.html, summary.json and the figure into the folder."""
    png, svg = save_figure(_ranking_figure(result), folder, "ranking")
    provenance = {name: _describe_run(run) for name, run in result.runs.items()}
    page = render_page("ranking.html", CellDialogs(), ranked=result, figure=svg, provenance=provenance)
    write_outputs(folder, page, result.summary(), [png, svg])


def ranking_table(result: RankingResult) -> Group:
    """Return the headline, the evidence for it and the table of scores, to be printed in a terminal."""
    columns = {
        heading.lower(): [printable(text) for text in texts] for heading, texts in result.table().items()
    }
    evidence = " ".join(result.evidence)
    return Group(
        title_text(result.headline),
        plain_text(result.scope),
        plain_text(evidence),
        "",
        column_table(columns),
        "",
    )


def _describe_run(run: ModelRunInfo) -> str:
    facts = [run.version, engine_label(run.provenance), f"{run.prompt_tokens:,} prompt tokens"]
    return " · ".join(filter(None, facts))


def _ranking_figure(result: RankingResult) -> Figure:
    """Plot each model's adherence against length or turn, with a panel for each kind of context."""
    models = result.ranking.scores
    parts = [part for part in PART_TITLES if any(model.curves.get(part) for model in models)]
    figure = Figure(figsize=(max(4.2 * len(parts), 6.5), 3.6 + 0.22 * len(models)), layout="constrained")
    panels = figure.subplots(1, max(len(parts), 1), sharey=True, squeeze=False)[0]
    for axes, part in zip(panels, parts, strict=False):
        _draw_panel(axes, result, part)
    panels[0].set_ylabel("Adherence, with 95% interval")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    handles, labels = panels[0].get_legend_handles_labels()
    legend = figure.legend(handles, labels, loc="outside lower left", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # A model's name may hold dollar signs.
    return figure


def _draw_panel(axes: Axes, result: RankingResult, part: str) -> None:
    """Draw every model's curve in one kind of context. The lengths or turns are evenly spaced."""
    models = result.ranking.scores
    positions = [0, *result.lengths_or_turns]
    for index, model in enumerate(models):
        curve = model.curves.get(part, {})
        offset = CURVE_OFFSET * (index - (len(models) - 1) / 2)
        x_values = [positions.index(position) + offset for position in curve]
        label = (
            f" {printable(model.model)}"  # Without the space, a legend would skip a name that starts with _.
        )
        draw_curve(axes, x_values, list(curve.values()), index, label)
    short_label, axis_label = ("1", "Turn") if result.is_by_turn else ("short", "Prompt tokens")
    tick_labels = [short_label, *map(result.position_label, positions[1:])]
    step = math.ceil(len(positions) / MOST_TICKS)
    axes.set_xticks(range(0, len(positions), step), tick_labels[::step])
    axes.set(xlabel=axis_label, ylim=(-0.04, 1.04))
    axes.set_title(PART_TITLES[part], loc="left", fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="0.92")
