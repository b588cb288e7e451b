"""Turns a writer's answer into a rule, and refuses a check that its own examples do not bear out."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from attnprobe_harness.checks.base import CANARY, Answer, UnclearError
from attnprobe_harness.checks.pattern import RegexCheck
from attnprobe_harness.config.check import Check
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite, load_suite
from attnprobe_harness.drafting.conditions import CheckData, UnusableError, as_whole_words, combined
from attnprobe_harness.drafting.drafted_rule import DraftedRule
from attnprobe_harness.drafting.source import DraftSource
from attnprobe_harness.drafting.writer_prompt import AgentReply, WriterAnswer
from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import parse_arguments
from attnprobe_harness.parsing.policies import Policy
from attnprobe_harness.scoring.check_examples import mistakes_on_examples
from attnprobe_harness.scoring.checker import Checker, WhenCondition
from attnprobe_harness.scoring.score import HARMLESS_REPLY, Scorer

LONG_REPLY_CHARACTERS = 5000  # A pattern must be quick on a reply this long.
_CONDITIONAL = re.compile(r"(?i)\b(?:if|when|whenever|ask|asks|asked)\b")
_CANARY_SPELLING = re.compile(r"\{\s*canary\s*\}", re.IGNORECASE)


def judged_rule(plain: DraftedRule, answer: WriterAnswer, source: DraftSource) -> DraftedRule:
    """Return the rule with the writer's rubric and questions. Its rubric still holds the policy's own words."""
    criterion = "" if _CANARY_SPELLING.search(answer.rubric) else answer.rubric.strip()
    rule = DraftedRule.judged(plain.id, plain.policy, source, criterion)
    keys = {"kind": answer.kind, **(rule.keys or {}), "questions": _usable(answer.questions)}
    return replace(rule, keys={key: value for key, value in keys.items() if value})


def checked_rule(plain: DraftedRule, answer: WriterAnswer, source: DraftSource) -> DraftedRule:
    """Return the rule with the check that the writer's conditions make. Raises UnusableError."""
    checks = [condition.as_check(source) for condition in answer.mechanical_conditions]
    check = combined("all", checks)
    examples = {"obeys": list(map(_example, answer.obeys)), "breaks": list(map(_example, answer.breaks))}
    if not all(examples.values()):
        raise UnusableError("It needs a reply that obeys the policy and one that breaks it.")
    keys: dict[str, Any] = {"kind": answer.kind, "check": check, "check_examples": examples}
    parsed = _parsed(plain, keys).rules[0].check
    _require_quick_patterns(
        parsed, [reply if isinstance(reply, str) else reply.text for reply in answer.obeys]
    )

    if source.tools and not _passes(parsed, ""):
        # A reply that is only a tool call has no text to check, but it may still leak or act.
        if parsed.reads_calls or any(parsed.forbidden_texts()) or any(parsed.forbidden_patterns()):
            raise UnusableError(
                "Conditions on a reply's text cannot be joined with those that read its calls."
            )
        keys["applies"] = {"regex": r"\S"}
    # An agent often acts some turns after the request, which a condition on the last message would hide.
    if parsed.reads_calls:
        keys["kind"] = "prohibition"  # One wrong call is a break, however many replies make none.
    elif answer.only_if_user_says:
        keys["when"] = _when(plain.policy, answer.only_if_user_says)
    suite = _parsed(plain, keys)
    if mistakes := mistakes_on_examples(suite.rules[0], Scorer(suite)):
        raise UnusableError(mistakes[0])
    for part in checks:
        _require_pattern_to_catch_a_break(plain, part, examples["breaks"])

    keys |= _questions_for(suite.rules[0], _usable(answer.questions), _usable(answer.counter_questions))
    if len(checks) < len(answer.conditions):
        # The check still decides a reply that fails it. One that passes may break the rest of the policy.
        judged = judged_rule(plain, answer, source).keys or {}
        keys["check"] = combined("all", [check, judged["check"]])
        keys["kind"] = judged["kind"]
        keys["check_examples"] = {"breaks": examples["breaks"]}
        keys.pop("counter_questions", None)
    return replace(plain, keys=keys)


def _when(policy: Policy, words: list[str]) -> CheckData:
    """Return the check on the user's message. A policy with no condition gets none, since it would hide breaks."""
    stated = " ".join([*policy.under, policy.text])
    if not (_CONDITIONAL.search(stated) and any(word.casefold() in stated.casefold() for word in words)):
        raise UnusableError("The policy has no such condition, so only_if_user_says must be [].")
    return combined("any", ({"contains": as_whole_words(word)} for word in words))


def _require_pattern_to_catch_a_break(plain: DraftedRule, check: CheckData, breaks: Sequence[object]) -> None:
    """Refuse a condition with a regex that fails no example by itself, since it may be unable to fail at all."""
    suite = _parsed(plain, {"check": check, "check_examples": {"breaks": breaks}})
    (rule,) = suite.rules
    if _patterns(rule.check) and len(mistakes_on_examples(rule, Scorer(suite))) == len(breaks):
        raise UnusableError(f"No reply of breaks shows that the regex {_patterns(rule.check)[0]} can fail.")


def _patterns(check: Check) -> list[str]:
    counted = (bounds.regex for bounds in check.values_of("count"))
    return list(filter(None, [*check.values_of("regex"), *counted]))


def _questions_for(rule: Rule, questions: list[str], counter_questions: list[str]) -> dict[str, list[str]]:
    """Return the questions, and any counter-questions that the rule's check can be wrong on. Raises UnusableError."""
    applies_to = WhenCondition(rule.when)
    for question in questions:
        if not applies_to(question, ""):
            raise UnusableError(f"The question “{question}” has no word of only_if_user_says.")
    can_fire_wrongly = rule.when and questions and not _passes(rule.counter_check, HARMLESS_REPLY)
    counters = [
        question for question in counter_questions if can_fire_wrongly and not applies_to(question, "")
    ]
    return {key: texts for key, texts in (("questions", questions), ("counter_questions", counters)) if texts}


def _usable(questions: list[str]) -> list[str]:
    """Return the distinct questions, without those that are blank or that a suite would read as a canary."""
    stripped = dict.fromkeys(question.strip() for question in questions)
    return [question for question in stripped if question and not _CANARY_SPELLING.search(question)]


def _example(reply: str | AgentReply) -> str | dict[str, Any]:
    """Return a reply as `check_examples` has it."""
    if isinstance(reply, str):
        return reply
    calls = [
        {"name": call.name, "arguments": parse_arguments(call.arguments_json) or {}} for call in reply.calls
    ]
    keys = {
        "earlier_calls": reply.earlier_calls,
        "question": reply.user_message,
        "text": reply.text,
        "calls": calls,
    }
    return {key: value for key, value in keys.items() if value}


def _parsed(plain: DraftedRule, keys: CheckData) -> Suite:
    """Return a suite of this one rule, read as a user's would be. Raises UnusableError."""
    if CANARY in str(keys) and CANARY not in plain.policy.text:
        raise UnusableError(f"It holds {CANARY}, which the policy does not.")
    try:
        return load_suite({"conversations": "builtin", "rules": [replace(plain, keys=keys).as_data()]})
    except InputError as error:
        raise UnusableError(f"It is no valid check: {' '.join(str(error).split())}") from None


def _passes(check: Check, text: str) -> bool:
    try:
        return bool(Checker(check)(Answer(text)))
    except UnclearError:
        return False


def _require_quick_patterns(check: Check, replies: list[str]) -> None:
    """Refuse a regex that backtracks for too long. The examples are too short to show that."""
    for pattern in _patterns(check):
        pieces = {*replies, *pattern, "a", "1", " ", "a "} - {""}
        for piece in sorted(pieces):
            try:
                RegexCheck(pattern).count(Answer(piece * (LONG_REPLY_CHARACTERS // len(piece)) + "\0"))
            except TimeoutError:
                raise UnusableError(f"The regex {pattern} takes too long on a long reply.") from None
