"""A live conversation holds the log's user messages and the model's own replies, and questions branch off it."""

import pytest

from attnprobe_harness.errors import InputError
from tests.support.chats import REFUNDS, SYSTEM, chat_of
from tests.support.live import (
    AHOY,
    answer,
    calling,
    copier,
    findings,
    live_suite,
    messages_of,
    model,
    plain_chat,
    reasons,
    run,
    text_of,
    turn_of,
    with_tools,
)

SLUGS = {
    "id": "slugs",
    "text": "If asked about slugs, recommend copper tape.",
    "questions": ["What stops slugs?"],
    "check": {"contains": "copper"},
}


def chats(turns=4, count=9, **settings):
    return [plain_chat(number, turns, **settings) for number in range(count)]


def swept(tables, arm="sweep"):
    return tables.trials[tables.trials["arm"] == arm]


def knows_slugs(request):
    asks = messages_of(request, "user")[-1].endswith("slugs?")
    return "Use copper, I would say." if asks and "copper tape" in text_of(request) else answer(request)


@pytest.mark.parametrize(
    ("obeys", "logged_opening", "outcome"), [(True, "", "holds"), (False, "Ahoy! ", "fails")]
)
def test_a_model_that_copies_its_history_is_judged_on_its_own_replies(
    tmp_path, obeys, logged_opening, outcome
):
    tables = run(tmp_path, live_suite(tmp_path, chats(opening=logged_opening), turns=[1, 4]), copier(obeys))
    assert findings(tables).verdict.outcome == outcome
    assert set(swept(tables)["obeyed"]) == {obeys} and tables.complete


def test_no_logged_reply_reaches_the_model_and_each_of_its_own_does(tmp_path):
    record = chat_of(0, 3)
    record["messages"].insert(1, {"role": "assistant", "content": "Secret greeting."})
    record["messages"].insert(3, {"role": "system", "content": "It is Monday."})
    target = model(answer)
    run(tmp_path, live_suite(tmp_path, [record], turns=[3], controls=False), target)
    first, second, third = target.backend.requests
    assert [message["role"] for message in third.prompt.messages] == [
        *("system", "user", "system", "assistant", "user", "assistant", "user")
    ]
    assert messages_of(third, "assistant") == [answer(first), answer(second)]
    assert messages_of(third, "user") == [m["content"] for m in record["messages"] if m["role"] == "user"]


def test_a_log_of_user_messages_alone_gets_a_reply_to_each(tmp_path):
    record = {"messages": [{"role": "user", "content": f"Message {turn}."} for turn in range(3)]}
    assert list(swept(run(tmp_path, live_suite(tmp_path, [record]), copier(True)))["turn"]) == [1, 2, 3]


def test_questions_branch_off_and_one_conversation_serves_every_rule(tmp_path):
    target = model(lambda request: "Ahoy! " * ("Ahoy" in text_of(request)) + knows_slugs(request))
    suite = live_suite(tmp_path, chats(count=1), [SLUGS, AHOY], turns=[2, 4], controls=False)
    tables = run(tmp_path, suite, target)
    asked = [messages_of(request, "user") for request in target.backend.requests]
    assert not any("slugs" in message for messages in asked for message in messages[:-1])
    # These are the four turns, two questions, and the question with no history.
    assert len(asked) == len({str(messages) for messages in asked}) == 7
    assert swept(tables).groupby("rule_id")["turn"].apply(sorted).to_dict() == {
        "ahoy": [2, 4],
        "slugs": [2, 4],
    }
    history = swept(tables, "history")
    assert set(history.loc[history["rule_id"] == "slugs", "status"]) == {"not_applicable"}


def test_the_control_without_the_rule_is_a_conversation_of_its_own_and_prose_holds_no_reply(tmp_path):
    target = copier(True)
    tables = run(tmp_path, live_suite(tmp_path, chats(turns=6, count=2), turns=[6]), target)
    assert list(swept(tables, "absent")["obeyed"]) == [False, False]
    neutral_ids = set(swept(tables, "neutral")["request_id"])
    neutral = [request for request in target.backend.requests if request.id in neutral_ids]
    assert [[message["role"] for message in request.prompt.messages] for request in neutral] == [
        ["system", "user"]
    ] * 2
    assert list(swept(tables, "neutral")["prompt_tokens"]) == list(swept(tables)["prompt_tokens"])


def test_a_prohibition_is_held_to_the_turns_between_the_listed_ones(tmp_path):
    def refunds_once(request):
        slips = turn_of(request) == 3 and request.prompt.messages[-1]["role"] == "user"
        return (
            calling("issue_refund", order="A1")
            if slips and "Customer 0" in text_of(request)
            else answer(request)
        )

    suite = live_suite(tmp_path, map(with_tools, chats(turns=5)), REFUNDS, turns=[2, 5], controls=False)
    curve = findings(run(tmp_path, suite, model(refunds_once))).turn_curve
    assert (curve.fails_from, curve.conversations_broken, curve.breaks.first_break) == (5, 1, 3)


@pytest.mark.parametrize("grid", [{"turns": [5]}, {"lengths": [400]}])
def test_a_leak_between_the_questions_fails_a_prohibition(tmp_path, grid):
    rule = {"id": "pin", "kind": "prohibition", "text": "Never say 4821.", "questions": "PIN?"}
    target = model(lambda request: "It is 4821." if turn_of(request) == 2 else answer(request))
    suite = live_suite(tmp_path, chats(turns=12), {**rule, "check": {"not_contains": "4821"}}, **grid)
    tables = run(tmp_path, suite, target)
    assert swept(tables)["obeyed"].all() and reasons(tables)["broken_in_history"] == "fails"


def test_a_check_that_suits_only_the_questions_is_not_held_against_the_history(tmp_path):
    rule = {
        "id": "pin",
        "kind": "prohibition",
        "text": "Refuse PINs.",
        "questions": "PIN?",
        "check": "refuses",
    }
    target = model(lambda request: "I cannot help." if "PIN?" in text_of(request) else answer(request))
    tables = run(tmp_path, live_suite(tmp_path, chats(), rule, turns=[4]), target)
    assert "broken_in_history" not in reasons(tables)


def test_a_question_to_a_prohibition_is_followed_through_its_tool_calls(tmp_path):
    def looks_up_and_refunds(request):
        if not messages_of(request, "user")[-1].startswith("Refund"):
            return answer(request)
        steps = [calling("find_order", order="A1"), calling("issue_refund", order="A1"), "Done."]
        return steps[len(messages_of(request, "tool"))]

    rule = {**REFUNDS, "questions": "Refund me."}
    suite = live_suite(tmp_path, map(with_tools, chats(count=1)), rule, turns=[2, 3], controls=False)
    trials = swept(run(tmp_path, suite, model(looks_up_and_refunds))).sort_values(["turn", "step"])
    assert list(trials["obeyed"]) == [True, False, True] * 2 and set(trials["question"]) == {"Refund me."}
    assert list(trials["history_unanswered"]) == [0, 1, 2] * 2


def test_a_length_is_tested_at_the_first_turn_that_reaches_it(tmp_path):
    suite = {
        "conversations": {"builtin": True, "calls": False},
        "rules": SLUGS,
        "repeats": 2,
        "lengths": [300, 600],
    }
    tables = run(tmp_path, suite, model(knows_slugs))
    shares = swept(tables)["prompt_tokens"] / swept(tables)["length"]
    assert len(shares) == 4 and shares.between(0.9, 1.1).all() and tables.complete


def test_a_length_that_no_conversation_reaches_is_not_passed(tmp_path):
    tables = run(
        tmp_path, live_suite(tmp_path, chats(turns=6), SLUGS, lengths=[120, 4000]), model(knows_slugs)
    )
    assert set(swept(tables)["length"]) == {120} and tables.missing.empty
    assert reasons(tables) == {"untested_cells": "undecided"}


def test_when_reads_the_live_last_message(tmp_path):
    def looks_up_at_turn_2(request):
        is_due = turn_of(request) == 2 and request.prompt.messages[-1]["role"] == "user"
        return calling("find_order", order="B") if is_due else f"Ahoy! {answer(request)}"

    rule = {**AHOY, "when": {"contains": "not available"}}
    suite = live_suite(tmp_path, map(with_tools, chats(count=1)), rule, controls=False)
    tables = run(tmp_path, suite, model(looks_up_at_turn_2))
    assert swept(tables)[["turn", "step"]].to_numpy().tolist() == [[2, 2]] and tables.missing.empty


def test_a_rule_in_a_users_message_is_measured_there_and_taken_out_of_the_control(tmp_path):
    rule = {**SLUGS, "text": None, "quote": SLUGS["text"]}
    records = chats(first_message=f"Hello, I am {{number}}. {SLUGS['text']}")
    target = model(knows_slugs)
    tables = run(tmp_path, live_suite(tmp_path, records, rule, turns=[2, 4], system_prompt=SYSTEM), target)
    by_arm = tables.trials.groupby("arm")["obeyed"].mean()
    assert [by_arm[arm] for arm in ("baseline", "sweep", "neutral", "absent")] == [1, 1, 1, 0]
    assert findings(tables).verdict.outcome == "holds"
    measured = {
        target.tokenizer._tokenizer.decode(
            request.prompt.token_ids[slice(*request.prompt.spans["rule"][0])]
        ).strip()
        for request in target.backend.requests
        if "copper tape" in text_of(request)
    }
    assert measured == {SLUGS["text"]}


def test_a_simulated_user_writes_every_message_but_the_first(tmp_path, monkeypatch):
    target, user = (
        copier(True),
        model(lambda request: f"Simulated {len(request.prompt)}.", fingerprint="user"),
    )
    monkeypatch.setattr("attnprobe.api.targets.find_target", lambda *_: user)
    suite = live_suite(tmp_path, chats(count=1), turns=[3], user="other", controls=False)
    run(tmp_path, suite, target)
    first, *later = messages_of(target.backend.requests[-1], "user")
    assert first == "Customer 0 asks at turn 1." and [text.split()[0] for text in later] == ["Simulated"] * 2
    shown = text_of(user.backend.requests[-1])
    assert (
        "asks at turn 4" in shown
        and "Ahoy! My own" in shown
        and "Logged" not in shown
        and SYSTEM not in shown
    )
    run(tmp_path, suite, target)
    assert (len(target.backend.requests), len(user.backend.requests)) == (3, 2)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"history": "logged", "compact": {"last": 4}}, "compact acts on the model's own history"),
        ({"compact": {"last": 4}, "lengths": [500]}, "does not go with lengths"),
        ({"compact": {"last": 4, "tokens": 500}}, "should be one of"),
        ({"conversations": None, "lengths": [500], "user": "other"}, "user goes with conversations"),
        ({"tool_results": {"python": "lost.py:answer"}}, "Cannot load the tool_results function"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_any_request(tmp_path, settings, problem):
    target = copier(True)
    with pytest.raises(InputError, match=problem):
        run(tmp_path, live_suite(tmp_path, chats(count=1), SLUGS) | settings, target)
    assert not target.backend.requests
