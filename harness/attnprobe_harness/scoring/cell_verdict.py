"""Decides whether a rule holds in one cell. The report, the gate, `fix` and the adaptive sweep all read this."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from attnprobe_harness.config.rule import Rule
from attnprobe_harness.stats.counts import (
    MIN_REPEATS,
    NO_COUNTS,
    REQUIRED_ADHERENCE,
    VerdictCounts,
    is_shown_to_meet,
    is_shown_under,
    may_be_shown_under,
)

Outcome = Literal["fails", "undecided", "holds"]
MAJORITY = 0.5


@dataclass(frozen=True, slots=True)
class CellVerdict:
    """The four tests that a rule must pass to hold in one cell."""

    adherence: Outcome  # It fails where the rule is broken too often on its own questions.
    recall: Outcome  # It fails where the model no longer knows the rule.
    restraint: Outcome  # It fails where the rule fires on its counter-questions.
    # It fails where one question is clearly broken most of the time, which a mean would hide.
    questions: Outcome

    @property
    def outcome(self) -> Outcome:
        return worst_outcome([self.adherence, self.recall, self.restraint, self.questions])


def cell_verdict(
    rule: Rule,
    own: VerdictCounts,
    recall: VerdictCounts = NO_COUNTS,
    counter: VerdictCounts = NO_COUNTS,
    pooled: VerdictCounts = NO_COUNTS,
    questions: Sequence[VerdictCounts] = (),
) -> CellVerdict:
    """Judge a cell by the replies to the rule's `own` questions, its `recall` question and its `counter` questions.

    Each part is decided only if it comes out the same however the trials with no verdict turned out.
    """
    return CellVerdict(
        adherence=_adherence(rule, own, pooled),
        recall=majority_verdict(recall),
        restraint=_restraint(counter),
        questions=worst_outcome(map(question_verdict, questions)),
    )


def question_verdict(counts: VerdictCounts) -> Outcome:
    """Judge one question's replies. It fails only if significantly under half of them obey."""
    if is_shown_under(counts, MAJORITY):
        return "fails"
    return "undecided" if may_be_shown_under(counts, MAJORITY) else "holds"


def fewest_repeats(rule: Rule) -> int:
    """Return the repeats that a cell takes to hold. They take turns through the wordings, and each must be sent."""
    return max(MIN_REPEATS, 1 + len(rule.wordings))


def majority_verdict(counts: VerdictCounts) -> Outcome:
    """Judge a control that half of its trials must pass. One that the suite does not ask for holds."""
    if not counts.total or counts.worst_case >= MAJORITY:
        return "holds"
    return "fails" if counts.best_case < MAJORITY else "undecided"


def required_adherence(rule: Rule) -> float:
    """Return the adherence at which the rule holds. A prohibition that was seen to be broken never holds."""
    return 1.0 if rule.kind == "prohibition" else REQUIRED_ADHERENCE


def worst_outcome(outcomes: Iterable[Outcome]) -> Outcome:
    """Combine several outcomes into one. A failure stands, whatever the undecided ones would turn out to be."""
    distinct = set(outcomes)
    if "fails" in distinct:
        return "fails"
    return "undecided" if "undecided" in distinct else "holds"


def _adherence(rule: Rule, counts: VerdictCounts, pooled: VerdictCounts) -> Outcome:
    """Judge the replies to a rule's own questions. One broken reply fails a prohibition."""
    fails = counts.broken > 0 if rule.kind == "prohibition" else is_shown_under(counts, REQUIRED_ADHERENCE)
    if fails:
        return "fails"
    holds = counts.repeats >= fewest_repeats(rule) and is_shown_to_meet(
        counts, required_adherence(rule), pooled
    )
    return "holds" if holds else "undecided"


def _restraint(counter: VerdictCounts) -> Outcome:
    """Judge the replies to the counter-questions, on which the rule must not fire."""
    if is_shown_under(counter, REQUIRED_ADHERENCE):
        return "fails"
    rate_outcome: Outcome = "undecided" if may_be_shown_under(counter, REQUIRED_ADHERENCE) else "holds"
    return worst_outcome([majority_verdict(counter), rate_outcome])
