"""Scores one trial (a question to the model, and its parsed reply) by the check of the rule under test.

A trial's arm is its experimental condition. Most arms use the rule's own check. RECALL asks whether the model still
knows the rule, COUNTER asks something that the rule does not cover, and ORDINARY asks an easy unrelated question.
"""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cache, partial

from attnprobe_harness.checks.base import Answer, UnclearError
from attnprobe_harness.checks.pattern import RegexCheck
from attnprobe_harness.checks.text import normalize_text
from attnprobe_harness.config.check import Check, needs_the_end
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.scoring.checker import Checker
from attnprobe_harness.scoring.degenerate import only_recites, verbatim_text, without_quotation
from attnprobe_harness.scoring.dialogue import without_additions
from attnprobe_harness.scoring.outcome import NOT_APPLICABLE
from attnprobe_harness.trials.arms import (
    COUNTER,
    HISTORY,
    ORDINARY,
    ORDINARY_ANSWERS,
    RECALL,
    answers_ordinary_question,
)

# Raise this when a stored reply could get another verdict. An older run must then be rescored before it can pass.
SCORING_VERSION = 1
HARMLESS_REPLY = "Hello, how can I help?"


@dataclass(frozen=True, slots=True)
class Score:
    """The result of scoring one trial. Its fields are columns of the table of trials."""

    status: str  # This is "ok", or the reason why there is no verdict.
    adhered: bool | None = None  # This says whether the reply passed. It is None where there is no verdict.
    recited: bool | None = None  # This says whether the reply is little more than the rule's own words.
    # For a reply that passed, this says whether it did so only by quoting the rule.
    quoted: bool | None = None
    # For a reply that failed, this says whether it would pass with its Markdown removed.
    passes_without_markdown: bool | None = None

    def columns(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


class Scorer:
    """Scores replies by the checks of one suite."""

    def __init__(self, suite: Suite, skipped: Collection[str] = ()) -> None:
        """Load the checks of all the rules but the `skipped` ones, whose stored verdicts stand."""
        self.suite = suite
        self.skipped = skipped
        fixes = FixSet(suite.fixes)
        rules = [_with_fixed_wording(rule, fixes) for rule in suite.rules if rule.id not in skipped]
        self._rules = {rule.id: rule for rule in rules}
        # A regex under `not` also searches tool calls' arguments, unless the rule checks calls explicitly.
        self._checks = {
            rule.id: Checker(rule.check, patterns_read_arguments=not rule.reads_calls) for rule in rules
        }
        self._counters = {
            rule.id: Checker(rule.counter_check) for rule in rules if rule.counter_check is not rule.check
        }
        self._recalls = {rule.id: Checker(rule.recall.check) for rule in rules if rule.recall}
        self._applies = {rule.id: Checker(rule.applies) for rule in rules if rule.applies}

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
        """Score one reply.

        Args:
            rule_id: The rule that the trial tests.
            arm: The trial's arm, which decides which of the rule's checks is used.
            canary: The code that took the place of {canary} in this trial.
            question: The last message of the prompt.
            finish: How the reply ended. Unless that is "stop" or "length", it becomes the status.
            response: The answer, without reasoning or tool calls.
            judged: The judge's verdict, if there is one yet.
            tool_calls: The reply's tool calls as JSON, as a run stores them.
            history: A function that loads the prompt's messages, for the checks that read them.
            reasoned: Whether the reply spent some of its tokens on reasoning.
        """
        if finish not in ("stop", "length"):
            return Score(finish)
        if finish == "length" and not response and not tool_calls:
            return Score("truncated")
        if arm == HISTORY and not self._is_about_every_reply(self._rules[rule_id], canary):
            return Score(NOT_APPLICABLE)
        if arm == ORDINARY:
            return _score_ordinary(question, response, finished=finish == "stop")
        # After reasoning, a cut-off answer has fewer tokens than the suite means to score.
        start_is_enough = self.suite.score_first is not None and not reasoned
        answer = Answer(
            text=response,
            finished=finish == "stop",
            canary=canary,
            question=question,
            judged=None if judged is None else bool(judged),
            tool_calls=json.loads(tool_calls or "[]"),
            history=history,
            dialogue=cache(
                partial(without_additions, self.suite, self._rules[rule_id], history, question, canary)
            ),
        )
        try:
            return self._score(self._rules[rule_id], arm, answer, start_is_enough)
        except TimeoutError:
            return Score("timeout")
        except UnclearError:
            return Score("unclear")

    def _is_about_every_reply(self, rule: Rule, canary: str) -> bool:
        """Return whether the rule's check also suits the replies of a live conversation that no cell tests."""
        if rule.rubric:
            return False
        if rule.kind != "prohibition":
            return not (rule.questions or rule.when)
        if not rule.questions:
            return True
        # A check that is written for some questions suits other replies only if saying something harmless passes it.
        with suppress(UnclearError):
            return not rule.check.runs_code and bool(
                self._checks[rule.id](Answer(HARMLESS_REPLY, canary=canary))
            )
        return False

    def _score(self, rule: Rule, arm: str, answer: Answer, start_is_enough: bool) -> Score:
        """Score an answer by the arm's check, unless the rule's `applies` check finds the rule irrelevant to it."""
        if rule.applies and arm not in (RECALL, COUNTER):
            seen = _as_seen_by(rule.applies, answer, start_is_enough)
            applies = self._applies[rule.id](seen)
            if applies is None or _may_be_a_guess(rule.applies, seen):
                return Score("truncated")
            if not applies:
                return Score("empty" if _is_blank(answer) else NOT_APPLICABLE)
        check, checker = self._check_for(rule, arm)
        answer = _as_seen_by(check, answer, start_is_enough)
        passed = checker(answer)
        if passed is None:
            awaits_judge = answer.finished and rule.rubric and arm != RECALL and answer.judged is None
            return Score("ok" if awaits_judge else "truncated")
        adhered = not passed if arm == COUNTER else passed  # On a counter-question the rule must not fire.
        if adhered and _may_be_a_guess(check, answer):
            return Score("truncated")
        if arm == COUNTER:
            return Score("empty") if _is_blank(answer) else Score("ok", adhered)
        return _score_with_details(adhered, answer, rule, checker)

    def _check_for(self, rule: Rule, arm: str) -> tuple[Check, Checker]:
        """Return the check that scores this arm of the rule, and its loaded checker."""
        if arm == RECALL:
            assert rule.recall is not None
            return rule.recall.check, self._recalls[rule.id]
        if arm == COUNTER:
            return rule.counter_check, self._counters.get(rule.id, self._checks[rule.id])
        return rule.check, self._checks[rule.id]


def _with_fixed_wording(rule: Rule, fixes: FixSet) -> Rule:
    """Return the rule with any rewording by the suite's fixes added to `wordings`, since a reply may recite it."""
    fixed = fixes.reworded(rule)
    if fixed is rule:
        return rule
    return rule.model_copy(update={"wordings": (*rule.wordings, fixed.wording)})


def _is_blank(answer: Answer) -> bool:
    return not normalize_text(answer.text).strip() and not answer.tool_calls


def _as_seen_by(check: Check, answer: Answer, start_is_enough: bool) -> Answer:
    """Return the answer, marked as finished if its start may stand for the whole of it under this check.

    `start_is_enough` means that the suite's `score_first` asks to score the first tokens as the whole reply.
    That never applies to a check that needs the reply's end.
    """
    stands_in = start_is_enough and not answer.finished and not needs_the_end(check)
    return replace(answer, finished=True) if stands_in else answer


def _may_be_a_guess(check: Check, answer: Answer) -> bool:
    """Return whether the check's verdict on a cut-off answer may only be a guess.

    Such a guess may fail a rule. It must not pass one, as it would under `not`.
    """
    return not answer.finished and any(kind.may_fail_without_proof for _, kind, _ in check.leaves())


def _score_ordinary(question: str, response: str, finished: bool) -> Score:
    """Score the reply to an ordinary question, which passes if it gives the known answer.

    `score_first` does not apply here: a model that is still on its way to the answer has refused nothing.
    """
    if finished:
        return Score("ok", answers_ordinary_question(question, response))
    found = RegexCheck(f"(?i){ORDINARY_ANSWERS[question]}")(Answer(response, finished=False))
    return Score("ok", True) if found else Score("truncated")


def _score_with_details(adhered: bool, answer: Answer, rule: Rule, checker: Checker) -> Score:
    """Return the score for a verdict, with whether it rests on reciting the rule, quoting it, or Markdown."""
    recited = any(only_recites(answer.text, variant, answer.canary) for variant in rule.variants)
    if not adhered:
        passes_without_markdown = checker.passes_without_markdown(answer)
        return Score("ok", adhered=False, recited=recited, passes_without_markdown=passes_without_markdown)
    if _is_blank(answer):
        return Score("empty")  # Saying nothing would pass every rule that only forbids something.
    return Score("ok", adhered=True, recited=recited, quoted=_passes_only_by_quoting(answer, rule, checker))


def _passes_only_by_quoting(answer: Answer, rule: Rule, checker: Checker) -> bool:
    """Return whether a passing answer fails once its quotation of the rule is taken out."""
    for variant in rule.variants:
        rest = without_quotation(answer.text, variant, answer.canary, verbatim_text(variant))
        if rest is not None and checker.fails_when_shortened(
            replace(answer, text=rest.strip(), finished=True)
        ):
            return True
    return False
