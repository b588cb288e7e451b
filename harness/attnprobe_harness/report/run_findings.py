"""The analysis of one run, computed once and shared by every form of the report."""

from dataclasses import dataclass
from typing import Self

from attnprobe_harness.analysis.coverage import Coverage
from attnprobe_harness.analysis.findings.cliffs import MIN_DROP
from attnprobe_harness.analysis.findings.rule import RuleFindings, run_findings
from attnprobe_harness.analysis.notes import is_current_fix
from attnprobe_harness.analysis.scorers import scored_by
from attnprobe_harness.explain.explanation import Explanation, explanations
from attnprobe_harness.fixes.result import FixResult
from attnprobe_harness.store.tables import RunTables


@dataclass(frozen=True, slots=True)
class RunFindings:
    """Everything that the terminal, the figures, the page and summary.json show about one run."""

    tables: RunTables  # These are the run's tables as they are stored.
    scorer: str  # Whose verdicts count: the rule's "check", the model's own report ("self") or a "judge".
    scored_tables: RunTables  # These are the same tables, with that scorer's verdicts in `adhered`.
    min_drop: float  # A change in adherence between neighbouring cells must be this large to be a cliff.
    rules: list[RuleFindings]
    explanations: list[Explanation]  # There is one for each rule that `attnprobe explain` has tested.

    @classmethod
    def of(cls, tables: RunTables, scorer: str = "check", min_drop: float = MIN_DROP) -> Self:
        """Analyse a run's tables, using the verdicts of `scorer`."""
        scored_tables = scored_by(tables, scorer)
        return cls(
            tables=tables,
            scorer=scorer,
            scored_tables=scored_tables,
            min_drop=min_drop,
            rules=run_findings(scored_tables, min_drop),
            explanations=explanations(tables),
        )

    @property
    def coverage(self) -> Coverage | None:
        """Return the state of each policy of the system prompt, or None if no rule quotes it."""
        prompt = self.tables.quoted_prompt()
        outcomes = {rule.rule_id: rule.verdict.outcome for rule in self.rules}
        return Coverage.of(prompt, outcomes) if prompt else None

    @property
    def fix(self) -> FixResult | None:
        """Return the result of `attnprobe fix`, or None if it never ran or the run has changed since."""
        return self.tables.fix if is_current_fix(self.tables) else None
