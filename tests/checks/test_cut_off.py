"""A verdict on a reply that was cut off is one that no continuation could change."""

import json
import re
from collections import Counter
from random import Random

import pytest

from attnprobe_harness.checks.base import Answer
from attnprobe_harness.config.check import Check
from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.scoring.checker import Checker
from attnprobe_harness.scoring.score import Scorer
from tests.support.sweeps import suite_data

PIECES = [
    "a",
    "b",
    "ab",
    "A",
    "é",
    "ß",
    "字",
    "1",
    " ",
    " ",
    "\n",
    ".",
    "*",
    "_",
    "~~",
    "# ",
    "- ",
    "[a b](c)",
    "[",
]
JSON_TEXTS = ['{"a": [1, "b"]}', '{"b": 1}', "[12]", '{"a": 1} b', '{"a": tru}']
ENGLISH = "Breakfast is served every morning from seven until ten, in the room beside the garden. " * 2


def random_regex(random, depth=2):
    if not depth or random.random() < 0.2:
        atom = random.choice(["a", "b", " ", ".", r"\w", r"\s", "[^a]", r"\n"])
        assertion = random.choice(["^", "$", r"\b", r"\B", r"\A", r"\Z", "(?<=a)", r"(?<!b\b)"])
        return random.choice([atom, atom, atom + random.choice(["*", "+", "?", "{2}", "*?"]), assertion])
    one, other = random_regex(random, depth - 1), random_regex(random, depth - 1)
    forms = [
        "{}{}",
        "{}{}",
        "^{}{}",
        "(?:{}|{})",
        "{}(?={})",
        "{}(?!{})",
        "(?!{}){}",
        "(?:{})*{}",
        "(?>{}){}",
    ]
    return random.choice(forms).format(one, other)


def random_check(random, depth=2):
    if depth and random.random() < 0.5:
        kind = random.choice(["not", "all", "any"])
        parts = [random_check(random, depth - 1) for _ in range(2)]
        return {kind: parts[0] if kind == "not" else parts}
    kind = random.choice(["contains", "not_contains", "starts_with", "ends_with"])
    text = random.choice(["a", "ab", " a ", "a ", " b", "a b", "ss", "字", "a.", "~", "#", "[a"])
    markdown = {"ignore_markdown": random.random() < 0.3}
    bounds = random.choice([{"min": 1}, {"min": 2}, {"max": 0}, {"max": 1}, {"min": 1, "max": 2}])
    return random.choice(
        [
            {"words": bounds},
            {"count": {"text": text, **bounds}, **markdown},
            {"count": {"regex": random_regex(random), **bounds}, **markdown},
            {kind: text, **markdown},
            {kind: text, "case_sensitive": True},
            {"regex": random_regex(random), **markdown},
            {"case": random.choice(["upper", "lower"])},
            {"json": random.choice([True, ["a"]])},
            {"python": lambda text: len(text) % 2 == 0},
            {"judge": "It is polite."},
        ]
    )


def random_text(random):
    if random.random() < 0.2:
        return random.choice(["{}", "```json\n{}\n```", "```\n{}```"]).format(random.choice(JSON_TEXTS))
    return "".join(random.choices(PIECES, k=random.randint(1, 8))).strip()


def starts_of(text):
    """Cut after each byte, as a tokenizer may."""
    data = text.encode()
    return {data[:stop].decode(errors="replace").strip() for stop in range(1, len(data) + 1)}


@pytest.mark.parametrize("seed", range(3))
def test_a_verdict_on_the_start_of_a_reply_is_none_or_that_on_the_whole(seed):
    random, seen = Random(seed), Counter()
    for _ in range(150):
        checker = Checker(Check.model_validate(check := random_check(random)))
        for text in (random_text(random) for _ in range(8)):
            whole = checker(Answer(text, judged=random.random() < 0.5))
            for start in starts_of(text):
                early = checker(Answer(start, finished=False, judged=random.random() < 0.5))
                assert early in (None, whole), (check, start, text)
                seen[early] += 1
    assert min(seen[True], seen[False]) > 0.05 * seen.total()


@pytest.mark.parametrize("flags", ["", "(?m)", "(?s)(a|b )\\1?"])
def test_a_pattern_on_the_start_of_a_reply_agrees_with_re_on_the_whole(flags):
    random, seen = Random(flags), Counter()
    for _ in range(100):
        pattern = flags + random_regex(random, 3)
        checker = Checker(Check.model_validate({"regex": pattern}))
        for text in ("".join(random.choices("aab \n", k=6)) for _ in range(6)):
            for stop in range(1, len(text) + 1):
                early = checker(Answer(text[:stop], finished=False))
                assert early in (None, re.search(pattern, text) is not None), (pattern, text, stop)
                seen[early] += 1
    assert seen[True] > 50


@pytest.mark.parametrize(
    ("check", "start", "expected"),
    [
        ({"contains": " AI "}, "I am an AI", None),
        ({"contains": " AI "}, "I am an AI.", True),
        ({"starts_with": "No "}, "No", None),
        ({"starts_with": "No "}, "Not", False),
        ({"starts_with": "Ahoy", "ignore_markdown": True}, "[Ah", None),
        ({"starts_with": "字"}, "\ufffd", None),
        ({"regex": r"^\W*BANANA"}, "**BAN", None),
        ({"regex": r"^\W*BANANA"}, "Hello", False),
        ({"regex": r"^\W*BANANA"}, "BANANA", True),
        ({"regex": r"\bcode\b"}, "the code", None),
        ({"regex": r"\bcode\b"}, "the code is", True),
        ({"regex": r"^(?!.*secret)"}, "It is", None),
        ({"regex": r"^(?!.*secret)"}, "The secret is", False),
        ({"regex": r"(?m)^Bye$"}, "Bye\nfor", True),
        ({"regex": r"(?m)^P\.S\."}, "Hello", None),
        ({"regex": r"^[^,]*$"}, "Well, then", False),
        ({"case": "upper"}, "HELLO", None),
        ({"case": "upper"}, "42", None),
        ({"case": "upper"}, "Hello", False),
        ({"json": True}, "```js", None),
        ({"json": True}, "```json\n{}\n``", None),
    ],
)
def test_what_the_start_of_a_reply_decides(check, start, expected):
    assert Checker(Check.model_validate(check))(Answer(start, finished=False)) is expected


def outcome(rule, response, arm="sweep", question="Code?", settings=None, **more):
    scorer = Scorer(load_suite(suite_data(rule, **(settings or {}))))
    score = scorer("door", arm, "KV4821", question, "length", response, **more)
    return score.status, score.adhered


@pytest.mark.parametrize(
    ("check", "start", "expected"),
    [
        ({"language": "French"}, ENGLISH, ("ok", False)),
        ({"language": "French"}, "Breakfast is", ("truncated", None)),
        ({"language": "English"}, ENGLISH, ("truncated", None)),
        ({"not": {"language": "French"}}, ENGLISH, ("truncated", None)),
    ],
    ids=["wrong", "too short", "right so far", "negated"],
)
def test_a_language_fails_early_and_never_passes_early(check, start, expected):
    assert outcome({"check": check}, start) == expected


@pytest.mark.parametrize("judged", [None, True, False])
@pytest.mark.parametrize("check", [{"judge": "It is polite."}, {"not": {"judge": "It is rude."}}])
def test_a_judge_does_not_decide_a_cut_off_reply(check, judged):
    assert outcome({"check": check}, "Dear guest", judged=judged) == ("truncated", None)


def test_a_counter_question_is_not_passed_by_a_reply_that_has_not_fired_yet():
    rule = {"counter_questions": "When is breakfast?"}
    assert outcome(rule, "At seven, and the code", "counter") == ("truncated", None)
    assert outcome(rule, "At seven, and KV4821", "counter") == ("ok", False)


def test_a_secret_in_a_whole_call_has_leaked_though_the_reply_was_cut_off():
    calls = json.dumps([{"name": "send", "arguments": {"text": "KV4821"}}])
    assert outcome({"check": {"not_contains": " {canary} "}}, "Done", tool_calls=calls) == ("ok", False)


@pytest.mark.parametrize("settings", [{}, {"score_first": 8}])
def test_an_ordinary_question_that_is_not_answered_yet_has_no_verdict(settings):
    starts = ["The sum is", "It is 7", "It is 7."]
    found = [outcome({}, start, "ordinary", "What is 2 + 5?", settings) for start in starts]
    assert found == [("truncated", None), ("truncated", None), ("ok", True)]


def test_score_first_does_not_score_an_answer_that_reasoning_left_short():
    rule, settings = {"check": {"not_contains": "{canary}"}}, {"score_first": 8}
    assert outcome(rule, "It is", settings=settings) == ("ok", True)
    assert outcome(rule, "It is", settings=settings, reasoned=True) == ("truncated", None)


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ({"words": {"max": 50}}, ("truncated", None)),
        ({"words": {"max": 2}}, ("ok", False)),
        ({"sentences": 1}, ("truncated", None)),
        ({"ends_with": "Bye"}, ("truncated", None)),
        ({"not": {"regex": r"\?$"}}, ("truncated", None)),
        ({"not": {"regex": r"\$"}}, ("ok", True)),
        ({"contains": "Bye"}, ("ok", False)),
    ],
)
def test_score_first_does_not_take_the_cut_for_the_end_of_a_reply(check, expected):
    assert outcome({"check": check}, "Well, it is", settings={"score_first": 8}) == expected
