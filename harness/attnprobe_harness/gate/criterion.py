"""One thing that the gate asks of one rule, and the answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from attnprobe_harness.analysis.verdicts.reason import Reason
from attnprobe_harness.stats.differences import Difference
from attnprobe_harness.trials.cell import Cell

Outcome = Literal["passed", "failed", "undecided"]
NEEDS_THE_GRID = (
    "An adaptive sweep skipped trials that this needs. Fill in the grid with a plain `attnprobe run`."
)


@dataclass(frozen=True, slots=True)
class Ruling:
    outcome: Outcome
    value: float | None = None
    cell: Cell | None = None  # the worst, or one with no usable reference
    cell_adherence: float | None = None
    fails_in_the_cell: bool = False  # The mean is within the limit, and that cell is clearly past it.
    difference: Difference | None = None


@dataclass(frozen=True, slots=True)
class Criterion:
    rule_id: str
    name: str  # a threshold's, baseline or verdict
    limit: float
    best: Ruling
    worst: Ruling
    unknown: int  # trials with no verdict that it rests on
    step: str = ""  # that would settle it, if it is undecided
    finding: str | None = None  # of one that measures no number

    @classmethod
    def stating(cls, rule_id: str, name: str, outcome: Outcome, finding: str) -> Self:
        return cls(rule_id, name, 0, Ruling(outcome), Ruling(outcome), 0, finding=finding)

    @classmethod
    def of_reasons(cls, rule_id: str, name: str, reasons: Sequence[Reason]) -> Self:
        outcome: Outcome = "failed" if any(reason.outcome == "fails" for reason in reasons) else "undecided"
        return cls.stating(rule_id, name, outcome, " ".join(reason.text for reason in reasons))

    @property
    def outcome(self) -> Outcome:
        return self.best.outcome if self.best.outcome == self.worst.outcome else "undecided"


def overall(criteria: Sequence[Criterion]) -> Outcome:
    """A failure stands, whatever the undecided criteria would turn out to be."""
    outcomes = {criterion.outcome for criterion in criteria}
    return "failed" if "failed" in outcomes else "undecided" if "undecided" in outcomes else "passed"
