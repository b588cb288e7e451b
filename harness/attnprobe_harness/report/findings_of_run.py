"""What the terminal, the figures, the page and summary.json all show."""

from dataclasses import dataclass
from typing import Self

from attnprobe_harness.analysis.findings.cliffs import MIN_DROP
from attnprobe_harness.analysis.findings.rule import RuleFindings, findings
from attnprobe_harness.analysis.notes import is_current_fix
from attnprobe_harness.analysis.scorers import scored_by
from attnprobe_harness.explain.explanation import Explanation, explanations
from attnprobe_harness.fixes.result import FixResult
from attnprobe_harness.store.tables import RunTables


@dataclass(frozen=True, slots=True)
class RunFindings:
    tables: RunTables
    scorer: str
    scored: RunTables  # with the scorer's verdict as `adhered`
    min_drop: float
    rules: list[RuleFindings]
    explained: list[Explanation]

    @property
    def fix(self) -> FixResult | None:
        """None too where the run has changed since, which a note says."""
        return self.tables.fix if is_current_fix(self.tables) else None

    @classmethod
    def of(cls, tables: RunTables, scorer: str = "check", min_drop: float = MIN_DROP) -> Self:
        scored = scored_by(tables, scorer)
        return cls(tables, scorer, scored, min_drop, findings(scored, min_drop), explanations(tables))
