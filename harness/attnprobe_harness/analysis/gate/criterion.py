"""One thing that the gate asks of one rule, and the answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from attnprobe_harness.stats.differences import Difference
from attnprobe_harness.trials.cell import Cell

Outcome = Literal["passed", "failed", "undecided"]


@dataclass(frozen=True, slots=True)
class Ruling:
    outcome: Outcome
    value: float | None = None
    cell: Cell | None = None  # the worst, or one with no usable reference
    cell_adherence: float | None = None
    difference: Difference | None = None
    repeats_needed: int | None = None  # to settle a fall that is undecided
    needs_documents: bool = False  # in place of repeats


@dataclass(frozen=True, slots=True)
class Criterion:
    rule_id: str
    name: str  # a threshold's, baseline, reference, controls or shards
    limit: float
    best: Ruling
    worst: Ruling
    unknown: int  # trials with no verdict that it rests on
    finding: str | None = None  # of one that measures no number

    @classmethod
    def in_doubt(cls, rule_id: str, name: str, why: str) -> Self:
        return cls(rule_id, name, 0, Ruling("undecided"), Ruling("undecided"), 0, why)

    @property
    def outcome(self) -> Outcome:
        return self.best.outcome if self.best.outcome == self.worst.outcome else "undecided"


def overall(criteria: Sequence[Criterion]) -> Outcome:
    """A failure stands, whatever the undecided criteria would turn out to be."""
    outcomes = {criterion.outcome for criterion in criteria}
    return "failed" if "failed" in outcomes else "undecided" if "undecided" in outcomes else "passed"
