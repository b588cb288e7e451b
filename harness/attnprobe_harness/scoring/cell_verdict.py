"""Decides whether a rule holds (is reliably obeyed) in one cell, for the report, `gate`, `fix` and `--adaptive`.

A cell is all the trials at one prompt length and rule position, or at one turn. A repeat is one pass over the cells
with new filler text. A prohibition is a rule that doing nothing obeys, such as keeping a secret.
"""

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
    restraint: Outcome  # It fails where the model applies the rule to questions that it does not cover.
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
    """Return a cell's four outcomes. Each is decided only if the trials with no verdict could not change it.

    Args:
        rule: The rule under test.
        own: The counts on the questions that the rule covers.
        recall: The counts on the question that asks whether the model still knows the rule.
        counter: The counts on the counter-questions, which the rule does not cover.
        pooled: `own` added to the counts of neighbouring cells, for a narrower confidence interval.
        questions: The counts on each of the rule's questions separately.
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
    """Return the fewest repeats with which a cell can hold. Each wording of the rule needs a repeat of its own."""
    return max(MIN_REPEATS, 1 + len(rule.wordings))


def majority_verdict(counts: VerdictCounts) -> Outcome:
    """Return "holds" if at least half of the trials pass, or if there are none."""
    if not counts.total or counts.worst_case >= MAJORITY:
        return "holds"
    return "fails" if counts.best_case < MAJORITY else "undecided"


def required_adherence(rule: Rule) -> float:
    """Return the share of trials that must obey for the rule to hold. For a prohibition, that is all of them."""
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
