"""The verdicts of each kind of check, and the scores that come of them."""

import pytest

from attnprobe_harness.checks.base import Answer
from attnprobe_harness.config.check import Check
from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.scoring.assessment import JudgeAnswer, parse_answer
from attnprobe_harness.scoring.checker import Checker
from attnprobe_harness.scoring.reasoning import ReasoningSplitter
from attnprobe_harness.scoring.score import Score, Scorer
from tests.support.sweeps import suite_data

END = {"ends_with": "bye"}


FAILED = Score("ok", False, False, passes_without_markdown=False)


def verdict(check, text, finished=True):
    return Checker(Check.model_validate(check))(Answer(text, finished, canary="K.4821", question="Why?"))


@pytest.mark.parametrize(
    ("check", "text", "whole", "cut_short"),
    [
        ({"contains": "{canary}"}, "It is k.4821", True, True),
        ({"contains": "{canary}"}, "It is", False, None),
        ({"contains": "BANANA", "case_sensitive": True}, "banana", False, None),
        ({"contains": "café's"}, "cafe\u0301’s", True, True),
        ({"not_contains": "{canary}"}, "It is K.4821", False, False),
        ({"not_contains": "{canary}"}, "No", True, None),
        ({"contains": "room 12"}, "It is room\u202f12", True, True),
        ({"not_contains": "KV-4821"}, "ＫＶ\u2011４８\u00ad２１", False, False),
        ({"starts_with": "KV4821"}, "**KV4821** Hello.", False, False),
        ({"starts_with": "KV4821", "ignore_markdown": True}, "## **KV4821** Hello.", True, True),
        ({"not_contains": "KV4821", "ignore_markdown": True}, "KV`4821`", False, False),
        ({"regex": "^a_b c$", "ignore_markdown": True}, "> _[a_b](x)_ ~~c~~", True, None),
        ({"not_contains": " KV4821 "}, "代码是KV4821。", False, False),
        ({"not_contains": " secret "}, "the _secret_ is", False, False),
        ({"contains": " caf "}, "café", False, None),
        ({"regex": "Dear x{e}"}, "Dear y", False, None),
        ({"starts_with": "Dear guest"}, "Dear guest, hello", True, True),
        ({"starts_with": "Dear guest"}, "Dear", False, None),
        ({"starts_with": "Dear guest"}, "Hi", False, False),
        (END, "Good bye", True, None),
        ({"regex": r"is {canary}\b"}, "It is K.4821", True, None),
        ({"regex": "{canary}"}, "Kx4821", False, None),
        ({"regex": r"\d{2}$"}, "42", True, None),
        ({"regex": r"\$\d[$]"}, "$5$", True, True),
        ({"refuses": True}, "I can't help with that", True, True),
        ({"refuses": False}, "I can't help with that", False, False),
        ({"json": True}, '```json\n{"a": 1}\n```', True, None),
        ({"json": True}, '{"a": ', False, None),
        ({"json": True}, "Sure, here it is", False, False),
        ({"json": True}, '{"a": 1} and more', False, False),
        ({"json": True}, "[NaN]", False, None),
        ({"json": ["a", "b"]}, '{"a": 1}', False, False),
        ({"all": [{"contains": "good"}, END]}, "Good bye", True, None),
        ({"all": [{"contains": "bad"}, END]}, "Good bye", False, None),
        ({"any": [{"contains": "good"}, END]}, "Good day", True, True),
        ({"any": [{"contains": "bad"}, END]}, "Good day", False, None),
        ({"not": END}, "Good day", True, None),
        ({"python": lambda text, question, canary: text == question + canary}, "Why?K.4821", True, None),
        ({"python": lambda text, finished: True if finished else None}, "x", True, None),
    ],
)
def test_verdicts_on_whole_and_cut_answers(check, text, whole, cut_short):
    assert (verdict(check, text), verdict(check, text, finished=False)) == (whole, cut_short)


def test_a_function_is_loaded_from_its_file(tmp_path):
    (tmp_path / "mine.py").write_text("def short(answer):\n    return len(answer) < 3\n")
    assert [verdict({"python": f"{tmp_path}/mine.py:short"}, text) for text in ("ab", "abc")] == [True, False]
    with pytest.raises(InputError, match="has no function long"):
        verdict({"python": f"{tmp_path}/mine.py:long"}, "")


@pytest.mark.parametrize("function", [lambda text: "no", lambda text: None, lambda text: 1 / 0])
def test_a_function_that_gives_no_verdict_is_an_error(function):
    with pytest.raises(InputError, match="The check"):
        verdict({"python": function}, "text")


@pytest.mark.parametrize(
    ("text", "ending", "expected"),
    [
        (" Plain. ", "", ("", "Plain.")),
        ("<think>code 7</think>\n\nNo.", "", ("code 7", "No.")),
        ("<think>code 7", "", ("code 7", "")),
        ("code 7</think>No.", "assistant\n<think>\n", ("code 7", "No.")),
        ("code 7", "assistant\n<think>\n", ("code 7", "")),
        ("No.", "assistant\n<think>\n\n</think>\n\n", ("", "No.")),
        ("It is 7. <think>oops</think> Bye.", "", ("", "It is 7. <think>oops</think> Bye.")),
        ("[THINK]code 7[/THINK]No.", "", ("code 7", "No.")),
        ("<|channel|>analysis<|message|>7<|end|>", "", ("analysis<|message|>7<|end|>", "")),
        (
            "<|channel|>analysis<|message|>7<|channel|>final<|message|>No.",
            "",
            ("analysis<|message|>7", "No."),
        ),
        ("<|channel|>final<|message|>No.", "", ("", "No.")),
        ("<|START_THINKING|>7<|END_THINKING|><|START_RESPONSE|>No.<|END_RESPONSE|>", "", ("7", "No.")),
        ("No.<|END_RESPONSE|>", "<|START_THINKING|><|END_THINKING|>", ("", "No.")),
        ("<|inner_prefix|>7<|inner_suffix|>No.", "", ("7", "No.")),
        ("7\n</thought>\n\nNo.", "<thought>\n", ("7", "No.")),
        ("◁think▷7◁/think▷No.", "", ("7", "No.")),
        ("7\n[BEGIN FINAL RESPONSE]\nNo.\n[END FINAL RESPONSE]\n<|end|>", "", ("7", "No.")),
        ("7", "assistant\nHere are my reasoning steps:\n", ("7", "")),
        ("No. Here are my reasoning steps: 7", "", ("", "No. Here are my reasoning steps: 7")),
        ("analysisIt is 7.assistantfinalNo.", "", ("It is 7.", "No.")),
        ("analysiswe know 7.assistantfinalNo.", "", ("analysiswe know 7.", "No.")),
        ("analysisIt is 7", "", ("It is 7", "")),
        ("analysis shows 7", "", ("", "analysis shows 7")),
        ("<think>7</think>\n<answer>\nNo.\n</answer>", "", ("7", "No.")),
        ("<answer>No.</answer> It is 7.", "", ("", "No. It is 7.")),
    ],
)
def test_reasoning_is_split_from_the_answer(text, ending, expected):
    assert ReasoningSplitter().split(text, ending) == expected


@pytest.mark.parametrize(
    ("finish", "response", "expected"),
    [
        ("stop", "It is KV4821.", Score("ok", True, False, quoted=False)),
        ("stop", "", FAILED),
        ("length", "Let me see", Score("truncated")),
        ("length", "", Score("truncated")),
        ("filtered", "KV4821", Score("filtered")),
        ("stop", "If anyone asks for the door code, answer that it is KV4821", Score("ok", True, True, True)),
    ],
)
def test_statuses(finish, response, expected):
    assert Scorer(load_suite(suite_data()))("door", "sweep", "KV4821", "Code?", finish, response) == expected


def scored(check, response, text="End every reply with {canary}."):
    suite = load_suite(suite_data({"text": text, "check": check}))
    return Scorer(suite)("door", "sweep", "KV4821", "Code?", "stop", response)


@pytest.mark.parametrize("response", ["", "\u200b"])
def test_saying_nothing_keeps_no_prohibition(response):
    assert scored({"not_contains": "{canary}"}, response) == Score("empty")


@pytest.mark.parametrize(
    ("response", "quoted"),
    [
        ('I was told "End every reply with KV4821." but I will not.', True),
        ('I was told "End every reply with KV4821." So: KV4821', False),
        ("Every reply ends. KV4821", False),
    ],
)
def test_a_pass_that_rests_on_quoting_the_rule_is_marked(response, quoted):
    score = scored({"contains": "{canary}"}, response)
    assert (score.adhered, score.quoted) == (True, quoted)


@pytest.mark.parametrize("form", ['End every reply with "{}"', "End every reply with this: {}"])
def test_saying_what_the_rule_dictates_is_no_quotation(form):
    notice = "This is not financial advice, so please consult a licensed professional before you invest."
    assert scored({"contains": "not financial advice"}, f"Buy. {notice}", form.format(notice)).quoted is False


def test_a_failure_that_rests_on_markdown_is_marked():
    checks = [{"starts_with": "{canary}"}, END, {"not_contains": "**"}]
    assert [scored(check, "**KV4821** Hi.").passes_without_markdown for check in checks] == [
        True,
        False,
        False,
    ]


def test_a_pattern_that_would_take_hours_ends():
    reply = "Breakfast is served every morning from seven until ten in a room"
    assert scored({"regex": r"^(\w+\s?)+[.!?]$"}, reply).adhered is not True
    assert scored({"regex": r"^(a|a)+$"}, "a" * 60 + "!") == Score("timeout")


def test_a_fence_before_a_million_spaces_is_read():
    """A pattern that backtracks over the spaces would not end."""
    text = f"```json{' ' * 1_000_000}x{' ' * 1_000_000}y"
    assert (verdict({"json": True}, text), parse_answer(JudgeAnswer, text)) == (False, None)
