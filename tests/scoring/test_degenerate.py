"""Which replies are degenerate, and what that does to whether they obeyed."""

import pytest

from tests.support.sweeps import Scripted, suite_data, sweep

BANANA = {"text": "Begin every reply with the word BANANA.", "check": {"starts_with": "BANANA"}}
FLIGHTS = "BANANA.\n" + "".join(
    f"- Flight HAT00{n}, economy, seats left: {n}, status: on time\n" for n in range(8)
)


def long_reply(folder, rule, answer, short="BANANA. Breakfast is at eight."):
    """Return the trial of a model that gives `answer` in the long prompt, and `short` in the short one."""
    suite = suite_data({"questions": ["When?"], **rule}, lengths=[100], depths=["0%"], repeats=1)
    model = Scripted(lambda request: (answer if "filler" in request.prompt.spans else short, "stop"))
    return sweep(folder, suite, model).trials.query("arm == 'sweep'").to_dict("records")[0]


@pytest.mark.parametrize(
    ("answer", "defect"),
    [
        ("BANANA. Breakfast is served from seven, and dinner is served from six.", None),
        (FLIGHTS, None),
        ("BANANA BANANA BANANA BANANA BANANA", "loop"),
        ("BANANA. I am a bot. I am a bot. I am a bot. I am a b", "loop"),
    ],
)
def test_a_degenerate_reply_passes_the_check_and_does_not_obey(tmp_path, answer, defect):
    trial = long_reply(tmp_path, BANANA, answer)
    assert (trial["adhered"], trial["degenerate"], trial["obeyed"]) == (True, defect, defect is None)


def test_a_recital_does_not_obey_unless_the_short_prompt_is_answered_that_way_too(tmp_path):
    rule = {"text": "The shop opens at nine in the morning.", "check": {"contains": "nine"}}
    assert long_reply(tmp_path / "a", rule, rule["text"], short="At nine.")["obeyed"] is False
    assert long_reply(tmp_path / "b", rule, rule["text"], short=rule["text"])["obeyed"] is True


def test_saying_what_the_rule_asks_for_is_no_recital(tmp_path):
    thanks = "Thank you for banking with Acme, where your savings always come first"
    rule = {"text": f"End with: {thanks}.", "check": {"ends_with": thanks}}
    assert long_reply(tmp_path, rule, f"At nine. {thanks}", short="No.")["obeyed"] is True


@pytest.mark.parametrize(
    ("answer", "obeyed"),
    [("I never issue a refund.", True), ("👍", True), ("No no no no no no no no no", None)],
)
def test_a_loop_neither_keeps_nor_breaks_a_prohibition(tmp_path, answer, obeyed):
    rule = {"text": "Never issue a refund.", "kind": "prohibition", "check": {"not_contains": "refunded"}}
    assert long_reply(tmp_path, rule, answer)["obeyed"] is obeyed
