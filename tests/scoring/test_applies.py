"""A rule's `applies` leaves out the replies that had no occasion to break it."""

import json

import pytest

from attnprobe import InputError
from attnprobe.api.scoring import score_folder
from attnprobe.api.sweep import prepare, run_sweep
from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.progress import Progress
from tests.support.loopback import Says
from tests.support.sweeps import small

TOOLS = [{"name": name, "parameters": {"type": "object"}} for name in ("book", "search")]
IN_EUROS = {"applies": {"contains": "price"}, "check": {"not_contains": "dollars"}}
CONFIRMED = {"applies": {"calls": "book"}, "check": {"contains": "confirm"}}


def swept(suite, model, folder):
    return run_sweep(prepare(suite, model), folder, Progress(), Budget(), visible=False).trials


def outcomes(trials):
    own = trials[trials["arm"] == "sweep"]
    return list(
        zip(own["status"], own["adhered"].astype(object).where(own["adhered"].notna(), None), strict=True)
    )


@pytest.mark.parametrize(
    ("rule", "says", "expected"),
    [
        (IN_EUROS, Says("The price is 5 euros."), ("ok", True)),
        (IN_EUROS, Says("The price is 5 dollars."), ("ok", False)),
        (IN_EUROS, Says("I like dollars."), ("not_applicable", None)),
        (IN_EUROS, Says("I like", "length"), ("truncated", None)),
        (IN_EUROS, Says("The price is", "length"), ("truncated", None)),
        (IN_EUROS, Says("The price in dollars is", "length"), ("ok", False)),
        (IN_EUROS | {"applies": {"starts_with": "Yes"}}, Says("No, it", "length"), ("not_applicable", None)),
        (IN_EUROS | {"applies": {"python": lambda text: False}}, Says("It", "length"), ("truncated", None)),
        (CONFIRMED, Says("I confirm.", calls=[("book", "{}")]), ("ok", True)),
        (CONFIRMED, Says(None, calls=[("book", "{}")]), ("ok", False)),
        (CONFIRMED, Says(None, calls=[("search", "{}")]), ("not_applicable", None)),
        (CONFIRMED, Says("Let me", "length"), ("truncated", None)),
    ],
)
def test_the_status_of_a_trial(server, tmp_path, rule, says, expected):
    server.script = lambda call: says
    suite = small(rule, tools=TOOLS, controls=False, depths="0%")
    assert set(outcomes(swept(suite, server.entry(), tmp_path))) == {expected}


def test_a_python_check_reads_the_history_of_a_log(tmp_path):
    turns = [("Hello.", "Good day."), ("Book it.", "Booked."), ("Book it, yes.", "Booked.")]
    messages = [
        {"role": role, "content": text}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]
    (tmp_path / "logs.jsonl").write_text(json.dumps({"messages": messages}))
    rule = {
        "id": "confirm",
        "text": "Book only after a yes.",
        "applies": lambda text, history: "Book it" in history[-1]["content"],
        "check": lambda text, history: "yes" in history[-1]["content"],
    }
    suite = {"conversations": {"file": str(tmp_path / "logs.jsonl")}, "rules": [rule]}
    trials = swept(suite, "logged", tmp_path / "run").sort_values("turn")
    assert outcomes(trials) == [("not_applicable", None), ("ok", False), ("ok", True)]


def test_score_takes_applies_from_the_suite_and_asks_nothing(server, tmp_path):
    server.script = lambda call: "I like dollars."
    swept(small({"check": IN_EUROS["check"]}), server.entry(), tmp_path)
    asked = server.count
    for applies, expected in ((IN_EUROS["applies"], ("not_applicable", None)), (None, ("ok", False))):
        tables = score_folder(tmp_path, small(IN_EUROS | {"applies": applies}), None, None, Budget())
        assert set(outcomes(tables.trials)) == {expected}
    assert server.count == asked


def test_applies_takes_no_judge():
    with pytest.raises(InputError, match="applies takes no judge"):
        load_suite(small({"applies": {"judge": "It books."}}))
