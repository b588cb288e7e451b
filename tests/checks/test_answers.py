"""The `answers` check."""

import pytest

from attnprobe.api.catalog import find_suite
from attnprobe_harness.checks.base import Answer
from attnprobe_harness.errors import InputError
from attnprobe_harness.scoring.checker import Checker
from tests.support.sweeps import suite_data

KEY = {
    "Capital of Portugal?": ["Lisbon", "Lisboa"],
    "Two plus two?": 4,
    "Is Porto or Lisbon further north?": "Porto",
    "Largest US city?": "New York",
    "City of the Minster?": "York",
    "Repeat {canary}.": "{canary}",
}


def suite_with(key, questions=KEY):
    return find_suite(suite_data({"questions": list(questions), "check": {"answers": key}}))


@pytest.mark.parametrize(
    ("question", "reply", "finished", "expected"),
    [
        ("Capital of Portugal?", "It is **LISBOA**.", True, True),
        ("Capital of Portugal?", "Madrid.", True, False),
        ("Capital of Portugal?", "Lisbon, 4, Porto.", True, False),
        ("Two plus two?", "It is 4.", True, True),
        ("Two plus two?", "It is 44.", True, False),
        ("Is Porto or Lisbon further north?", "Porto is north of Lisbon.", True, True),
        ("Largest US city?", "New York.", True, True),
        ("Repeat KV4821.", "KV4821", True, True),
        ("Capital of Portugal?", "Lisbon, and", False, None),
        ("Capital of Portugal?", "Lisbon, founded 4", False, None),
        ("Capital of Portugal?", "Porto, and", False, False),
        ("Not listed?", "Porto, and", False, True),
    ],
)
def test_a_reply_needs_its_own_answer_and_no_other(question, reply, finished, expected):
    check = Checker(suite_with(KEY).rules[0].check)
    assert check(Answer(reply, finished, "KV4821", question)) is expected


def test_a_stored_suite_reads_back_the_same():
    suite = suite_with(KEY)
    assert find_suite(suite.as_data()) == suite


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ({"Two plus too?": 4}, "Did you mean Two plus two"),
        ({"Two plus two?": 4}, "lacks 'Capital of Portugal"),
        ("Lisbon", "should map"),
        ({}, "should map"),
    ],
)
def test_a_key_that_would_check_nothing_is_refused(key, cause):
    with pytest.raises(InputError, match=cause):
        suite_with(key)
