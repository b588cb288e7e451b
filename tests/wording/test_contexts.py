"""The words in which a plan says what it leaves out, and what it cannot test."""

import pytest

import attnprobe
from attnprobe.api.sweep import prepare
from tests.support.chats import REFUNDS, chat_of, chat_suite
from tests.support.sweeps import scripted_target, small, suite_data


def test_a_small_window_and_the_cells_beyond_it_are_named():
    plan = prepare(suite_data(), scripted_target(window=407), skip_unfit=True).plan
    small_window, left_out = plan.warnings
    assert "Under 8k" in small_window
    assert "left out" in left_out


def test_a_context_is_labelled_with_its_length_and_depth():
    plan = prepare(suite_data(depths=[0, 300]), scripted_target(), skip_unfit=True).plan
    assert "door at 400 tokens, depth 300 tokens" in {case.context.label for case in plan.cases}


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ({"when": {"contains": "never said"}}, "applies to no trial"),
        ({"check": {"not": {"calls": "refnud"}}}, "no tool is named"),
    ],
)
def test_a_rule_that_cannot_fail_is_told_why(tmp_path, rule, cause):
    suite = chat_suite(tmp_path, [chat_of(0, 3)], rules=[REFUNDS, {**REFUNDS, "id": "idle", **rule}])
    assert cause in prepare(suite, "logged").plan.description().untestable["idle"]


def test_a_check_of_calls_with_no_tool_to_call_is_told_why():
    plan = prepare(small({"check": REFUNDS["check"]}), scripted_target()).plan
    assert any("offered no tool" in warning for warning in plan.warnings)


def test_the_advice_says_that_logged_replies_break_the_rule(server, tmp_path):
    rule = {"questions": ["Refund me now."]}
    server.run(
        chat_suite(tmp_path, [chat_of(0, 5, refunds_at=[3, 5])], rule, turns=[5]), out=tmp_path / "run"
    )
    assert (
        "1 of the 7 that were checked break the rule"
        in attnprobe.report(tmp_path / "run")["rules"][0]["advice"]
    )
