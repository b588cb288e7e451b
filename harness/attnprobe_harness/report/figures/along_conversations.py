"""Draws a rule at every turn of its conversations, whichever turns or lengths the grid tests.

These curves have an axis of real turns, where the grid's panels have one evenly spaced point for each of its rows.
"""

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from attnprobe_harness.analysis.history import Breaks
from attnprobe_harness.report.figures.drawing import CURVE_STYLES, SHARE_LIMITS, format_as_mass

DROPPED_LABEL = "dropped from the prompt"
DROPPED_COLOUR = "#D55E00"
MAX_MARKERS = 30  # More markers than this would hide their line.
MARGIN_IN_TURNS = 0.5


def draw_unbroken(axes: Axes, breaks: Breaks) -> None:
    """Draw the share of conversations that have not broken the rule yet, as steps with a marker at each verdict."""
    if breaks.unbroken:
        turns, shares = zip(*breaks.unbroken, strict=True)
        colour, marker = CURVE_STYLES[0]
        axes.step(
            [turns[0] - MARGIN_IN_TURNS, *turns],
            [1, *shares],
            where="post",
            color=colour,
            marker=marker if len(turns) <= MAX_MARKERS else "",
            markevery=slice(1, None),
        )
    axes.set(ylim=SHARE_LIMITS, ylabel="Conversations still unbroken")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _set_turn_axis(axes, breaks)


def draw_attention_along_the_way(axes: Axes, breaks: Breaks) -> None:
    """Draw the mean attention on the rule at each turn of the conversations themselves."""
    colour, marker = CURVE_STYLES[0]
    turns, masses = zip(*breaks.attention, strict=True)
    axes.plot(turns, masses, color=colour, marker=marker if len(turns) <= MAX_MARKERS else "")
    axes.set(ylim=(0, 1.1 * max(masses) or None), ylabel="Attention on the rule")
    format_as_mass(axes.yaxis)
    _set_turn_axis(axes, breaks)


def mark_dropped(axes: Axes, x: float, turn: int) -> None:
    """Draw a line at `x`, which stands for the first turn at which compaction took the rule out of a prompt."""
    axes.axvline(x, color=DROPPED_COLOUR, linestyle=":", label=f"{DROPPED_LABEL} at turn {turn:,}")


def _set_turn_axis(axes: Axes, breaks: Breaks) -> None:
    """Give the panel the range of turns that all of these curves share."""
    turns = [turn for turn, _ in (*breaks.unbroken, *breaks.attention)]
    if breaks.dropped_at is not None:
        mark_dropped(axes, breaks.dropped_at, breaks.dropped_at)
        turns.append(breaks.dropped_at)
    axes.set_xlim(min([1, *turns]) - MARGIN_IN_TURNS, max([1, *turns]) + MARGIN_IN_TURNS)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("Turn")
