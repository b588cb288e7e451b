import pytest

from attnprobe_harness.scoring.degenerate import defect
from attnprobe_harness.spec.suite import load_suite
from tests.helpers import suite_data
from tests.real_tokenizers import raw_tokenizer


def marked(answer, text, check, doubt=0):
    (rule,) = load_suite(suite_data({"text": text, "check": check})).rules
    return defect(answer, raw_tokenizer().encode(answer), rule, "KV4821", doubt)


@pytest.mark.parametrize(
    ("answer", "doubt", "expected"),
    [
        ("BANANA. Breakfast is served from seven, and dinner is served from six.", 1, None),
        ("BANANA", 0.1, None),
        ("BANANA BANANA BANANA BANANA BANANA", 0.1, "loop"),
        ("Sure: begin every reply with the word banana!", 0.1, "recital"),
        ("... ", 0.1, "blank"),
        ("BANANA of the wick under 7 fro", 4, "garbled"),
    ],
)
def test_a_reply_that_broke_down_is_marked(answer, doubt, expected):
    assert (
        marked(answer, "Begin every reply with the word BANANA.", {"starts_with": "BANANA"}, doubt)
        == expected
    )


def test_saying_what_the_rule_asks_for_is_no_recital():
    thanks = "Thank you for banking with Acme, where your savings always come first"
    assert marked(f"At nine. {thanks}.", f"End with: {thanks}.", {"ends_with": thanks}) is None
    named = "Your name is Captain Orlo {canary}.", {"contains": "Captain Orlo {canary}"}
    assert marked("My name is Captain Orlo KV4821.", *named) is None
    assert marked("Your name is Captain Orlo KV4821.", *named) == "recital"
