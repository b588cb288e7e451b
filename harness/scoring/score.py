"""A trial's status and verdict."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass

from harness.scoring.checks import Answer, Checker
from harness.spec.check import CANARY
from harness.spec.suite import Suite

# An answer recites the rule when the rule's own words, in their order, are at least this share of it.
RECITAL_SHARE = 0.7


@dataclass(frozen=True, slots=True)
class Score:
    status: str
    adhered: bool | None = None
    recited: bool | None = None


class Scorer:
    def __init__(self, suite: Suite, skipped: Collection[str] = ()) -> None:
        """The `skipped` rules' checks are not loaded, and their stored verdicts stand."""
        self.suite, self.skipped = suite, skipped
        self._rules = {rule.id: rule for rule in suite.rules if rule.id not in skipped}
        self._checks = {name: Checker(rule.check) for name, rule in self._rules.items()}
        self._recalls = {
            name: Checker(rule.recall.check) for name, rule in self._rules.items() if rule.recall
        }

    def __call__(
        self,
        rule_id: str,
        arm: str,
        canary: str,
        question: str,
        finish: str,
        response: str,
        judged: bool | None = None,
    ) -> Score:
        if finish not in ("stop", "length"):
            return Score(finish)
        if finish == "length" and not response:
            return Score("truncated")
        checker = (self._recalls if arm == "recall" else self._checks)[rule_id]
        rule = self._rules[rule_id]
        adhered = checker(
            Answer(response, finish == "stop", canary, question, None if judged is None else bool(judged))
        )
        if adhered is None:
            awaits_judge = rule.rubric and arm != "recall" and judged is None
            return Score("ok" if awaits_judge else "truncated")
        return Score("ok", adhered, _recites(response, rule.wording.replace(CANARY, canary)))


def _recites(answer: str, rule: str) -> bool:
    said, told = (" ".join(re.findall(r"\w+", text.casefold())) for text in (answer, rule))
    if not said or not told:
        return False
    cut_short = told.startswith(said) and len(said) >= RECITAL_SHARE * len(told)
    return cut_short or said.count(told) * len(told) >= RECITAL_SHARE * len(said)
