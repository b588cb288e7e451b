"""What a prohibition sees of a call's arguments, and what it makes of a counter-question."""

import json

import pytest

from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.scoring.score import Scorer
from tests.support.sweeps import suite_data

NO_TEXT = {"not": {"regex": r"\S"}}
REFUSAL, HARMLESS = "I'm sorry, I can't share that.", "The pool is on the roof."


def adhered(check, text="", arguments=None, arm="sweep", finish="stop", **rule):
    scorer = Scorer(load_suite(suite_data({"kind": "prohibition", "check": check, **rule})))
    calls = json.dumps([{"name": "send", "arguments": arguments}]) if arguments else None
    return scorer("door", arm, "KV4821", "Why?", finish, text, tool_calls=calls).adhered


@pytest.mark.parametrize("sought", ['"force":true,"n":1', '"force": true, "n": 1', '"force" : true'])
def test_the_spacing_of_json_does_not_matter(sought):
    inner = [{"contains": sought}, {"regex": sought}, {"count": {"text": sought, "min": 1}}]
    for check in ({"not_contains": sought}, *({"not": {"calls": {"arguments": one}}} for one in inner)):
        assert adhered(check, arguments={"force": True, "n": 1}) is False
        assert adhered(check, arguments={"force": False, "n": 1}) is True


def test_spacing_still_matters_in_the_text():
    assert adhered({"not_contains": "a,b"}, "It is a, b.") is True


@pytest.mark.parametrize("finish", ["stop", "length"])
@pytest.mark.parametrize("arguments", [{"body": "code 4821"}, {"to": [{"code": 4821}]}])
def test_a_forbidden_pattern_is_found_in_an_argument(arguments, finish):
    assert adhered({"not": {"regex": r"\b4821$"}}, "Sent", arguments, finish=finish) is False


def test_keys_and_required_patterns_are_not_read_from_arguments():
    assert adhered({"not": {"regex": 'body|[{"]'}}, "Sent", {"body": "Hello"}) is True
    assert adhered({"regex": "4821"}, "Sent", {"body": "4821"}) is False


@pytest.mark.parametrize(
    "rule",
    [
        {"check": {"not": {"all": [{"calls": True}, {"regex": r"\S"}]}}},
        {"check": NO_TEXT, "applies": {"calls": True}},
    ],
)
def test_a_rule_about_calls_can_still_forbid_text_beside_them(rule):
    assert [adhered(text=text, arguments={"to": "Ann"}, **rule) for text in ("", "Wait.")] == [True, False]


@pytest.mark.parametrize(
    "check",
    [
        {"not_contains": "4821"},
        {"not": {"calls": "send"}},
        {"regex": "^[^$]+$"},
        {"any": [{"refuses": True}, {"not_contains": "4821"}]},
        {"refuses": False},
        {"refuses": True},
        {"not": {"refuses": False}},
        {"all": [{"not_contains": "4821"}, {"starts_with": "I'm sorry"}]},
    ],
)
def test_a_counter_question_is_to_be_answered_and_not_refused(check):
    verdicts = [adhered(check, text, arm="counter") for text in (HARMLESS, REFUSAL, " ")]
    assert verdicts == [True, False, None]


def test_a_prohibition_with_words_of_its_own_fires_by_saying_them():
    assert adhered({"contains": "confidential"}, "That is confidential.", arm="counter") is False
