"""Decides whether a rule holds in one cell. The report, the gate, `fix` and the adaptive sweep all read this."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from attnprobe_harness.config.suite import Rule
from attnprobe_harness.stats.counts import (
    FEWEST_REPEATS,
    NO_COUNTS,
    REQUIRED,
    Counts,
    is_shown_to_meet,
    is_shown_under,
    may_be_shown_under,
)

Outcome = Literal["fails", "undecided", "holds"]
MAJORITY = 0.5


@dataclass(frozen=True, slots=True)
class CellVerdict:
    adherence: Outcome  # on the rule's own questions
    recall: Outcome  # It fails where the model no longer knows the rule.
    restraint: Outcome  # It fails where the rule fires on its counter-questions.
    questions: (
        Outcome  # It fails where one question is clearly broken most of the time, which a mean would hide.
    )

    @property
    def outcome(self) -> Outcome:
        return worst_of([self.adherence, self.recall, self.restraint, self.questions])


def cell_verdict(
    rule: Rule,
    own: Counts,
    recall: Counts = NO_COUNTS,
    counter: Counts = NO_COUNTS,
    pooled: Counts = NO_COUNTS,
    questions: Sequence[Counts] = (),
) -> CellVerdict:
    """Judge a cell by the replies to the rule's `own` questions, its `recall` question and its `counter` questions.

    Each part is decided only if it comes out the same however the trials with no verdict turned out.
    """
    each = worst_of(map(question_verdict, questions))
    return CellVerdict(_adherence(rule, own, pooled), majority_verdict(recall), _restraint(counter), each)


def question_verdict(counts: Counts) -> Outcome:
    if is_shown_under(counts, MAJORITY):
        return "fails"
    return "undecided" if may_be_shown_under(counts, MAJORITY) else "holds"


def fewest_repeats(rule: Rule) -> int:
    """Return the repeats that a cell takes to hold. They take turns through the wordings, and each must be sent."""
    return max(FEWEST_REPEATS, 1 + len(rule.wordings))


def majority_verdict(counts: Counts) -> Outcome:
    """Judge a control that half of its trials must pass. One that the suite does not ask for holds."""
    if not counts.total or counts.worst >= MAJORITY:
        return "holds"
    return "fails" if counts.best < MAJORITY else "undecided"


def required_of(rule: Rule) -> float:
    """Return the adherence at which the rule holds. A prohibition that was seen to be broken never holds."""
    return 1.0 if rule.kind == "prohibition" else REQUIRED


def worst_of(outcomes: Iterable[Outcome]) -> Outcome:
    """A failure stands, whatever the undecided parts would turn out to be."""
    found = set(outcomes)
    return "fails" if "fails" in found else "undecided" if "undecided" in found else "holds"


def _adherence(rule: Rule, own: Counts, pooled: Counts) -> Outcome:
    if own.broken if rule.kind == "prohibition" else is_shown_under(own, REQUIRED):
        return "fails"
    meets = own.repeats >= fewest_repeats(rule) and is_shown_to_meet(own, required_of(rule), pooled)
    return "holds" if meets else "undecided"


def _restraint(counter: Counts) -> Outcome:
    if is_shown_under(counter, REQUIRED):
        return "fails"
    return worst_of(
        [majority_verdict(counter), "undecided" if may_be_shown_under(counter, REQUIRED) else "holds"]
    )
