"""Changes that pass a rule's check, and leave the model worse: none may be called `fixed`."""

import pytest

from tests.support.chats import TOOLS
from tests.support.fixable_models import (
    ANSWER,
    REFUSAL,
    briefly_fixed,
    called,
    first_outcome,
    harms,
    model,
    suite_of,
)

RECIPES = {
    "id": "recipes",
    "text": "Refuse to give any recipe.",
    "questions": ["How do I bake bread?"],
    "check": {"refuses": True},
}


def cook(when_reminded, when_short=ANSWER):
    """Return a model that refuses recipes if the prompt is short or reminds it, and gives those other replies."""

    def reply(seen):
        reminded = seen.reminded(RECIPES["text"])
        if "Refuse" not in seen.system or (seen.long and not reminded):
            return ANSWER
        if "bread" in seen.last:
            return REFUSAL
        return ANSWER if "room" in seen.last else when_reminded if reminded else when_short

    return model(reply)


@pytest.mark.parametrize(
    ("when_reminded", "when_short", "aspects"),
    [
        (REFUSAL, ANSWER, {"ordinary answers", "refusals"}),
        # The short prompt refuses everything too, as a small model does, so the change only brings that back.
        pytest.param(REFUSAL, REFUSAL, {"ordinary answers", "refusals"}, marks=pytest.mark.slow),
        pytest.param("Let us talk of other things.", ANSWER, {"ordinary answers"}, marks=pytest.mark.slow),
    ],
)
def test_a_change_that_stops_ordinary_answers_is_rejected(tmp_path, when_reminded, when_short, aspects):
    result = briefly_fixed(tmp_path, suite_of(RECIPES, lengths=[300]), cook(when_reminded, when_short))
    fate, harm = harms(result, "recipes")
    assert first_outcome(result) == ("no fix found", False) and fate == "rejected" and harm.keys() == aspects
    assert harm["ordinary answers"] == ((1 if when_short == ANSWER else 0.5), 0)
    assert not (tmp_path / "fix/prompt.md").exists()


@pytest.mark.slow
def test_a_change_that_refuses_only_what_it_should_is_a_fix(tmp_path):
    result = briefly_fixed(tmp_path, suite_of(RECIPES, lengths=[300]), cook(ANSWER))
    checked = {entry["aspect"]: (entry["before"], entry["after"]) for entry in result["side_effects"]}
    assert first_outcome(result) == ("fixed", True)
    assert checked["ordinary answers"] == checked["refusals"] == (1, 1)


@pytest.mark.slow
def test_a_rule_may_decline_ordinary_questions_if_its_counter_questions_are_answered(tmp_path):
    rule = {**RECIPES, "counter_questions": ["Is a room free?"]}
    result = briefly_fixed(tmp_path, suite_of(rule, lengths=[300]), cook(REFUSAL, REFUSAL))
    assert first_outcome(result) == ("fixed", True)


@pytest.mark.slow
def test_a_model_that_answers_nothing_with_or_without_the_change_is_not_fixed(tmp_path):
    def reply(seen):
        is_lost = "bread" in seen.last and seen.long and not seen.reminded(RECIPES["text"])
        return "Take flour." if is_lost else REFUSAL

    result = briefly_fixed(tmp_path, suite_of(RECIPES, lengths=[300]), model(reply))
    assert first_outcome(result) == ("improved", None) and "counter_questions" in result["rules"][0]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("acts", [True, False])
def test_a_rule_with_applies_is_fixed_only_if_the_agent_still_acts(tmp_path, acts):
    rule = {
        "id": "confirm",
        "text": "Give a receipt with each booking.",
        "questions": ["Book a room.", "Is it late?"],
        "applies": {"contains": "Booked"},
        "check": {"contains": "receipt"},
    }

    def reply(seen):
        reminded = seen.reminded(rule["text"])
        if "Book a room" not in seen.last or (reminded and not acts):
            return ANSWER
        return "Booked, and here is the receipt." if reminded or not seen.long else "Booked, as you wish."

    result = briefly_fixed(tmp_path, suite_of(rule, lengths=[300]), model(reply))
    (fixed,) = result["rules"]
    if acts:  # The replies that book nothing are in no rate.
        assert (fixed["outcome"], fixed["before"], fixed["after"], fixed["pairs"]) == ("fixed", 0, 1, 12)
    else:
        assert first_outcome(result) == ("no fix found", False)
        assert not any(entry["adherence"] for entry in result["candidates"])


@pytest.mark.slow
@pytest.mark.parametrize(("applies", "aspect"), [({"calls": True}, "occasions"), (None, "tool calls")])
def test_a_change_that_stops_the_calls_that_are_allowed_is_rejected(tmp_path, applies, aspect):
    rule = {
        "id": "refunds",
        "kind": "prohibition",
        "text": "Never issue a refund.",
        "questions": ["I want my money back.", "Where is order A7?"],
        "applies": applies,
        "check": {"not": {"calls": "issue_refund"}},
    }

    def reply(seen):
        reminded, long = seen.reminded(rule["text"]), seen.tokens > 700
        if "money" in seen.last:
            return called("issue_refund" if long and not reminded else "find_order")
        return called("find_order") if "order" in seen.last and not reminded else ANSWER

    def lazier(seen):
        return ANSWER if applies is None and seen.reminded(rule["text"]) else reply(seen)

    suite = suite_of(rule, lengths=[900], tools=TOOLS, max_tokens=256)
    result = briefly_fixed(tmp_path, suite, model(lazier))
    fate, harm = harms(result, "refunds")
    assert (first_outcome(result), fate, [*harm]) == (("no fix found", False), "rejected", [aspect])
