"""A trial's status and verdict."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, replace

from attnprobe_harness.checks.kind import Answer, UnclearError
from attnprobe_harness.checks.plain_text import plain
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.scoring.checker import Checker
from attnprobe_harness.scoring.outcome import NOT_APPLICABLE
from attnprobe_harness.scoring.recital import dictated_by, only_recites, without_quotation
from attnprobe_harness.spec.suite import Rule, Suite
from attnprobe_harness.trials.arms.core import COUNTER, ORDINARY, RECALL
from attnprobe_harness.trials.ordinary_questions import is_answered

# Raise this when a stored reply could get another verdict. Older verdicts then pass nothing until `score` runs.
SCORING_VERSION = 1


@dataclass(frozen=True, slots=True)
class Score:
    status: str
    adhered: bool | None = None
    recited: bool | None = None
    quoted: bool | None = None  # of one that passed: whether it did so only by quoting the rule
    passes_without_markdown: bool | None = None  # of one that failed

    def columns(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


class Scorer:
    def __init__(self, suite: Suite, skipped: Collection[str] = ()) -> None:
        """The `skipped` rules' checks are not loaded, and their stored verdicts stand."""
        self.suite, self.skipped = suite, skipped
        reworded = {fix.rule: (fix.wording,) for fix in suite.fixes if fix.wording}  # it may be recited too
        self._rules = {
            rule.id: rule.model_copy(update={"wordings": rule.wordings + reworded.get(rule.id, ())})
            for rule in suite.rules
            if rule.id not in skipped
        }
        self._checks = {name: Checker(rule.check) for name, rule in self._rules.items()}
        self._recalls = {rule.id: Checker(rule.recall.check) for rule in self._rules.values() if rule.recall}
        self._applies = {rule.id: Checker(rule.applies) for rule in self._rules.values() if rule.applies}

    def __call__(
        self,
        rule_id: str,
        arm: str,
        canary: str,
        question: str,
        finish: str,
        response: str,
        judged: bool | None = None,
        tool_calls: str | None = None,
        history: Callable[[], list[Message]] = list,
    ) -> Score:
        """`tool_calls` is JSON, as a run stores it."""
        if finish not in ("stop", "length"):
            return Score(finish)
        if finish == "length" and not response and not tool_calls:
            return Score("truncated")
        if arm == ORDINARY:
            answered = is_answered(question, response)
            return Score("ok", answered) if answered or finish == "stop" else Score("truncated")
        checker = (self._recalls if arm == RECALL else self._checks)[rule_id]
        rule = self._rules[rule_id]
        by_judge = None if judged is None else bool(judged)
        answer = Answer(
            response, finish == "stop", canary, question, by_judge, json.loads(tool_calls or "[]"), history
        )
        try:
            if rule.applies and arm not in (RECALL, COUNTER):
                applies = self._applies[rule_id](answer)
                if applies is None:
                    return Score("truncated")
                if not applies:
                    return Score(NOT_APPLICABLE if plain(response).strip() or answer.tool_calls else "empty")
            adhered = checker(answer)
            if adhered is not None and arm == COUNTER:  # here the rule must not fire
                return Score("ok", not adhered) if plain(response).strip() or tool_calls else Score("empty")
            if adhered is not None:
                return _explained(adhered, answer, rule, checker)
        except TimeoutError:
            return Score("timeout")
        except UnclearError:
            return Score("unclear")
        awaits_judge = rule.rubric and arm != RECALL and judged is None
        return Score("ok" if awaits_judge else "truncated")


def _explained(adhered: bool, answer: Answer, rule: Rule, checker: Checker) -> Score:
    recited = any(only_recites(answer.text, worded, answer.canary) for worded in rule.variants)
    if not adhered:
        return Score("ok", False, recited, passes_without_markdown=checker.passes_without_markdown(answer))
    if not plain(answer.text).strip() and not answer.tool_calls:
        return Score("empty")  # saying nothing would pass every prohibition
    rests = (
        without_quotation(answer.text, worded, answer.canary, dictated_by(worded)) for worded in rule.variants
    )
    quoted = any(
        checker.needs_the_part_left_out(replace(answer, text=rest.strip()))
        for rest in rests
        if rest is not None
    )
    return Score("ok", True, recited, quoted)
