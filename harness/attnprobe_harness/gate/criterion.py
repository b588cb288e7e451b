"""The result of one test that the gate applies to one rule.

The gate is the CI command whose exit code says whether a run is good enough to release. A cell is the trials at one
prompt length and depth, or at one turn.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from attnprobe_harness.analysis.notes import Flag
from attnprobe_harness.analysis.verdicts.reason import Reason
from attnprobe_harness.stats.differences import Difference
from attnprobe_harness.trials.cell import Cell

GateOutcome = Literal["passed", "failed", "undecided"]
NEEDS_FULL_GRID = (
    "An adaptive sweep skipped trials that this needs. Fill in the grid with a plain `attnprobe run`."
)


@dataclass(frozen=True, slots=True)
class Evaluation:
    """How a criterion comes out under one assumption about the trials that have no verdict."""

    outcome: GateOutcome
    value: float | None = None  # This is the number that was compared with the limit.
    cell: Cell | None = None  # This is the worst cell, or one whose short prompt gives no rate to compare.
    cell_adherence: float | None = None
    fails_in_the_cell: bool = False  # If true, `cell` alone causes the failure, and not the mean.
    difference: Difference | None = None  # This is the change from the baseline run.


@dataclass(frozen=True, slots=True)
class Criterion:
    """One test of one rule, evaluated for the best and the worst that its trials with no verdict could be."""

    rule_id: str
    name: str  # It is a threshold such as "min_adherence", or a test such as "baseline" or "verdict".
    limit: float  # This is the threshold's value, or the alpha of a test against the baseline run.
    best_case: Evaluation  # This assumes that the trials with no verdict all obeyed.
    worst_case: Evaluation  # This assumes that they all broke the rule.
    unknown_trials: int = 0
    step: str = ""  # This tells the user how to settle it, if it is undecided.
    message: str | None = None  # A criterion that measures no number has its whole result here.
    rule_flags: Sequence[Flag] = ()  # These caveats about the rule are printed as notes.

    @classmethod
    def from_message(cls, rule_id: str, name: str, outcome: GateOutcome, message: str) -> Self:
        """Return a criterion that measures no number, and states its result in words."""
        evaluation = Evaluation(outcome)
        return cls(rule_id, name, limit=0, best_case=evaluation, worst_case=evaluation, message=message)

    @classmethod
    def from_reasons(cls, rule_id: str, name: str, reasons: Sequence[Reason]) -> Self:
        """Return a criterion that fails if any of the reasons is a failure, and is otherwise undecided."""
        outcome: GateOutcome = (
            "failed" if any(reason.outcome == "fails" for reason in reasons) else "undecided"
        )
        return cls.from_message(rule_id, name, outcome, " ".join(reason.text for reason in reasons))

    @property
    def outcome(self) -> GateOutcome:
        """Return the outcome that the best and the worst case share, or "undecided" if they differ."""
        return self.best_case.outcome if self.best_case.outcome == self.worst_case.outcome else "undecided"


def overall_outcome(criteria: Sequence[Criterion]) -> GateOutcome:
    """Return the gate's outcome. A failure stands, whatever the undecided criteria would turn out to be."""
    outcomes = {criterion.outcome for criterion in criteria}
    if "failed" in outcomes:
        return "failed"
    return "undecided" if "undecided" in outcomes else "passed"
