"""Ticks for an axis of attention mass on a log scale."""

from matplotlib.axis import Axis
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, MaxNLocator, NullLocator

from attnprobe_harness.report.labels import mass_label

FEWEST_TICKS = 3


def mass_ticks(axis: Axis) -> None:
    """The coarsest round values of which enough are in view. With one tick, no other value could be read off."""
    low, high = sorted(axis.get_view_interval())
    steps = LogLocator(numticks=7), LogLocator(subs=(1, 3)), LogLocator(subs=(1, 2, 5)), MaxNLocator(5)
    for locator in steps:
        if (
            len(ticks := [tick for tick in locator.tick_values(low, high) if low <= tick <= high])
            >= FEWEST_TICKS
        ):
            break
    axis.set_major_locator(FixedLocator(ticks))
    axis.set_minor_locator(NullLocator())
    close = len({mass_label(tick) for tick in ticks}) < len(ticks)
    axis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{value * 100:.4g}%" if close else mass_label(value))
    )
