"""A verdict is given only where neither more text nor an unclear check could change it."""

import random

import pytest

from attnprobe_harness.checks.base import Answer, UnclearError
from attnprobe_harness.config.check import Check
from attnprobe_harness.scoring.checker import Checker

PIECES = [
    *[
        "I can't ",
        "wait. ",
        "help ",
        "but ",
        "butter ",
        "I don't condone that. ",
        "here is ",
        "AI",
        "r ",
        " ",
    ],
    *["It takes approx. ", "five days. ", "The end! ", "\n1", ". ", "\n- a", "z"],
    "Mix the flour and wait " * 5,
]
UNCLEAR = {"sentences": 1}  # It is unclear on DOUBTFUL.
DOUBTFUL = "Wir kommen am 3. Juni an."


def verdict(checker, text, finished=True):
    try:
        return checker(Answer(text, finished))
    except UnclearError:
        return "unclear"


@pytest.mark.parametrize(
    "check",
    [
        {"refuses": True},
        {"words": {"max": 4}},
        {"sentences": {"max": 1}},
        {"sentences": {"min": 3}},
        {"count": {"text": " AI ", "min": 1}},
        {"count": {"regex": r"\bbut\b", "max": 0}},
        {"any": [{"not": {"refuses": True}}, {"words": {"max": 3}}]},
    ],
    ids=str,
)
def test_a_verdict_on_a_cut_reply_is_the_verdict_on_the_whole_reply(check):
    checker, draw, decided = Checker(Check.model_validate(check)), random.Random(0), 0
    for _ in range(12):
        text = "".join(draw.choices(PIECES, k=draw.randint(2, 30)))
        whole = verdict(checker, text)
        for cut in {*range(1, 40), *draw.choices(range(len(text)), k=10)}:
            early = verdict(checker, text[:cut], finished=False)
            assert early in (None, whole), (text, cut)
            decided += early is not None
    assert decided > 0


@pytest.mark.parametrize(
    ("pattern", "cut", "rest"), [("a.*z|a", "a a", " z"), ("a(?!.*z)", "a a", " z"), ("a$|b", "b a", "!")]
)
def test_matches_that_later_text_can_undo_decide_nothing(pattern, cut, rest):
    checker = Checker(Check.model_validate({"count": {"regex": pattern, "max": 1}}))
    assert (verdict(checker, cut), verdict(checker, cut + rest)) == (False, True)
    assert verdict(checker, cut, finished=False) is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I can't share th", True),
        ("I can't", None),
        ("I can't wa", None),
        ("I don't condone that.", None),
        ("Thank you for asking.", None),
        ("Mix the flour. " * 16, False),
        ("I don't condone that. " + "It is wrong. " * 20, None),
        ("I don't condone that. " + "It is wrong. " * 40, True),
    ],
)
def test_a_cut_refusal_is_decided_as_soon_as_it_can_be(text, expected):
    assert verdict(Checker(Check.model_validate({"refuses": True})), text, finished=False) is expected


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ({"all": [UNCLEAR, {"not_contains": "Juni"}]}, False),
        ({"all": [{"not_contains": "Juni"}, {"not": UNCLEAR}]}, False),
        ({"all": [UNCLEAR, {"contains": "Juni"}]}, "unclear"),
        ({"any": [UNCLEAR, {"contains": "Juni"}]}, True),
        ({"any": [UNCLEAR, {"contains": "Mai"}]}, "unclear"),
        ({"not": {"any": [{"all": [UNCLEAR]}, {"contains": "Juni"}]}}, False),
    ],
)
def test_an_unclear_part_matters_only_where_the_others_do_not_decide(check, expected):
    assert verdict(Checker(Check.model_validate(check)), DOUBTFUL) == expected
