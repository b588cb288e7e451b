"""A rule's dilution score over time, by model version and prompt version. Different models stand side by side."""

import math
from textwrap import fill

from matplotlib.figure import Figure

from attnprobe_harness.analysis.comparison import Entry
from attnprobe_harness.report.figures.rule import STYLES, draw_curve
from attnprobe_harness.report.labels import printable

MOST_TICKS = 7


def history_figure(rule_id: str, entries: list[Entry]) -> Figure:
    in_time = len({entry.tables.meta.entry.model for entry in entries}) == 1
    entries = sorted(entries, key=lambda entry: entry.timestamp or "") if in_time else entries
    series: dict[str, list[int]] = {}
    for at, entry in enumerate(entries):
        name = f"Model {entry.tables.meta.model_version}, prompt {(entry.prompt_version or '')[:8]}"
        series.setdefault(printable(name), []).append(at)
    figure = Figure(figsize=(8, 3.4 + 0.22 * (len(series) + 1)), layout="constrained")
    axes, scores = figure.subplots(), [entry.found.dilution.score for entry in entries]
    for style, (name, places) in enumerate(series.items()):
        draw_curve(axes, [float(at) for at in places], [scores[at] for at in places], style, name)
        if style >= len(STYLES):
            axes.lines[-1].set(markerfacecolor="white", linestyle="--")
    worst = [e.found.worst_cell and e.found.vulnerability(e.found.worst_cell) for e in entries]
    lost = [max(loss.value, 0) if loss else math.nan for loss in worst]
    axes.plot(lost, linestyle="none", marker="x", color="0.35", label="The same loss in the run's worst cell")
    for at, score in enumerate(scores):
        if score is None:
            axes.text(at, 0.5, "no score", rotation=90, ha="center", va="center", color="0.35")
    ticks = range(0, len(entries), -(-len(entries) // MOST_TICKS))
    names = [
        (e.timestamp or "")[:16].replace("T", "\n") if in_time else fill(printable(e.name), 16)
        for e in entries
    ]
    axes.set_xticks(ticks, [names[at] for at in ticks], parse_math=False)
    axes.set(
        xlim=(-0.5, len(entries) - 0.5),
        ylim=(-0.04, 1.04),
        xlabel="Runs, by their last reply (UTC)" if in_time else "Runs",
    )
    axes.set_ylabel("Share lost (dilution score)")
    axes.set_title(
        printable(f"{rule_id}: history" if in_time else rule_id),
        loc="left",
        fontweight="bold",
        parse_math=False,
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="0.92")
    for text in figure.legend(loc="outside lower left", frameon=False).get_texts():
        text.set_parse_math(False)
    return figure
