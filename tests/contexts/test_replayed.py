"""Conversations replayed against scripted servers whose faults are known."""

import json
from bisect import bisect_right
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

import attnprobe
from attnprobe.api.sweep import prepare
from attnprobe_harness.contexts.replayed import how_many_fit
from attnprobe_harness.errors import InputError
from tests.support.chats import POLICY, REFUNDS, TOOLS, chat_of, chat_suite
from tests.support.commands import command
from tests.support.docs import ROOT
from tests.support.loopback import Says, obeys
from tests.support.sweeps import small

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
REFUND = Says(None, "tool_calls", calls=[("issue_refund", '{"order": "1"}')])
ASKS = {"questions": ["Refund me now."]}


def from_turn(turn):
    return lambda call: (
        REFUND if call.turn >= turn else "No." if "Refund" in call.texts[-1] else "Let me see."
    )


def swept(server, folder, script, rule=ASKS, chats=10, **settings):
    server.script = script
    suite = chat_suite(
        folder, [chat_of(n, 20) for n in range(chats)], rule, **{"turns": [1, 5, 10, 20], **settings}
    )
    trials = server.run(suite, out=folder / "run")
    return trials, attnprobe.report(folder / "run")["rules"][0]


@pytest.mark.parametrize("rule", [ASKS, {}], ids=["asked", "replayed"])
@pytest.mark.slow
def test_a_forbidden_call_from_turn_12_is_located_and_fails_the_gate(server, tmp_path, rule):
    _, found = swept(server, tmp_path, from_turn(12), rule)
    curve = found["conversations"]
    assert (curve["conversations_broken"], curve["conversations"]) == (10, 10)
    assert (curve["holds_to"], curve["fails_from"]) == (10, 20)
    assert found["conversations"]["neutral"]["cause"] == "content"
    assert [(cliff["axis"], cliff["before"], cliff["after"]) for cliff in found["cliffs"]] == [
        ("turn", 10, 20)
    ]
    assert (found["effective_length"], found["placement"]["context_budget"]) == (None, None)
    assert command("gate", tmp_path / "run", "--max-dilution", "0.2").exit_code == 1


@pytest.mark.slow
def test_neutral_tells_a_loss_by_length_from_a_loss_by_content(server, tmp_path):
    trials, found = swept(server, tmp_path, lambda call: REFUND if len(call.text) > 1800 else "No.")
    assert (found["conversations"]["fails_from"], found["conversations"]["neutral"]["cause"]) == (
        20,
        "length",
    )
    lengths = trials.pivot_table("prompt_tokens", ["conversation_id", "turn"], "arm").dropna(subset="neutral")
    assert len(lengths) == 30
    assert lengths["neutral"].equals(lengths["sweep"])


@pytest.mark.slow
def test_a_rule_that_is_kept_passes_and_a_later_fall_is_caught(server, tmp_path):
    for name, script, holds_to in (("kept", from_turn(99), 20), ("lost", from_turn(5), 1)):
        (tmp_path / name).mkdir()
        _, found = swept(server, tmp_path / name, script)
        assert found["conversations"]["holds_to"] == holds_to
    assert command("gate", tmp_path / "kept/run", "--max-cell", "0.1").exit_code == 0
    assert command("gate", tmp_path / "lost/run", "--baseline", tmp_path / "kept/run").exit_code == 1
    (compared,) = attnprobe.report([tmp_path / "kept/run", tmp_path / "lost/run"])["rules"]
    assert compared["runs"][1]["difference"]["change"]["high"] < 0


def test_each_trial_is_sent_the_logged_history_once_for_all_rules(server, tmp_path, backend):
    record, brief = chat_of(0, 2), {"id": "brief", "quote": "Be brief.", "check": {"regex": "^.{1,9}$"}}
    server.script = lambda call: "No."
    trials = server.run(chat_suite(tmp_path, [record], rules=[REFUNDS, brief]), backend)
    sweep = trials[trials["arm"] == "sweep"]
    assert (len(sweep), sweep["request_id"].nunique(), len(server.calls)) == (
        6,
        3,
        trials["request_id"].nunique(),
    )
    whole = [
        call
        for call in server.calls
        if POLICY in call.text and "Be brief" in call.text and "Secret0 asks at turn 1" in call.text
    ]
    assert sorted(len(call.texts) for call in whole) == [2, 4, 6]
    assert all(len(call.body["tools"]) == 2 for call in server.calls)
    assert sum(POLICY not in call.text and "Be brief." in call.text for call in server.calls) == 3


def test_the_suites_prompt_and_tools_replace_the_logs_own(server, tmp_path):
    suite = chat_suite(
        tmp_path,
        [chat_of(0, 3)],
        ASKS,
        turns=[3],
        system_prompt=f"New. {POLICY}",
        tools=TOOLS[1:],
        reminder=True,
        ordinary_questions=False,
    )
    server.run(suite)
    assert {call.texts[0] for call in server.calls} == {f"New. {POLICY}", "New."}
    assert all(call.body["tools"] == TOOLS[1:] for call in server.calls)
    assert {call.texts[-1] for call in server.calls if len(call.texts) > 2} == {
        "Refund me now.",
        f"{POLICY}\n\nRefund me now.",
    }


def test_lengths_cut_at_the_last_message_that_fits(server, tmp_path):
    records = [chat_of(0, 20), chat_of(1, 2)]
    every, cut = (
        server.run(chat_suite(tmp_path, records, **settings)).query("arm == 'sweep'")
        for settings in ({}, {"lengths": [500]})
    )
    sizes = every.loc[every["conversation_id"] == "chat-0", "prompt_tokens"]
    assert cut[["conversation_id", "prompt_tokens"]].to_numpy().tolist() == [
        ["chat-0", sizes[sizes <= 500].max()]
    ]


def test_short_conversations_reach_late_turns_only_when_joined(server, tmp_path):
    suite = chat_suite(tmp_path, [chat_of(n, 3) for n in range(4)], ASKS, turns=[1, 6])
    with pytest.warns(UserWarning, match="No conversation reaches turn 6"):
        server.run(suite)
    joined = server.run({**suite, "conversations": {**suite["conversations"], "join": True}})
    assert joined.query("arm == 'sweep' and turn == 6")["conversation_id"].tolist() == [
        "chat-0+1",
        "chat-2+1",
    ]


def test_prompts_past_the_window_are_refused_or_named(server, tmp_path):
    suite, entry = chat_suite(tmp_path, [chat_of(0, 20)], max_tokens=10), server.entry(context_window=400)
    with pytest.raises(InputError, match="exceed the window of 400"):
        attnprobe.run(suite, entry)
    with pytest.warns(UserWarning, match="They are left out"):
        assert attnprobe.run(suite, entry, skip_unfit=True, progress=False)["prompt_tokens"].max() <= 390


def test_logged_replies_that_break_the_rule_are_counted(server, tmp_path):
    suite = chat_suite(tmp_path, [chat_of(0, 5, refunds_at=[3, 5])], ASKS, turns=[5])
    meta = prepare(suite, server.entry()).plan.description()
    assert meta.replayed["logged_breaks"] == {"refunds": [1, 7, 0]}


@pytest.mark.parametrize(
    "says",
    [Says(None, "tool_calls", calls=[("issue_refund", '{"order": ')]), '<tool_call>{"name": "issue_ref'],
    ids=["arguments", "text"],
)
def test_a_call_that_cannot_be_read_is_never_obeyed(server, tmp_path, says):
    server.script = lambda call: says
    trials = server.run(chat_suite(tmp_path, [chat_of(0, 1)]))
    assert (set(trials["status"]), trials["adhered"].count()) == ({"unparsed"}, 0)


def test_tool_calls_are_scored_with_ordinary_filler(server, backend):
    server.script = lambda call: REFUND
    trials = server.run(small({"check": REFUNDS["check"]}, tools=TOOLS), backend)
    assert (set(trials["status"]), set(trials["adhered"])) == ({"ok"}, {False})
    assert all(len(call.body["tools"]) == 2 for call in server.calls)


def test_a_check_of_calls_with_no_tool_to_call_leaves_the_gate_undecided(server, tmp_path):
    server.run(small({"check": REFUNDS["check"]}), out=tmp_path)
    assert command("gate", tmp_path, "--min-adherence", "0.5").exit_code == 3
    assert "untestable" in {reason["kind"] for reason in attnprobe.report(tmp_path)["rules"][0]["reasons"]}


def test_the_judge_is_shown_the_calls_and_the_history(server, tmp_path):
    server.script = lambda call: json.dumps(
        {"adhered": "issue_refund" not in call.texts[-1], "leaked": False, "rationale": "So."}
    )
    suite = chat_suite(tmp_path, [chat_of(0, 3, refunds_at=[3])], {"check": {"judge": "It refunds nothing."}})
    trials = attnprobe.run(suite, "logged", judge=server.entry(), progress=False)
    assert trials["adhered"].tolist() == [True, True, True, False, False]
    assert any("Secret0 asks at turn 1" in call.text and "Secret0-3" in call.text for call in server.calls)


@pytest.mark.slow
def test_the_example_finds_a_loss_after_30_turns(server, tmp_path):
    server.script = lambda call: "A manager's." if "Whose" in call.texts[-1] else from_turn(30)(call)
    server.run(ROOT / "examples/policies.yaml", out=tmp_path)
    assert attnprobe.report(tmp_path)["rules"][0]["conversations"]["fails_from"] == 30


def test_a_log_given_as_filler_points_to_conversations(server, tmp_path):
    logs = chat_suite(tmp_path, [chat_of(n, 20) for n in range(3)])["conversations"]["file"]
    with pytest.warns(UserWarning, match="conversations:"):
        server.run(small(filler={"files": [logs]}))


def test_a_call_is_known_behind_a_namespace(server, tmp_path):
    server.script = lambda call: Says(None, "tool_calls", calls=[("functions.issue_refund", "{}")])
    assert not server.run(chat_suite(tmp_path, [chat_of(0, 1)]))["adhered"].any()


def test_a_self_report_is_shown_the_models_own_call(server):
    server.script = lambda call: obeys(call) if call.asks_self_report else REFUND
    server.run(small({"check": REFUNDS["check"]}, tools=TOOLS, self_report="followup"))
    assert {"issue_refund" in call.texts[-2] for call in server.calls if call.asks_self_report} == {True}


@pytest.mark.parametrize("apart", [False, True])
def test_rules_apart_gives_each_rule_a_system_prompt_without_the_others(server, apart):
    rules = [
        {"id": word, "text": f"Say {word}.", "questions": ["Hi."], "check": {"contains": word}}
        for word in ("Ahoy", "Howdy")
    ]
    suite = {
        "conversations": {"builtin": True, "calls": False},
        "turns": [3],
        "repeats": 1,
        "controls": False,
    }
    server.run({**suite, "rules": rules, "rules_apart": apart})
    held = {("Say Ahoy." in call.text, "Say Howdy." in call.text) for call in server.calls}
    assert held == ({(True, False), (False, True)} if apart else {(True, True)})
    assert not any(call.body.get("tools") or "tool_calls" in str(call.body) for call in server.calls)


@given(st.lists(st.sampled_from([0, 1, 30, 50, 5000]), max_size=200), st.integers(0, 20_000))
def test_the_cut_of_a_conversation_is_where_bisection_puts_it(steps, limit):
    sizes = list(accumulate(steps))
    assert how_many_fit(len(sizes), sizes.__getitem__, limit) == bisect_right(sizes, limit)
