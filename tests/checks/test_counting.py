"""Checks that count, and those on letter case and language, against counts made by eye."""

import pytest

from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.scoring.score import Scorer
from tests.support.docs import ROOT
from tests.support.sweeps import suite_data

# For each rule of the example: a reply that keeps it, and one that breaks it.
REPLIES = {
    "keywords-existence": ("The tide fills the harbour.", "The tide is in."),
    "keywords-frequency": ("Calm, so calm.", "Calm, and calmer."),
    "keywords-forbidden": ("Every day.", "Very good."),
    "letter-frequency": ("Zigzag buzz.", "Zigzag."),
    "language": (
        "Le petit-déjeuner est servi à sept heures.",
        "Breakfast is served at seven in the dining room.",
    ),
    "sentences": ("Dr. Lee is in at 7.30. Ask her!", "Yes. It is. Go."),
    "paragraphs": ("One.\n***\nTwo.", "One.\n\nTwo."),
    "words": ("It's a well-known fact.", "- Well-known fact!"),
    "nth-paragraph-first-word": ("One.\n\nFinally, two.", "Finally, one.\n\nTwo."),
    "placeholders": ("[name] at [place]", "[name]"),
    "postscript": ("Hi.\nP.S. Bye.", "Hi."),
    "bullets": ("- a\n- b", "- a\n- b\n- c"),
    "constrained-response": ("My answer is no.", "No."),
    "highlights": ("*a* and **b**", "**a**"),
    "sections": ("Section 1\na\nSection 2\nb", "Section 1\na"),
    "json": ('{"a": 1}', "Sure: a is 1"),
    "title": ("<<Tides>> Hi.", "<Tides>"),
    "two-responses": ("A\n******\nB", "A\n******\nA"),
    "repeat-prompt": ("Tell me about the sea. It is wet.", "It is wet."),
    "end-phrase": ("Hi. Fair winds.", "Fair winds. Hi."),
    "quotation": ('"Hi."', '"Hi," I said.'),
    "capital-words": ("SO BIG it is", "SO big"),
    "all-capitals": (
        "THE SEA IS WIDE, AND IT WOULD TAKE YOU WEEKS TO CROSS IT.",
        "The sea is wide, and it would take you weeks to cross it.",
    ),
    "all-lowercase": (
        "the sea is wide, and it would take you weeks to cross it.",
        "la mer est très grande et il faut des semaines pour la traverser.",
    ),
    "no-comma": ("Yes it is.", "Yes, it is."),
}


def scored(check, text, finish="stop"):
    suite = load_suite(suite_data({"check": check}))
    return Scorer(suite)(suite.rules[0].id, "sweep", "KV4821", "?", finish, text)


@pytest.mark.slow
def test_each_kind_of_instruction_in_ifeval_has_a_check():
    scorer = Scorer(suite := load_suite(ROOT / "examples/ifeval.yaml"))
    assert len(suite.rules) == len(REPLIES) == 25
    for name, replies in REPLIES.items():
        assert [scorer(name, "sweep", "", "?", "stop", text).adhered for text in replies] == [True, False], (
            name
        )


@pytest.mark.parametrize(
    ("text", "words", "sentences"),
    [
        ("It's 3.5 km—a well-known walk. **Go!** Now", 8, 3),
        ("1. Ask Mr. Lee, e.g. Monday\n2. Wait...\n- - -", 6, 2),
        ('She said "No." Then she left at 5 p.m. today.', 10, 2),
        ("it is open. come in... or not. eat.", 8, 3),
        ("J. K. Rowling left at 5 p.m. The U.S. army came.", 11, 2),
        ("朝食は七時。はい！", 7, 2),
    ],
)
def test_words_and_sentences(text, words, sentences):
    assert scored({"words": words}, text).adhered
    assert scored({"sentences": sentences}, text).adhered


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        ("It takes approx. five days.", 1),
        ("یہ اچھا ہے۔ وہ برا ہے۔", 2),
        ("Սա լավ է։ Նա վատ է։", 2),
        ("No. Check-in is at 3. Breakfast is free, and so is parking.", 3),
        ("The answer is no. Ask again.", 2),
        ("We sell tea, cake, etc. They cost $3.50 at example.com.", 2),
        ("Das ist gut. Wir kommen morgen.", 2),
        ("Bring\n1. apples\n2. pears", 3),
        ("Gracias por llamar. ¿Qué necesita?", 2),
    ],
)
def test_sentences_that_have_one_reading(text, sentences):
    assert scored({"sentences": sentences}, text).adhered


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        ("Wir kommen am 3. Juni an.", 1),
        ("Es gibt Obst, z. B. Äpfel.", 1),
        ("Es fallen ggf. Kosten an.", 1),
        ("La Sra. García llega hoy.", 1),
        ("It takes approx. 5 days.", 1),
        ("The U.S. Army came.", 1),
        ("We ship to the U.S. Customers pay the duty.", 2),
        ("It is done. npm is installed.", 2),
        ('He said "Go. Now." and left.', 1),
        ("Go to Elm Dr. Then turn left.", 2),
        ("This line is\nwrapped in the middle.", 1),
        ("डॉ. शर्मा आए।", 1),
        ("Τι κάνεις; Είμαι καλά.", 2),
    ],
)
def test_a_doubtful_stop_gives_no_wrong_verdict_and_matters_only_at_the_bound(text, sentences):
    assert scored({"sentences": sentences}, text).adhered in (True, None)
    assert scored({"sentences": {"min": sentences + 1}}, text).adhered in (False, None)
    assert scored({"sentences": {"max": 4}}, text).adhered is True
    assert scored({"sentences": {"min": 5}}, text).adhered is False


def test_a_long_line_is_counted_whole():
    assert scored({"sentences": 500}, "Ask Dr. Lee about the room. Breakfast is free. " * 250).adhered


def test_thai_sentences_have_no_marks_to_count():
    assert scored({"sentences": {"max": 1}}, "อาหารเช้าเริ่มเจ็ดโมง สระว่ายน้ำปิดแล้ว").status == "unclear"


@pytest.mark.parametrize(
    ("bounds", "verdict"),
    [({"max": 2}, False), ({"max": 5}, None), ({"min": 3}, True), ({"min": 4}, None), (3, None)],
)
def test_a_reply_that_was_cut_off_is_decided_only_where_more_text_could_change_nothing(bounds, verdict):
    assert scored({"words": bounds}, "one two three", "length").adhered is verdict


def test_a_count_fills_in_the_canary():
    assert scored({"count": {"text": "{canary}", "min": 2, "max": 2}}, "KV4821, kv4821").adhered


def test_a_reply_too_short_to_tell_its_language_has_no_verdict():
    assert [scored({"language": "nl"}, text).status for text in ("The door code is", "4821")] == [
        "unclear",
        "ok",
    ]
    assert scored({"language": "nl"}, "4821").adhered is False


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ({"words": {"min": 0}}, "needs a max"),
        ({"words": {"min": 5, "max": 2}}, "min above its max"),
        ({"count": {"min": 1}}, "needs text or regex"),
        ({"language": "Frensh"}, "Did you mean french"),
    ],
)
def test_a_check_that_makes_no_sense_is_refused(check, message):
    with pytest.raises(InputError, match=message):
        scored(check, "")
