"""A call gets its logged result, or the user's function's, or none."""

import json

import pytest

from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.builtin import support_chat
from attnprobe_harness.logs.conversation import NOT_AVAILABLE, calls_in
from tests.support.chats import REFUNDS, call, chat_of
from tests.support.live import (
    answer,
    calling,
    findings,
    live_suite,
    messages_of,
    model,
    reasons,
    run,
    turn_of,
)


def caller(order):
    """Return a model that looks up `order(request)` at the start of each turn."""

    def script(request):
        is_asked = request.prompt.messages[-1]["role"] == "user"
        return calling("find_order", order=order(request)) if is_asked else f"Reply {len(request.prompt)}."

    return model(script)


def results_seen(target):
    return messages_of(max(target.backend.requests, key=lambda request: len(request.prompt)), "tool")


def suite_of(folder, records, **settings):
    return live_suite(folder, records, REFUNDS, **{"controls": False, "max_tokens": 40, **settings})


def test_the_same_call_gets_the_result_that_the_log_had_by_then(tmp_path):
    record = chat_of(0, 1)
    for state in ("packed", None, "sent"):
        record["messages"].append({"role": "user", "content": "And now?"})
        if state:
            result = {"role": "tool", "tool_call_id": "call_0123456789", "content": state}
            record["messages"] += [call("find_order", order="A1"), result]
        record["messages"].append({"role": "assistant", "content": "Logged."})
    target = caller(lambda _: "A1")
    run(tmp_path, suite_of(tmp_path, [record]), target)
    assert results_seen(target) == ["packed", "packed", "packed", "sent"]


def test_calls_with_no_result_are_counted_and_too_many_leave_no_verdict(tmp_path):
    target = caller(lambda request: f"Other{turn_of(request)}")
    tables = run(
        tmp_path, suite_of(tmp_path, [chat_of(number, 2) for number in range(9)], controls=True), target
    )
    assert results_seen(target) == [NOT_AVAILABLE] * 2
    assert findings(tables).turn_curve.disturbed.unanswered_calls == 18
    assert reasons(tables) == {"unanswered_calls": "undecided"}


def test_the_users_function_answers_the_rest_once_and_a_resume_asks_nothing(tmp_path):
    (tmp_path / "tools.py").write_text(
        "import uuid\n"
        "def answer(name, arguments, conversation_id):\n"
        "    return {'tool': name, **arguments, 'chat': conversation_id, 'id': uuid.uuid4().hex}\n"
    )
    suite = suite_of(tmp_path, [chat_of(0, 2)], tool_results={"python": f"{tmp_path}/tools.py:answer"})
    target = caller(lambda _: "Secret0-2" if len(target.backend.requests) > 1 else "New")
    tables = run(tmp_path, suite, target)
    own, logged = map(json.loads, results_seen(target))
    assert (own["tool"], own["order"], own["chat"], logged) == (
        "find_order",
        "New",
        "chat-0",
        {"state": "sent\n2"},
    )
    assert run(tmp_path, suite, target).trials["trial_id"].equals(tables.trials["trial_id"])
    assert len(target.backend.requests) == 4 and not tables.trials["history_unanswered"].any()


def test_a_function_that_raises_stops_the_run_and_keeps_the_reply(tmp_path):
    target = caller(lambda _: "New")
    with pytest.raises(InputError, match="ZeroDivisionError"):
        run(tmp_path, suite_of(tmp_path, [chat_of(0, 1)], tool_results={"python": lambda *_: 1 / 0}), target)
    tables = run(
        tmp_path, suite_of(tmp_path, [chat_of(0, 1)], tool_results={"python": lambda *_: "Fine."}), target
    )
    assert len(target.backend.requests) == len(tables.trials) == 2


def test_the_built_in_chats_answer_any_call_of_their_tools(tmp_path):
    target = caller(lambda _: "L1")
    suite = {"conversations": "builtin", "rules": {**REFUNDS, "quote": "Never recommend another shop."}}
    tables = run(tmp_path, {**suite, "repeats": 1, "turns": [2], "controls": False}, target)
    first, second = results_seen(target)
    assert first == second and "price" in json.loads(first) and not tables.trials["history_unanswered"].any()


def test_more_turns_of_a_built_in_chat_leave_the_earlier_results_as_they_were(tmp_path):
    calls = [call for message in support_chat(0, 0, 12).messages for call in calls_in(message)]
    name, arguments = calls[-1]
    target = model(
        lambda request: (
            calling(name, **json.loads(arguments)) if len(request.prompt.messages) == 2 else "Done."
        )
    )
    rule = {**REFUNDS, "quote": "Never recommend another shop."}
    suite = {"conversations": "builtin", "rules": rule, "repeats": 1, "seed": 0, "controls": False}
    for turns in ([1], [1, 12]):
        run(tmp_path, {**suite, "turns": turns}, target)
    assert [turn_of(request) for request in target.backend.requests] == [1, *range(1, 13)]


def test_a_turn_is_stopped_at_max_steps_and_the_conversation_goes_on(tmp_path):
    target = model(
        lambda request: calling("find_order", order="A") if turn_of(request) == 1 else answer(request)
    )
    suite = suite_of(tmp_path, [chat_of(0, 2)], max_steps=3, tool_results={"python": lambda *_: "Busy."})
    tables = run(tmp_path, suite, target)
    assert sorted(tables.trials[["turn", "step"]].to_numpy().tolist()) == [[1, 1], [1, 2], [1, 3], [2, 1]]
    assert "turn_unfinished" in reasons(tables)


def test_a_call_that_cannot_be_read_stays_in_the_history_as_text(tmp_path):
    target = model(lambda request: "<tool_call>{oops" if turn_of(request) == 1 else answer(request))
    tables = run(tmp_path, suite_of(tmp_path, [chat_of(0, 2)]), target)
    assert list(tables.trials["status"]) == ["unparsed", "ok"] and list(
        tables.trials["history_unanswered"]
    ) == [0, 1]
    assert messages_of(target.backend.requests[-1], "assistant") == ["<tool_call>{oops"]
