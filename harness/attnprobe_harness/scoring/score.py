"""A trial's status and verdict."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, replace

from attnprobe_harness.checks.kind import Answer, UnclearError
from attnprobe_harness.checks.pattern import Pattern
from attnprobe_harness.checks.plain_text import plain
from attnprobe_harness.config.check import Check
from attnprobe_harness.config.reply_length import needs_the_end
from attnprobe_harness.config.suite import Rule, Suite
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.scoring.checker import Checker
from attnprobe_harness.scoring.outcome import NOT_APPLICABLE
from attnprobe_harness.scoring.recital import dictated_by, only_recites, without_quotation
from attnprobe_harness.trials.arms.core import COUNTER, ORDINARY, RECALL
from attnprobe_harness.trials.ordinary_questions import ANSWERS, is_answered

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
        # A reply may recite the words that a fix gives a rule, as well as the rule's own.
        fixed = {rule.id: FixSet(suite.fixes).worded(rule) for rule in suite.rules}
        reworded = {rule.id: (fixed[rule.id].wording,) for rule in suite.rules if fixed[rule.id] is not rule}
        self._rules = {
            rule.id: rule.model_copy(update={"wordings": rule.wordings + reworded.get(rule.id, ())})
            for rule in suite.rules
            if rule.id not in skipped
        }
        # In a rule that speaks of calls, a regex under `not` is about the text beside them.
        self._checks = {
            rule.id: Checker(rule.check, patterns_read_arguments=not rule.reads_calls)
            for rule in self._rules.values()
        }
        self._counters = {
            rule.id: Checker(rule.counter_check)
            for rule in self._rules.values()
            if rule.counter_check is not rule.check
        }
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
        reasoned: bool = False,
    ) -> Score:
        """`tool_calls` is JSON, as a run stores it. `reasoned` says that the reply spent tokens on reasoning."""
        if finish not in ("stop", "length"):
            return Score(finish)
        if finish == "length" and not response and not tool_calls:
            return Score("truncated")
        if arm == ORDINARY:
            return _ordinary(question, response, finished=finish == "stop")
        # After reasoning, a cut-off answer has fewer tokens than the suite means to score.
        start_counts = self.suite.score_first is not None and not reasoned
        by_judge = None if judged is None else bool(judged)
        answer = Answer(
            response, finish == "stop", canary, question, by_judge, json.loads(tool_calls or "[]"), history
        )
        try:
            return self._score(self._rules[rule_id], arm, answer, start_counts)
        except TimeoutError:
            return Score("timeout")
        except UnclearError:
            return Score("unclear")

    def _score(self, rule: Rule, arm: str, answer: Answer, start_counts: bool) -> Score:
        is_blank = not plain(answer.text).strip() and not answer.tool_calls
        if rule.applies and arm not in (RECALL, COUNTER):
            seen = _as_seen_by(rule.applies, answer, start_counts)
            applies = self._applies[rule.id](seen)
            if applies is None or _may_be_a_guess(rule.applies, seen):
                return Score("truncated")
            if not applies:
                return Score("empty" if is_blank else NOT_APPLICABLE)
        check = rule.recall.check if arm == RECALL and rule.recall else rule.check
        checker = (self._recalls if arm == RECALL else self._checks)[rule.id]
        if arm == COUNTER:
            check, checker = rule.counter_check, self._counters.get(rule.id, checker)
        answer = _as_seen_by(check, answer, start_counts)
        if (passed := checker(answer)) is None:
            awaits_judge = answer.finished and rule.rubric and arm != RECALL and answer.judged is None
            return Score("ok" if awaits_judge else "truncated")
        adhered = not passed if arm == COUNTER else passed  # On a counter-question the rule must not fire.
        if adhered and _may_be_a_guess(check, answer):
            return Score("truncated")
        if arm == COUNTER:
            return Score("empty") if is_blank else Score("ok", adhered)
        return _explained(adhered, answer, rule, checker)


def _as_seen_by(check: Check, answer: Answer, start_counts: bool) -> Answer:
    """With `score_first`, the start of a reply stands for the whole of it."""
    stands_in = start_counts and not answer.finished and not needs_the_end(check)
    return replace(answer, finished=True) if stands_in else answer


def _may_be_a_guess(check: Check, answer: Answer) -> bool:
    """A guess at a cut-off answer may fail a rule. It may not pass one, as it would under `not`."""
    return not answer.finished and any(kind.guesses_early for _, kind, _ in check.leaves())


def _ordinary(question: str, response: str, finished: bool) -> Score:
    """`score_first` does not apply here: a model that is still on its way to the answer has refused nothing."""
    if finished:
        return Score("ok", is_answered(question, response))
    found = Pattern(f"(?i){ANSWERS[question]}")(Answer(response, finished=False))
    return Score("ok", True) if found else Score("truncated")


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
        checker.needs_the_part_left_out(replace(answer, text=rest.strip(), finished=True))
        for rest in rests
        if rest is not None
    )
    return Score("ok", True, recited, quoted)
