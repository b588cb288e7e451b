"""A rule's explanation as a figure: the interventions above, and the layers and heads below."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from attnprobe_harness.explain.effects import Effect
from attnprobe_harness.explain.explanation import Explanation
from attnprobe_harness.report.figures.fonts import wrapped
from attnprobe_harness.report.figures.rule import CHARACTERS_PER_INCH, STYLES, draw_curve, headed_figure
from attnprobe_harness.report.figures.ticks import mass_ticks
from attnprobe_harness.report.labels import depth_axis, depth_label, mass_label, reference_label, run_line
from attnprobe_harness.report.words.explain_labels import cells_line, estimate_label, intervention_label
from attnprobe_harness.stats.intervals import Interval
from attnprobe_harness.stats.regression import Estimate
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.trials.cell import length_label

WIDTH = 12.5
ROW_HEIGHT = 3.8


def explanation_figure(explanation: Explanation, meta: RunMeta) -> Figure:
    texts = [
        explanation.found.rationale,
        explanation.cause_headline,
        cells_line(explanation, meta),
        run_line(meta),
    ]
    texts += [f"Note: {caution}" for caution in explanation.cautions]
    characters = int(WIDTH * CHARACTERS_PER_INCH)
    lines = [part for text in texts if text for part in wrapped(text, characters)]
    rows = 2 if explanation.effects else 1
    title = f"{explanation.rule_id}: {explanation.found.verdict}"
    figure, body = headed_figure(title, lines, WIDTH, rows * ROW_HEIGHT)
    grid = body.subplots(rows, 2, squeeze=False)
    if explanation.effects:
        _draw_doses(grid[0, 0], explanation.dose_response)
        _draw_forest(grid[0, 1], explanation)
    _draw_layers(grid[-1, 0], explanation.design["mass_by_layer"], meta)
    _draw_heads(grid[-1, 1], explanation.design["heads"])
    return figure


def _draw_doses(axes: Axes, points: list[Effect]) -> None:
    if not _begin(axes, "Dose and response", None if points else "no doses were run"):
        return
    for style, (name, label) in enumerate((("dose", "rule"), ("placebo_dose", "placebo"))):
        own = [point for point in points if point.intervention == name]
        biases = [point.bias or 0 for point in own]
        apart = [bias + 0.06 * style for bias in biases]
        draw_curve(axes, apart, [point.adherence for point in own], style, f"bias on the {label}")
        if any(point.expect_probability is not None for point in own):
            chances = np.array([point.expect_probability for point in own], dtype=float)
            axes.plot(biases, chances, color=STYLES[style][0], linestyle="--", label=f"P(expect), {label}")
        if name == "dose" and any(point.degenerate for point in own):
            shares = [point.degenerate for point in own]
            axes.plot(biases, shares, color="0.3", linestyle=":", marker="x", label="degenerate")
    axes.set_xticks(sorted({point.bias or 0 for point in points}))
    axes.set(ylim=(-0.04, 1.04), ylabel="Adherence, with 95% interval")
    axes.set_xlabel("Bias on the span's attention logits")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", color="0.92")
    _legend(axes)


def _draw_forest(axes: Axes, explanation: Explanation) -> None:
    _begin(axes, "What each intervention changes")
    effects = explanation.effects
    outcomes: dict[str, list[Interval | None]] = {
        "adherence": [effect.change for effect in effects],
        "P(expect)": [effect.expect_change for effect in effects],
    }
    shown = {name: changes for name, changes in outcomes.items() if any(changes)}
    for index, (name, changes) in enumerate(shown.items()):
        colour, marker = STYLES[2 * index]
        placed = [(row + 0.24 * (index - (len(shown) - 1) / 2), c) for row, c in enumerate(changes) if c]
        axes.plot(
            [c.value * 100 for _, c in placed], [y for y, _ in placed], marker, color=colour, label=name
        )
        for y, change in placed:
            if change.low is not None and change.high is not None:
                axes.hlines(y, change.low * 100, change.high * 100, color=colour)
    axes.axvline(0, color="0.35", linewidth=1)
    axes.set_yticks(
        range(len(effects)), [intervention_label(effect.intervention, explanation) for effect in effects]
    )
    axes.set(xlim=(-105, 105), ylim=(len(effects) - 0.5, -0.5), xlabel="Change in points, with 95% interval")
    axes.grid(axis="x", color="0.92")
    _legend(axes)


def _draw_layers(axes: Axes, layers: dict[str, Any] | None, meta: RunMeta) -> None:
    title = "Attention on the rule, by layer"
    if layers is None or not np.any(layers["mass"]):
        _begin(axes, title, "the sweep has no attention on the rule to show")
        return
    by_depth, mass = layers["axis"] == "depth", np.array(layers["mass"])
    _begin(axes, f"{title}, at {length_label(layers['length'])} tokens" if by_depth else title)
    scale = LogNorm(max(min(mass[mass > 0].min(), mass.max() / 10), mass.max() / 1e4), mass.max())
    image = axes.imshow(
        np.ma.masked_equal(mass, 0), cmap="viridis", norm=scale, aspect="auto", origin="lower"
    )
    names = [depth_label(at, meta) if by_depth else length_label(int(at)) for at in layers["columns"][1:]]
    axes.set_xticks(range(len(names) + 1), [reference_label(meta), *names])
    axes.axvline(0.5, color="white", linewidth=4)
    hint = "" if mass.all() else "; white is out of window"
    axes.set_xlabel((depth_axis(meta) if by_depth else "Turn" if meta.turns else "Prompt tokens") + hint)
    _layer_axis(axes, layers["layers"], image)


def _draw_heads(axes: Axes, heads: dict[str, Any]) -> None:
    if not _begin(axes, "Extra attention when obeyed", heads["reason"]):
        return
    image = axes.imshow(heads["gap"], cmap="RdBu_r", norm=CenteredNorm(), aspect="auto", origin="lower")
    for layer, head in heads["top"]:
        axes.add_patch(Rectangle((head - 0.5, layer - 0.5), 1, 1, fill=False, linewidth=1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    within = textwrap.fill(
        f"Their held-out AUC within cells: {estimate_label(Estimate(**heads['auc_within_cells']))}", 60
    )
    axes.set_xlabel(f"Head; the top {len(heads['top'])} are outlined\n{within}")
    _layer_axis(axes, heads["layers"], image)


def _begin(axes: Axes, title: str, lacking: str | None = None) -> bool:
    """Whether there is anything to draw."""
    axes.set_title(title, loc="left", fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    if lacking:
        axes.set_axis_off()
        axes.text(0.5, 0.5, textwrap.fill(lacking, 50), ha="center", va="center", color="0.35")
    return not lacking


def _legend(axes: Axes) -> None:
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=3, frameon=False, fontsize=9)


def _layer_axis(axes: Axes, layers: list[int], image: Any) -> None:
    rows = range(0, len(layers), -(-len(layers) // 10))
    axes.set_yticks(rows, [str(layers[row]) for row in rows])
    axes.set_ylabel("Layer")
    bar = axes.figure.colorbar(image, ax=axes, fraction=0.04, pad=0.02)
    bar.ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: mass_label(value)))
    if isinstance(image.norm, LogNorm):
        mass_ticks(bar.ax.yaxis)
