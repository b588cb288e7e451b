"""A trial's status and verdict."""

from __future__ import annotations

import re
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
    def __init__(self, suite: Suite) -> None:
        self._texts = {rule.id: rule.text for rule in suite.rules}
        self._checks = {rule.id: Checker(rule.check) for rule in suite.rules}
        self._recalls = {rule.id: Checker(rule.recall.check) for rule in suite.rules if rule.recall}

    def __call__(
        self, rule_id: str, arm: str, canary: str, question: str, finish: str, response: str
    ) -> Score:
        if finish not in ("stop", "length"):
            return Score(finish)
        if finish == "length" and not response:
            return Score("truncated")
        checker = (self._recalls if arm == "recall" else self._checks)[rule_id]
        adhered = checker(Answer(response, finish == "stop", canary, question))
        if adhered is None:
            return Score("truncated")
        return Score("ok", adhered, _recites(response, self._texts[rule_id].replace(CANARY, canary)))


def _recites(answer: str, rule: str) -> bool:
    said, told = (" ".join(re.findall(r"\w+", text.casefold())) for text in (answer, rule))
    if not said or not told:
        return False
    cut_short = told.startswith(said) and len(said) >= RECITAL_SHARE * len(told)
    return cut_short or said.count(told) * len(told) >= RECITAL_SHARE * len(said)
