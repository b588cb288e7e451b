"""What `explain` did to a rule, in the terminal."""

from collections.abc import Iterator

from rich.console import RenderableType

from attnprobe_harness.explain.effects import Effect
from attnprobe_harness.explain.explanation import Explanation
from attnprobe_harness.explain.verdict import DILUTION
from attnprobe_harness.report.labels import mass_label, rate_label
from attnprobe_harness.report.terminal.tables import column_table, line, note, rate_bar
from attnprobe_harness.report.words.explain_labels import scope_line, what_was_done
from attnprobe_harness.store.meta import RunMeta


def explanation_evidence(explanation: Explanation, meta: RunMeta) -> Iterator[RenderableType]:
    if scope := scope_line(explanation, meta):
        yield from (line(scope), "", column_table(what_was_done(explanation), prose="What we did"), "")
    if any(point.bias for point in explanation.dose_response):
        yield line("We also pushed attention to the rule by fixed amounts, called biases:")
        yield from (column_table(_dose_columns(explanation.dose_response)), "")
    if not scope or explanation.found.verdict != DILUTION:  # otherwise it only repeats the table
        yield line(explanation.found.rationale)
    if explanation.cause_grounds:
        yield line(" ".join(explanation.cause_grounds))
    yield from map(note, explanation.cautions)
    yield line(
        f"In summary.json, the verdict is '{explanation.found.verdict}' and the cause '{explanation.cause.name}'."
    )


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
        "degenerate": [rate_label(dose.degenerate) if dose.degenerate else "" for dose in doses],
        "P(expect)": ["" if d.expect_probability is None else f"{d.expect_probability:.3f}" for d in doses],
        "rule's mass": [mass_label(dose.attention_mass) for dose in doses],
    }
