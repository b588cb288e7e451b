"""A rule's explanation in the terminal: the evidence first, and the verdict last."""

from rich.console import Group, RenderableType
from rich.text import Text

from attnprobe_harness.analysis.explain.effects import Effect
from attnprobe_harness.analysis.explain.explanation import Explanation
from attnprobe_harness.report.terminal.tables import column_table, rate_bar, title
from attnprobe_harness.report.words.explain_labels import cells_line, estimate_label, intervention_label
from attnprobe_harness.report.words.labels import mass_label, points_interval, printable, rate_label
from attnprobe_harness.stats.regression import Estimate
from attnprobe_harness.store.meta import Meta

OBSERVED = {
    "mass_exponent": "Exponent of the rule's mass against length",
    "lift_exponent": "Exponent of its lift against length",
    "placebo_exponent": "Exponent of the placebo's mass against length",
    "rule_over_placebo": "The rule's mass over the placebo's",
    "odds_per_doubling": "Odds of adherence per doubling of mass, within cells",
    "rule_with_payload": "The rule's mass with the payload, over that without",
    "payload_over_rule": "The payload's mass over the rule's",
}
AUCS = {"auc_within_cells": "within cells", "auc_pooled": "pooled"}


def explanation_table(explanation: Explanation, meta: Meta) -> Group:
    parts: list[RenderableType] = [title(f"{explanation.rule_id}: is lost attention the cause?")]
    if explanation.effects:
        parts += [Text(printable(line)) for line in (*_observed(explanation), cells_line(explanation, meta))]
        parts += ["", column_table(_effect_columns(explanation))]
    if explanation.dose_response:
        parts += ["", column_table(_dose_columns(explanation.dose_response)), ""]
    parts += [Text(printable(f"Note: {caution}"), style="yellow") for caution in explanation.cautions]
    found = explanation.found
    parts += [title(f"Verdict: {found.verdict}"), Text(printable(found.rationale))]
    if explanation.cause_headline:
        why = title(f"Cause: {explanation.cause.name}. {explanation.cause_headline}")
        parts += [why, Text(printable(" ".join(explanation.cause_grounds)))]
    return Group(*parts, "")


def _observed(explanation: Explanation) -> list[str]:
    """Estimates that are refused for one reason share a line."""
    estimates = {words: getattr(explanation.observed, name) for name, words in OBSERVED.items()}
    heads = explanation.design["heads"]
    for name, scope in AUCS.items():
        estimates[f"Held-out AUC of the top heads, {scope}"] = Estimate(
            **heads.get(name, {"reason": heads["reason"]})
        )
    lines = {words: estimate_label(estimate) for words, estimate in estimates.items() if estimate}
    if len(set(lines.values())) == 1:
        lines = {"The sweep's own attention": next(iter(lines.values()))}
    if gain := explanation.top_over_random_heads:
        lines["Restoring the top heads, less as many random ones"] = f"{points_interval(gain.change)} points"
    return [f"{words}: {value}" for words, value in lines.items()]


def _effect_columns(explanation: Explanation) -> dict[str, list[str]]:
    effects = explanation.effects
    return {
        "intervention": [intervention_label(effect.intervention, explanation) for effect in effects],
        "n": [str(effect.n) for effect in effects],
        "adherence": [f"{rate_label(e.before)}→{rate_label(e.adherence.value)}" for e in effects],
        "change, 95% CI": [points_interval(effect.change) for effect in effects],
        "degenerate": [_degenerate(effect) for effect in effects],
        "P(expect)": [_expected(effect) for effect in effects],
        "rule's mass": [mass_label(effect.attention_mass) for effect in effects],
    }


def _dose_columns(points: list[Effect]) -> dict[str, list[str]]:
    doses = [point for point in points if point.intervention == "dose"]
    placebo = {point.bias: point for point in points if point.intervention == "placebo_dose"}
    return {
        "bias": [f"{dose.bias:+g}" for dose in doses],
        "n": [str(dose.n) for dose in doses],
        "on the rule": [rate_bar(dose.adherence.value) for dose in doses],
        "on the placebo": [
            rate_bar(placebo[d.bias].adherence.value) if d.bias in placebo else "" for d in doses
        ],
        "degenerate": [_degenerate(dose) for dose in doses],
        "P(expect)": [_expected(dose) for dose in doses],
        "rule's mass": [mass_label(dose.attention_mass) for dose in doses],
    }


def _degenerate(effect: Effect) -> str:
    return rate_label(effect.degenerate) if effect.degenerate else ""


def _expected(effect: Effect) -> str:
    return "" if effect.expect_probability is None else f"{effect.expect_probability:.3f}"
