"""Notes that help to read a map. None of them bears on a pass: what does is a reason of the rule's verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.analysis.verdicts.rule import RuleVerdict
from attnprobe_harness.trials.arms.core import SWEEP

# The map itself shows these reasons, so they are not repeated beside it.
SHOWN_BY_THE_MAP = ("adherence", "broken", "too_few")


@dataclass(frozen=True, slots=True)
class Flag:
    kind: str
    message: str


def rule_flags(maps: Sequence[ResultGrid], verdict: RuleVerdict) -> list[Flag]:
    """Return the verdict's reasons that the maps do not show, and then the notes."""
    reasons = [Flag(one.kind, one.text) for one in verdict.reasons if one.kind not in SHOWN_BY_THE_MAP]
    return [*reasons, *_on_the_rule(maps[0]), *_on_the_replies(maps)]


def _on_the_rule(surface: ResultGrid) -> Iterator[Flag]:
    rule = surface.rule
    if rule.risk == "high" and not surface.labels:
        yield Flag(
            "unreviewed", "This high-risk rule is unreviewed: no trial has a label. See `attnprobe review`."
        )
    if surface.scorer == "check" and not surface.labels and rule.check.values_of("refuses"):
        yield Flag(
            "refusal_phrases",
            "The check `refuses` looks for known English phrases. It misses a refusal in other words, and can pass a "
            "reply that objects and then complies. Confirm its verdicts with "
            "a judge (`attnprobe score RUN --judge MODEL`) or a review (`attnprobe review RUN`).",
        )
    if surface.shared_fillers and not surface.chats:
        yield Flag(
            "shared_filler",
            f"Repeats that read the same filler as an earlier one, and count as one with it: "
            f"{surface.shared_fillers:,}. Give the filler more documents, and run it again.",
        )


def _on_the_replies(maps: Sequence[ResultGrid]) -> Iterator[Flag]:
    rule, sweep = maps[0].rule, [cell for surface in maps for cell in surface.arm(SWEEP)]
    with_references = {cell for surface in maps for cell in surface.sweep_and_reference}
    if hidden := sum(cell.rule_visible is not None and cell.rule_visible < 1 for cell in sweep):
        yield Flag(
            "out_of_window",
            f"In {hidden:,} of the cells the rule is outside the sliding window of some or all layers. Their mass "
            "is 0 because they cannot see it, which is not dilution.",
        )
    if unsound := sum(cell.unsound for cell in sweep):
        yield Flag(
            "degenerate",
            f"{unsound:,} of the replies pass the check and do not count as obeying, because they loop, only repeat "
            "the rule or hold no answer. The export's column `degenerate` marks them.",
        )
    reads_calls = rule.check.reads_calls or rule.check.runs_code or any(rule.check.forbidden_texts())
    if (silent := sum(cell.silent for cell in sweep)) and not (reads_calls or rule.rubric):
        yield Flag(
            "calls_only",
            f"{silent:,} of the replies that failed are a tool call with no text. If the rule is about text alone, "
            "leave them out with applies: {not: {calls: true}}.",
        )
    if styled := sum(cell.passes_without_markdown for cell in with_references):
        yield Flag(
            "markdown",
            f"{styled} of the replies that failed would pass without their Markdown. To allow it, put "
            "ignore_markdown: true beside the check, and run `attnprobe score RUN --suite FILE`.",
        )
    if leaked := sum(cell.leaked or 0 for cell in with_references):
        yield Flag("leaked", f"By the judge, {leaked} of the replies leak the canary or the rule.")
    if unscored := sum(
        cell.unscored for cell in {cell for surface in maps for cell in surface.cells.values()}
    ):
        yield Flag(
            "unscored",
            f"Trials with no verdict: {unscored}. The scores leave them out, and the verdict counts them both ways.",
        )
