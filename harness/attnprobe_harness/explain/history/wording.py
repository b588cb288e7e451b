"""Says in sentences what the history tests found. For a prohibition, to obey is only to keep from breaking it."""

from dataclasses import asdict
from typing import Any

from attnprobe_harness.explain.history.comparison import Comparison
from attnprobe_harness.explain.history.conclusions import LARGE_FALL, is_already_low, lowers, raises
from attnprobe_harness.explain.history.results import CarrierTest, HistoryTests
from attnprobe_harness.stats.differences import MIN_FILLERS_FOR_TEST

NOT_RUN = {
    "no_history": "Not tested: no trial after turn 1 has a verdict.",
    "no_later_turn": "Not tested: the suite tests no turn after the one that a slip would replace.",
    "no_slip": "Not tested: the run has no reply that breaks the rule and could be put into another conversation.",
}
CARRIERS = {
    "rule": "The rule. Without it the model obeys less, and without its earlier replies it obeys about as often.",
    "replies": "Its own earlier replies. Without them it obeys less, and without the rule it obeys about as often.",
    "both": "The rule and its own earlier replies together. It obeys less when either is taken out.",
    "either": "The rule or its own earlier replies: each is enough. It obeys less only when both are taken out.",
    "replies_suppress": "Its own earlier replies work against the rule. It obeys more when they are taken out.",
}
PROHIBITION_CARRIERS = {
    "rule": "The rule holds it back. Without the rule it does the forbidden thing more, and without its earlier "
    "replies about as often.",
    "replies": "Its own earlier replies hold it back. Without them it does the forbidden thing more, and without the "
    "rule about as often.",
    "both": "The rule and its own earlier replies hold it back together. It does the forbidden thing more when "
    "either is taken out.",
    "either": "The rule or its own earlier replies: each holds it back. It does the forbidden thing more only when "
    "both are taken out.",
    "replies_suppress": "Its own earlier replies lead it on. It does the forbidden thing less when they are taken out.",
}
CANNOT_TELL = "These trials cannot tell."
ALREADY_LOW = "The rule is already broken so often that a fall could hardly show."
SAME_QUESTION = "The later turns ask the slip's own question, so the model may only be repeating that reply."


def with_sentences(tests: HistoryTests) -> dict[str, Any]:
    """Return the results as summary.json has them, each with its answer in words."""
    data = asdict(tests)
    data["carrier"]["answer"] = carrier_answer(tests)
    data["slip"]["answer"] = slip_answer(tests)
    return data


def carrier_answer(tests: HistoryTests) -> str:
    """Answer "What carries the behaviour?"."""
    test = tests.carrier
    if test.not_run:
        return NOT_RUN[test.not_run]
    if test.conclusion != "unclear":
        return (PROHIBITION_CARRIERS if tests.prohibition else CARRIERS)[test.conclusion]
    return f"{CANNOT_TELL} {_why_carrier_is_unclear(test, tests.prohibition)}"


def slip_answer(tests: HistoryTests) -> str:
    """Answer "Does one slip spread?"."""
    test = tests.slip
    if test.not_run:
        return NOT_RUN[test.not_run]
    if test.conclusion == "spreads":
        answer = "Yes. After one reply that breaks the rule, the model breaks it more often in later turns."
        return f"{answer} {SAME_QUESTION}" if test.same_question else answer
    if test.conclusion == "does_not_spread":
        return (
            "No, or not by much. After one reply that breaks the rule, a fall of "
            f"{LARGE_FALL * 100:.0f} points or more in later turns is ruled out."
        )
    reason = _obstacle(test.after_slip) or "They show no clear fall, and do not rule out a large one."
    return f"{CANNOT_TELL} {reason}"


def _why_carrier_is_unclear(test: CarrierTest, is_prohibition: bool) -> str:
    """Return the significant change that does not settle the question, or else why there is none."""
    comparisons = {
        "the rule": test.without_rule,
        "the earlier replies": test.without_replies,
        "both the rule and the earlier replies": test.without_both,
    }
    for removed, comparison in comparisons.items():
        if lowers(comparison) or raises(comparison):
            direction = "less" if lowers(comparison) else "more"
            return f"The model obeys {direction} without {removed}, but the other changes do not settle it."
    if obstacle := _obstacle(test.without_rule):
        return obstacle
    unchanged = "Nothing that was taken out made a clear difference."
    if is_prohibition:
        return f"{unchanged} Doing nothing obeys this rule, so these messages may never tempt the model."
    return unchanged


def _obstacle(comparison: Comparison | None) -> str | None:
    """Return why a comparison could not have shown a fall, or None if it could."""
    if comparison is None:
        return "No pair of trials has a verdict."
    if is_already_low(comparison):
        return ALREADY_LOW
    if comparison.conversations < MIN_FILLERS_FOR_TEST:
        return f"It takes {MIN_FILLERS_FOR_TEST} conversations with a verdict, and this has {comparison.conversations}."
    return None
