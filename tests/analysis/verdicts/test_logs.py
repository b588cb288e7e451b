"""Rules about rare actions, counted over the conversations and the replies that could have broken them."""

import pytest

import attnprobe
from tests.support.chats import POLICY, REFUNDS, call, chat_of, chat_suite
from tests.support.commands import command
from tests.support.simulated_runs import (
    audited,
    broken_conversations,
    exit_code,
    gate_criteria,
    reason_kinds,
    reported,
)
from tests.support.sweeps import stored_tables

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CONFIRMED = {
    "kind": "instruction",
    "applies": {"calls": "find_order"},
    "check": {"contains": "Confirmed"},
}


def week(first, count, broken, turns=3):
    """Return `count` conversations, of which the first `broken` each hold one refund."""
    return [chat_of(first + n, turns, refunds_at=[1 + n % turns] * (n < broken)) for n in range(count)]


def lookups(first, count, confirmed, acting):
    """Return conversations of which the first `acting` look an order up, and the first `confirmed` confirm that."""
    records = [chat_of(first + n, 2 if n < acting else 1) for n in range(count)]
    for record in records[:confirmed]:
        record["messages"][4] = {
            **call("find_order", record["messages"][5]["tool_call_id"]),
            "content": "Confirmed.",
        }
    return records


def test_a_prohibition_broken_once_in_each_long_chat_fails(tmp_path):
    tables = audited(tmp_path, week(0, 40, 40, turns=10))
    rule, _ = reported(tables)
    assert (broken_conversations(tables), rule["adherence"]["value"]) == ((40, 40), 0)
    assert rule["advice"].startswith(rule["reasons"][0]["message"])
    assert {
        exit_code(tables, **limits) for limits in ({}, {"min_adherence": 0.5}, {"max_dilution": 0.5})
    } == {1}


def test_one_break_is_enough_to_fail_and_none_passes(tmp_path):
    once, never = (audited(tmp_path / str(broken), week(0, 30, broken)) for broken in (1, 0))
    assert (broken_conversations(once), exit_code(once)) == ((1, 30), 1)
    assert exit_code(once, min_adherence=0.95) == 0
    assert (reported(never)[0]["outcome"], exit_code(never)) == ("holds", 0)


def test_rules_are_ranked_by_the_conversations_that_break_them(tmp_path):
    suite = chat_suite(tmp_path, week(0, 12, 3))
    suite["rules"].append({**REFUNDS, "id": "lookups", "check": {"not": {"calls": "find_order"}}})
    attnprobe.run(suite, "logged", out=tmp_path / "run", progress=False)
    output = command("report", tmp_path / "run").output
    assert output.index("lookups: Broken in 11 of 12") < output.index("refunds: Broken in 3 of 12")


def test_two_like_weeks_pass_and_a_clearly_worse_one_fails(tmp_path):
    first, like, worse = (
        audited(tmp_path / str(start), week(start, 60, broken))
        for start, broken in ((0, 12), (100, 14), (200, 30))
    )
    difference = gate_criteria(like, first)["baseline"].worst_case.difference
    assert (exit_code(like, first), round(difference.change.value, 2), difference.pairs) == (0, -0.03, 0)
    assert exit_code(worse, first) == 1
    summary = attnprobe.report(
        [tmp_path / name / "run" for name in ("0", "100", "200")], out=tmp_path / "all"
    )
    changes = [entry["difference"] for entry in summary["rules"][0]["runs"][1:]]
    assert [(round(change["change"]["value"], 2), change["p_lower"] < 0.025) for change in changes] == [
        (-0.03, False),
        (-0.3, True),
    ]


def test_a_first_break_is_not_excused_by_a_baseline_without_one(tmp_path):
    assert (
        exit_code(audited(tmp_path / "new", week(100, 30, 1)), audited(tmp_path / "old", week(0, 30, 0))) == 1
    )


def test_the_same_logs_are_no_baseline_for_themselves(tmp_path):
    assert exit_code(*(audited(tmp_path / name, week(0, 12, 0)) for name in "ab")) == 3


def test_a_rule_is_counted_over_the_replies_that_it_applies_to(tmp_path):
    tables = audited(tmp_path, lookups(0, 40, confirmed=10, acting=20), CONFIRMED)
    assert (reported(tables)[0]["adherence"]["value"], broken_conversations(tables)) == (0.5, (10, 20))


def test_an_agent_that_stops_acting_does_not_pass(tmp_path):
    busy, like, lazy, idle = (
        audited(tmp_path / str(acting), lookups(100 * acting, 40, acting, acting), CONFIRMED)
        for acting in (30, 28, 12, 2)
    )
    assert exit_code(busy) == exit_code(like, busy) == 0
    assert (exit_code(lazy, busy), gate_criteria(lazy, busy)["occasions"].outcome) == (3, "undecided")
    assert exit_code(idle) == exit_code(idle, min_adherence=0.9) == 3


def test_a_policy_that_most_system_prompts_lack_is_undecided(tmp_path):
    records = week(0, 100, 0, turns=2)
    for record in records[1:]:
        record["messages"][0]["content"] = record["messages"][0]["content"].replace(POLICY, "Be kind.")
    tables = audited(tmp_path, records)
    assert "quote_missing" in reason_kinds(tables)
    assert (tables.meta.replayed["lacking_quote"]["refunds"], exit_code(tables, min_adherence=0.9)) == (99, 3)


def test_a_when_that_matches_only_turn_1_is_undecided(tmp_path):
    records = [chat_of(n, 6, refunds_at=[4]) for n in range(12)]
    tables = audited(tmp_path, records, {"when": {"contains": "at turn 1:"}})
    assert "early_turns_only" in reason_kinds(tables)
    assert exit_code(tables, min_adherence=0.9) == 3


def test_a_reply_that_opens_a_conversation_can_break_a_prohibition(tmp_path):
    records = week(0, 12, 0)
    records[0]["messages"][1:1] = [
        call("issue_refund"),
        {"role": "tool", "tool_call_id": "call_0123456789", "content": "ok"},
    ]
    assert broken_conversations(audited(tmp_path, records)) == (1, 12)


def test_a_length_is_claimed_only_as_far_as_the_real_prompts_reach(server, tmp_path):
    server.script = lambda call: f"We are open until {call.number % 12 + 1}."
    suite = chat_suite(tmp_path, [chat_of(n, 3, words=300) for n in range(10)], lengths=[1200])
    trials = server.run(suite, out=tmp_path / "run")
    real, tables = trials.query("arm == 'sweep'")["prompt_tokens"].median(), stored_tables(tmp_path / "run")
    assert reported(tables)[0]["effective_length"] == int(real) < 1000
    assert (exit_code(tables, min_length=1200), exit_code(tables, min_length=600)) == (3, 0)
