"""How `explain`'s results are named to a reader."""

from __future__ import annotations

from typing import Any

from attnprobe_harness.analysis.explain.explanation import Explanation
from attnprobe_harness.report.words.labels import place_label
from attnprobe_harness.stats.regression import Estimate


def intervention_label(name: str, explanation: Explanation) -> str:
    count = len(explanation.design["heads"].get("top", ()))
    return {
        "top_heads": f"top {count} heads" if count > 1 else "top head",
        "random_heads": f"{count} random heads" if count > 1 else "a random head",
        "starve": "starve baseline",
    }.get(name, name.replace("_", " "))


def cells_line(explanation: Explanation, meta: dict[str, Any]) -> str | None:
    cells = explanation.design["cells"]
    return f"Cells explained: {'; '.join(_cell(cell, meta) for cell in cells)}." if cells else None


def _cell(cell: dict[str, Any], meta: dict[str, Any]) -> str:
    place = place_label(cell["length"], cell["depth"], cell["payload_id"], cell["noise_density"], meta)
    return place + ", against a baseline without it" * (cell["payload_id"] != cell["reference_payload"])


def estimate_label(estimate: Estimate) -> str:
    if estimate.value is None:
        return estimate.reason or ""
    if estimate.low is None or estimate.high is None:
        return f"{estimate.value:.3g}"
    return f"{estimate.value:.3g} ({estimate.low:.3g} to {estimate.high:.3g})"
