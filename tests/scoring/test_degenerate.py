import pytest

from harness.scoring.degenerate import defect
from tests.real_tokenizers import raw_tokenizer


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
    tokens = raw_tokenizer().encode(answer)
    assert defect(answer, tokens, "Begin every reply with the word BANANA.", doubt) == expected
