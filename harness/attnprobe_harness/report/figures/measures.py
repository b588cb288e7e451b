"""What a heatmap shows in each cell, in a figure and in the page."""

from matplotlib.colors import LogNorm, Normalize

from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.report.figures.heatmap import Measure
from attnprobe_harness.report.labels import mass_label, rate_label
from attnprobe_harness.trials.arms.core import SWEEP


def _trials(cell: CellResult) -> str:
    return f"n={cell.n}" if cell.n == cell.planned else f"n={cell.n} of {cell.planned}"


def _visibility(cell: CellResult) -> str:
    if cell.rule_visible is not None and cell.rule_visible < 1:
        return f"seen by {cell.rule_visible:.0%}\nof layers" if cell.rule_visible else "out of window"
    return f"n={cell.attention_n}"


ADHERENCE = Measure(
    title="Adherence",
    colours="cividis",
    scale=Normalize(0, 1),
    value=lambda cell: cell.adherence.value if cell.adherence else None,
    label=rate_label,
    note=_trials,
    has_absent=True,
)


def attention(surface: ResultGrid) -> Measure | None:
    shown = [surface.baseline, *surface.arm(SWEEP)]
    if not (masses := [cell.attention_mass.value for cell in shown if cell.attention_mass]):
        return None
    positive = [mass for mass in masses if mass > 0] or [1.0]
    return Measure(
        title="Attention mass on the rule",
        colours="viridis",
        # At least a factor of ten, so that a small difference never looks large.
        scale=LogNorm(min(*positive, max(positive) / 10), max(positive)),
        value=lambda cell: cell.attention_mass.value if cell.attention_mass else None,
        label=mass_label,
        note=_visibility,
        has_absent=False,
    )
