"""Single panels of heads, tokens and causes, for a figure of the user's own."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from attnprobe_harness.explain.cause import NEAR, NEAR_THINNED, THINNED, Cause
from attnprobe_harness.report.figures.rule import STYLES
from attnprobe_harness.report.labels import mass_label, printable

REMEDIES = {NEAR: "Rule moved near", THINNED: "Filler thinned", NEAR_THINNED: "Both"}
LABELLED_TOKENS, STRETCHES = 5, 8
SPAN_COLOURS = {
    "rule": "#D55E00",
    "question": "#0072B2",
    "payload": "#CC79A7",
    "sink": "black",
    "filler": "0.7",
    "other": "#009E73",
}


def draw_heads(axes: Axes, table: pd.DataFrame) -> None:
    """`table` has the columns layer, head and mass."""
    grid = table.pivot_table("mass", "layer", "head")
    image = axes.imshow(grid.to_numpy(float), cmap="viridis", vmin=0, aspect="auto", origin="lower")
    for axis, names in ((axes.xaxis, grid.columns), (axes.yaxis, grid.index)):
        shown = range(0, len(names), -(-len(names) // 16))
        axis.set_ticks(shown, [str(names[at]) for at in shown])
    axes.set(xlabel="Head", ylabel="Layer")
    bar = axes.figure.colorbar(image, ax=axes, fraction=0.04, pad=0.02, label="Mean attention mass")
    bar.ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: mass_label(value)))


def draw_tokens(axes: Axes, table: pd.DataFrame) -> None:
    """`table` has the columns position, text, span and mass."""
    seen = table[table["mass"] > 0]
    for span, colour in reversed(SPAN_COLOURS.items()):
        if len(own := seen[seen["span"] == span]):
            axes.scatter(
                own["position"],
                own["mass"],
                s=9,
                color=colour,
                label=span,
                linewidths=0,
                rasterized=len(own) > 5000,
            )
    # One label in each stretch of the prompt, so that none is printed over another.
    stretches = seen["position"] * STRETCHES // (table["position"].max() + 1)
    for _, token in (
        seen.loc[seen.groupby(stretches)["mass"].idxmax()].nlargest(LABELLED_TOKENS, "mass").iterrows()
    ):
        late = token["position"] > 0.7 * table["position"].max()
        label = printable(repr(token["text"]))
        place = (token["position"], token["mass"]), (-4 if late else 4, -3)
        axes.annotate(
            label,
            *place,
            textcoords="offset points",
            ha="right" if late else "left",
            fontsize=7,
            parse_math=False,
        )
    axes.set(xlabel="Token", ylabel="Attention mass (log scale)", yscale="log")
    axes.set_ylim(min(axes.get_ylim()[0], seen["mass"].max() / 100), None)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: mass_label(value)))


def draw_shares(axes: Axes, cause: Cause) -> None:
    for row, name in enumerate(REMEDIES):
        if (share := cause.shares[name]) is None or not cause.counts(name):
            axes.text(
                0.25, row, "does not count" if share else "not tested", va="center", ha="center", color="0.35"
            )
            continue
        axes.plot(share.value, row, "o", color=STYLES[0][0])
        if share.low is not None and share.high is not None:
            axes.hlines(row, share.low, share.high, color=STYLES[0][0])
    axes.axvline(0.5, color="0.35", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(REMEDIES)), list(REMEDIES.values()))
    low, high = axes.get_xlim()
    axes.set(xlim=(min(low, -0.05), max(high, 1.05)), ylim=(len(REMEDIES) - 0.5, -0.5))
    axes.set_xlabel("Share of the loss won back, with 95% interval")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
