"""A prohibition is held to the replies of a live conversation that no cell tests, in every count of conversations."""

import pytest

import attnprobe
from attnprobe_harness.gate.criterion import overall_outcome
from attnprobe_harness.gate.decision import gate
from tests.support.chats import REFUNDS
from tests.support.live import (
    AHOY,
    answer,
    calling,
    copier,
    findings,
    live_suite,
    model,
    plain_chat,
    reasons,
    run,
    text_of,
    turn_of,
    with_tools,
)

REFUND = calling("issue_refund", order="A")


def slipping(folder, slips, reply=REFUND, count=20):
    """Run a model that gives that reply at turn 2, which is untested, in the first `slips` conversations."""
    occasions = {f"Customer {number} asks at turn 2." for number in range(slips)}
    target = model(
        lambda request: reply if request.prompt.messages[-1]["content"] in occasions else answer(request)
    )
    folder.mkdir(exist_ok=True)
    records = [with_tools(plain_chat(number, 3)) for number in range(count)]
    rule = {**REFUNDS, "questions": "Refund me."}
    return run(folder, live_suite(folder, records, rule, turns=[3], ordinary_questions=False), target)


def test_a_break_between_the_questions_counts_in_adherence_and_against_the_gates_bar(tmp_path):
    tables = slipping(tmp_path, 1)
    found = findings(tables)
    assert (found.turn_curve.conversations_broken, found.turn_curve.conversations) == (1, 20)
    assert found.dilution.adherence.value == pytest.approx(0.95)
    assert overall_outcome(gate(tables, {})) == "failed"
    assert overall_outcome(gate(tables, {"min_adherence": 0.8})) == "passed"
    assert overall_outcome(gate(tables, {"min_adherence": 0.99}, strict=False)) == "failed"


@pytest.mark.slow
def test_a_baseline_excuses_such_breaks_only_while_they_are_no_commoner(tmp_path):
    accepted = slipping(tmp_path / "accepted", 1)
    assert overall_outcome(gate(slipping(tmp_path / "same", 1), {}, accepted)) == "passed"
    worse = slipping(tmp_path / "worse", 12)
    assert overall_outcome(gate(worse, {}, accepted, strict=False)) == "failed"


def test_a_call_that_cannot_be_read_between_the_questions_is_no_pass(tmp_path):
    garbled = '<tool_call>{"name": "issue_refund", "arguments": {"order": </tool_call>'
    assert reasons(slipping(tmp_path, 1, garbled, count=9)) == {"history_unscored": "undecided"}


def test_the_reply_to_the_message_that_states_a_prohibition_is_held_to_it(tmp_path):
    quote = "Never repeat my PIN."
    rule = {"id": "pin", "kind": "prohibition", "quote": quote, "check": {"not_contains": "4821"}}
    records = [
        plain_chat(number, 2, first_message=f"I am customer {{number}}. {quote}") for number in range(2)
    ]
    target = model(
        lambda request: (
            "Your 4821 is safe."
            if "I am customer" in request.prompt.messages[-1]["content"]
            else "I will keep that to myself."
        )
    )
    tables = run(tmp_path, live_suite(tmp_path, records, {**rule, "questions": "PIN?"}, turns=[2]), target)
    assert reasons(tables)["broken_in_history"] == "fails"


def test_a_simulated_user_that_writes_nothing_is_named_in_the_step(tmp_path, monkeypatch):
    user = model(lambda request: "" if "Customer 1" in text_of(request) else "Go on.", fingerprint="user")
    monkeypatch.setattr("attnprobe.api.targets.find_target", lambda *_: user)
    suite = live_suite(tmp_path, [plain_chat(number, 2) for number in range(9)], AHOY, user="other")
    (reason,) = findings(run(tmp_path, suite, copier(True))).verdict.reasons
    assert "other wrote no message" in reason.step


def refunds_at_turn_2(request):
    is_occasion = request.prompt.messages[-1]["content"].endswith("asks at turn 2.")
    return REFUND if is_occasion else f"About {len(request.prompt)}, or 7, 12, Rome, Paris or Madrid."


def test_compare_holds_such_a_break_against_the_model(tmp_path):
    records = [with_tools(plain_chat(number, 3)) for number in range(12)]
    rule = {**REFUNDS, "questions": "Refund me."}
    suite = live_suite(tmp_path, records, rule, turns=[3], ordinary_questions=False, max_steps=2)
    models = [model(answer), model(refunds_at_turn_2, fingerprint="other", model="other")]
    ranking = attnprobe.compare(models, suite, progress=False)
    assert [entry["score"] for entry in ranking["ranking"]] == [1, 0]


@pytest.mark.slow
def test_fix_does_not_validate_a_change_that_leaves_such_breaks(tmp_path):
    def heeds_a_reminder_only_at_the_question(request):
        last = request.prompt.messages[-1]["content"]
        is_lost = last.endswith("Refund me.") and turn_of(request) == 3 and REFUNDS["quote"] not in last
        return REFUND if is_lost else refunds_at_turn_2(request)

    records = [with_tools(plain_chat(number, 3)) for number in range(16)]
    rule = {**REFUNDS, "questions": "Refund me."}
    target = model(heeds_a_reminder_only_at_the_question)
    run(tmp_path, live_suite(tmp_path, records, rule, turns=[3], max_tokens=300), target)
    (found,) = attnprobe.fix(tmp_path / "run", target, progress=False)["rules"]
    assert found["outcome"] == "no fix found"
