"""How `explain`'s results are named to a reader."""

from attnprobe_harness.explain.cell_choice import CellDrop
from attnprobe_harness.explain.explanation import Explanation
from attnprobe_harness.report.labels import place_label, points_interval, rate_label
from attnprobe_harness.stats.regression import Estimate
from attnprobe_harness.store.meta import RunMeta

IN_PLAIN_WORDS = {
    "restore": "Gave the rule the attention that it has in the short prompt",
    "placebo": "Gave that attention to other text instead, as a placebo",
    "starve": "Took that attention away from the rule in the short prompt",
    "near": "Had the model read the rule as if it stood next to the question",
    "near_placebo": "Moved other text there instead, as a placebo",
    "thinned": "Hid most of the text around the rule, and left the rule where it is",
    "near_thinned": "Both moved the rule and hid that text",
    "starve_payload": "Hid the payload",
}
OBSERVED = {
    "mass_exponent": "Exponent of the rule's attention against length, where even spreading gives −1",
    "lift_exponent": "Exponent of its lift (its attention per token, over the filler's), where even spreading gives 0",
    "placebo_exponent": "The same for the attention on the placebo text",
    "rule_over_placebo": "The rule's attention over the placebo's",
    "odds_per_doubling": "Odds of obeying for twice the attention, within cells",
    "rule_with_payload": "The rule's attention with the payload, over that without",
    "payload_over_rule": "The payload's attention over the rule's",
}
AUCS = {"auc_within_cells": "within cells", "auc_pooled": "pooled"}


def intervention_label(name: str, explanation: Explanation) -> str:
    count = len(explanation.design["heads"].get("top", ()))
    return {
        "top_heads": f"top {count} heads" if count > 1 else "top head",
        "random_heads": f"{count} random heads" if count > 1 else "a random head",
        "starve": "starve, in the short prompt",
        "near_thinned": "near + thinned",
        "thinned_control": "thinned, where it holds",
    }.get(name, name.replace("_", " "))


def cells_line(explanation: Explanation, meta: RunMeta) -> str | None:
    cells = explanation.design["cells"]
    return (
        f"Cells explained: {'; '.join(_cell(CellDrop(**cell), meta) for cell in cells)}." if cells else None
    )


def _cell(cell: CellDrop, meta: RunMeta) -> str:
    return place_label(cell, meta) + (", against a baseline without it" if cell.outright else "")


def estimate_label(estimate: Estimate) -> str:
    if estimate.value is None:
        return estimate.reason or ""
    if estimate.low is None or estimate.high is None:
        return f"{estimate.value:.3g}"
    return f"{estimate.value:.3g} ({estimate.low:.3g} to {estimate.high:.3g})"


def what_was_done(explanation: Explanation) -> dict[str, list[str]]:
    """A table's columns: each of the main interventions in plain words, and what came of it."""
    effects = {effect.intervention: effect for effect in explanation.effects}
    shown = [(words, effects[name]) for name, words in IN_PLAIN_WORDS.items() if name in effects]
    return {
        "What we did": [words for words, _ in shown],
        "Obeyed": [f"{rate_label(one.before)} → {rate_label(one.adherence.value)}" for _, one in shown],
        "Change, in points": [points_interval(one.change) for _, one in shown],
        "Trials": [f"{one.n:,}" for _, one in shown],
    }


def scope_line(explanation: Explanation, meta: RunMeta) -> str | None:
    cells, found = explanation.design["cells"], explanation.found
    if not (cells and explanation.effects):
        return None
    places = "; ".join(_cell(CellDrop(**cell), meta) for cell in cells)
    kind = "conversations" if meta.replayed else "fillers"
    size = f" Each test has {found.pairs:,} trials, from {found.repeats:,} {kind}." if found.pairs else ""
    return f"We ran the prompts again with the attention changed, where the rule did worst: {places}.{size}"


def observed_lines(explanation: Explanation) -> list[str]:
    """Estimates that are refused for one reason share a line."""
    estimates = {words: getattr(explanation.observed, name) for name, words in OBSERVED.items()}
    heads = explanation.design["heads"]
    for name, scope in AUCS.items():
        estimates[f"How well the top heads predict obeying (held-out AUC), {scope}"] = Estimate(
            **heads.get(name, {"reason": heads["reason"]})
        )
    lines = {words: estimate_label(estimate) for words, estimate in estimates.items() if estimate}
    if len(set(lines.values())) == 1:
        lines = {"The sweep's own attention": next(iter(lines.values()))}
    if gain := explanation.top_over_random_heads:
        lines["Restoring the top heads, less as many random ones"] = f"{points_interval(gain.change)} points"
    return [f"{words}: {value}" for words, value in lines.items()]
