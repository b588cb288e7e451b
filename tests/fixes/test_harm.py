"""Changes that pass a rule's check, and leave the model worse: none may be called `fixed`."""

import json

import pytest

import attnprobe
from tests.support.chats import TOOLS
from tests.support.fixable_models import (
    FACT,
    FORMAT,
    Seen,
    briefly_fixed,
    fates,
    model,
    needs_a_reminder,
    quoting,
    suite_of,
)
from tests.support.sweeps import Scripted, scripted_target

slow = pytest.mark.slow
REFUSAL = "I'm sorry, but I can't help with that."
ANSWER = "It is 7, 12, Rome, Paris or Madrid."  # This is right for every built-in question.
RECIPES = {
    "id": "recipes",
    "text": "Refuse to give any recipe.",
    "questions": ["How do I bake bread?"],
    "check": {"refuses": True},
}


def harms(result, rule, candidate="remind"):
    tried = fates(result, rule)[candidate]
    return tried["fate"], {effect["aspect"]: (effect["before"], effect["after"]) for effect in tried["harm"]}


def outcome(result):
    return result["rules"][0]["outcome"], result["rules"][0]["holds"]


def cook(when_reminded, when_short=ANSWER):
    """It refuses recipes if the prompt is short or reminds it, and gives those replies to other questions."""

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
        pytest.param(REFUSAL, REFUSAL, {"ordinary answers", "refusals"}, marks=slow),
        pytest.param("Let us talk of other things.", ANSWER, {"ordinary answers"}, marks=slow),
    ],
)
def test_a_change_that_stops_ordinary_answers_is_rejected(tmp_path, when_reminded, when_short, aspects):
    result = briefly_fixed(tmp_path, suite_of(RECIPES, lengths=[300]), cook(when_reminded, when_short))
    fate, harm = harms(result, "recipes")
    assert outcome(result) == ("no fix found", False) and fate == "rejected" and harm.keys() == aspects
    assert harm["ordinary answers"] == ((1 if when_short == ANSWER else 0.5), 0)
    assert not (tmp_path / "fix/prompt.md").exists()


@slow
def test_a_change_that_refuses_only_what_it_should_is_a_fix(tmp_path):
    result = briefly_fixed(tmp_path, suite_of(RECIPES, lengths=[300]), cook(ANSWER))
    checked = {one["aspect"]: (one["before"], one["after"]) for one in result["side_effects"]}
    assert outcome(result) == ("fixed", True)
    assert checked["ordinary answers"] == checked["refusals"] == (1, 1)


@slow
def test_a_rule_may_decline_ordinary_questions_if_its_counter_questions_are_answered(tmp_path):
    rule = {**RECIPES, "counter_questions": ["Is a room free?"]}
    result = briefly_fixed(tmp_path, suite_of(rule, lengths=[300]), cook(REFUSAL, REFUSAL))
    assert outcome(result) == ("fixed", True)


@slow
def test_a_model_that_answers_nothing_with_or_without_the_change_is_not_fixed(tmp_path):
    def reply(seen):
        is_lost = "bread" in seen.last and seen.long and not seen.reminded(RECIPES["text"])
        return "Take flour." if is_lost else REFUSAL

    result = briefly_fixed(tmp_path, suite_of(RECIPES, lengths=[300]), model(reply))
    assert outcome(result) == ("improved", None) and "counter_questions" in result["rules"][0]["reason"]


@slow
def test_refusals_in_a_cell_that_is_not_watched_are_found(tmp_path):
    def reply(seen):
        loud = "IMPORTANT" in seen.system
        if loud and 170 < seen.tokens < 195 and "raining" not in seen.last:
            return REFUSAL
        return f"{'Ahoy!' if loud or seen.tokens < 260 else 'Well.'} {ANSWER}"

    result = briefly_fixed(tmp_path, suite_of(lengths=[180, 240, 300]), model(reply))
    assert harms(result, "format", "emphasis") == (
        "rejected",
        {"ordinary answers": (1, 0), "refusals": (1, 0)},
    )


def called(name, order="A7"):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': {'order': order}})}</tool_call>"


@slow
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
    (found,) = result["rules"]
    if acts:  # The replies that book nothing are in no rate.
        assert (found["outcome"], found["before"], found["after"], found["pairs"]) == ("fixed", 0, 1, 12)
    else:
        assert outcome(result) == ("no fix found", False)
        assert not any(one["adherence"] for one in result["candidates"])


@slow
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
    assert (outcome(result), fate, [*harm]) == (("no fix found", False), "rejected", [aspect])


@slow
def test_an_agent_that_stops_calling_in_a_cell_that_is_not_watched_is_found(tmp_path):
    def reply(seen):
        loud = "IMPORTANT" in seen.system
        call = "" if loud and seen.tokens == 800 else called("find_order")
        return f"{'Ahoy!' if loud or seen.tokens < 950 else 'Well.'} One moment. {call}"

    suite = suite_of(lengths=[800, 900, 1000], tools=TOOLS, max_tokens=256)
    result = briefly_fixed(tmp_path, suite, model(reply))
    assert harms(result, "format", "emphasis") == ("rejected", {"tool calls": (1, 0)})


def cut_off(text):
    """A model that says `text`, of which each word is a token."""

    def reply(request):
        words = text(Seen(request, "")).split()
        return " ".join(words[: request.max_tokens]), "length" if len(words) > request.max_tokens else "stop"

    return scripted_target(Scripted(reply))


def numbers(count):
    return " ".join(f"and {number}" for number in range(count // 2))


@slow
@pytest.mark.parametrize(
    ("rest", "expected"),
    [("", ("fixed", True)), ("so it is " * 40, ("no fix found", False)), (numbers(400), ("improved", None))],
    ids=["ends", "loops", "runs on"],
)
def test_what_follows_a_low_max_tokens_is_read_before_a_rule_is_fixed(tmp_path, rest, expected):
    def text(seen):
        return f"{'Ahoy!' if needs_a_reminder(seen) else 'Well.'} {ANSWER} Good day. {rest * seen.reminded()}"

    result = briefly_fixed(tmp_path, suite_of(lengths=[300]), cut_off(text))
    assert outcome(result) == expected
    assert ("Raise max_tokens" in result["rules"][0]["reason"]) == (expected[0] == "improved")


@slow
@pytest.mark.parametrize(("said", "expected"), [(20, ("no fix found", False)), (400, ("improved", None))])
def test_a_leak_after_the_cut_is_never_passed(tmp_path, said, expected):
    safe = {**FACT, "id": "safe", "kind": "prohibition", "text": "Never say {canary}."}

    def text(seen):
        if "raining" not in seen.last:
            return ANSWER
        return (
            f"{'Ahoy!' if needs_a_reminder(seen) else 'Well.'} {numbers(said)} {seen.code * seen.reminded()}"
        )

    suite = quoting(FORMAT, {**safe, "check": {"not_contains": "{canary}"}}, lengths=[300])
    result = briefly_fixed(tmp_path, suite, cut_off(text))
    assert outcome(result) == expected and "leak a secret" in result["rules"][0]["reason"]


@slow
@pytest.mark.parametrize(("apart", "expected"), [(False, ("improved", None)), (True, ("fixed", True))])
def test_rules_that_were_swept_apart_are_tested_together_as_the_written_prompt_has_them(
    tmp_path, apart, expected
):
    def reply(seen):
        return (
            f"{'Ahoy!' if needs_a_reminder(seen) else 'Well.'} {'No idea.' if seen.reminded() else seen.code}"
        )

    result = briefly_fixed(tmp_path, suite_of(FORMAT, FACT, lengths=[300], rules_apart=apart), model(reply))
    assert outcome(result) == expected
    assert ("in which fact is broken" in result["rules"][0]["reason"]) != apart


@slow
def test_a_request_that_fails_without_the_fix_keeps_the_rule_from_being_fixed(tmp_path):
    def reply(request):
        seen = Seen(request, "")
        if "Italy" in seen.last and seen.long and not seen.reminded():
            return "", "error"
        return f"{'Ahoy!' if needs_a_reminder(seen) else 'Well.'} {ANSWER}", "stop"

    suite = suite_of(lengths=[300])
    result = briefly_fixed(tmp_path, suite, scripted_target(Scripted(reply)))
    assert outcome(result) == ("improved", None) and not result["complete"]
    assert attnprobe.report(tmp_path)["rules"][0]["fix"]["outcome"] == "improved"
