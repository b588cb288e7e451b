"""How `explain`'s results are named to a reader."""

from attnprobe_harness.analysis.explain.choice import Fall
from attnprobe_harness.analysis.explain.explanation import Explanation
from attnprobe_harness.report.words.labels import place_label
from attnprobe_harness.stats.regression import Estimate
from attnprobe_harness.store.meta import Meta


def intervention_label(name: str, explanation: Explanation) -> str:
    count = len(explanation.design["heads"].get("top", ()))
    return {
        "top_heads": f"top {count} heads" if count > 1 else "top head",
        "random_heads": f"{count} random heads" if count > 1 else "a random head",
        "starve": "starve baseline",
        "near_thinned": "near + thinned",
        "thinned_control": "thinned, where it holds",
    }.get(name, name.replace("_", " "))


def cells_line(explanation: Explanation, meta: Meta) -> str | None:
    cells = explanation.design["cells"]
    return f"Cells explained: {'; '.join(_cell(Fall(**cell), meta) for cell in cells)}." if cells else None


def _cell(cell: Fall, meta: Meta) -> str:
    return place_label(cell, meta) + (", against a baseline without it" if cell.outright else "")


def estimate_label(estimate: Estimate) -> str:
    if estimate.value is None:
        return estimate.reason or ""
    if estimate.low is None or estimate.high is None:
        return f"{estimate.value:.3g}"
    return f"{estimate.value:.3g} ({estimate.low:.3g} to {estimate.high:.3g})"
