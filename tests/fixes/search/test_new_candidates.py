"""The search finds examples, retries, pins and pairs of kinds, and validates them on held-out questions."""

import json

import pytest

import attnprobe
from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.fixes.search.private_text import identifiers_in
from attnprobe_harness.fixes.search.questions import QuestionSplit
from tests.support import live
from tests.support.fixable_models import (
    AHOY,
    ANSWER,
    FORMAT,
    Seen,
    briefly_fixed,
    fates,
    first_outcome,
    harms,
    model,
    suite_of,
)
from tests.support.sweeps import stored_tables

QUESTIONS = [f"Is it {word}?" for word in ("raining", "snowing", "warm", "late")]
RULE = {**FORMAT, "questions": QUESTIONS}
SPLIT = QuestionSplit.of(load_suite(suite_of(RULE)))
HELD_OUT, SELECTION = SPLIT.held_out["format"], SPLIT.selection["format"]


def says(obeys):
    return f"{'Ahoy! ' * bool(obeys)}{ANSWER}"


def test_half_of_the_questions_are_held_out_and_never_one_that_an_example_asks():
    assert len(HELD_OUT) == 2 and {*HELD_OUT, *SELECTION} == set(QUESTIONS)
    used = [question.upper() for question in HELD_OUT]
    assert QuestionSplit.of(load_suite(suite_of(RULE)), used).held_out["format"] == SELECTION
    few = load_suite(suite_of({**FORMAT, "questions": QUESTIONS[:3]}))
    assert QuestionSplit.of(few).held_out_count(few.rules[0]) == 0
    with pytest.raises(attnprobe.InputError, match="could copy the answer"):
        QuestionSplit.of(few, QUESTIONS[:1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("works_on", "expected"), [(SELECTION, ("no fix found", False)), (set(QUESTIONS), ("fixed", True))]
)
def test_a_fix_must_work_on_the_questions_that_did_not_choose_it(tmp_path, works_on, expected):
    def reply(seen):
        works = seen.reminded() and seen.last.rpartition("\n")[2] not in set(QUESTIONS) - works_on
        return says(seen.has_the_rule and (works or not seen.long))

    result = briefly_fixed(tmp_path, suite_of(RULE, lengths=[300]), model(reply))
    assert first_outcome(result) == expected
    chosen_on = stored_tables(tmp_path / "fix" / fates(result)["remind"]["run"]).trials
    assert set(chosen_on["question"]) == SELECTION
    assert result["rules"][0]["pairs"] == (24 if expected[1] else 0)


@pytest.mark.slow
def test_a_fix_that_fails_on_one_question_names_it(tmp_path):
    weak = min(HELD_OUT)
    target = model(
        lambda seen: says(
            AHOY in seen.system and (not seen.long or (seen.reminded() and weak not in seen.last))
        )
    )
    result = briefly_fixed(tmp_path, suite_of(RULE, lengths=[300]), target)
    assert first_outcome(result) == ("improved", False)
    reason = result["rules"][0]["reason"]
    assert f"question {QUESTIONS.index(weak) + 1}" in reason and "300 tokens" in reason


@pytest.mark.slow
def test_examples_of_a_conditional_rule_show_holding_back_and_use_no_held_out_question(tmp_path):
    def reply(seen):
        fires = any(question in seen.last for question in QUESTIONS)
        return says(fires and AHOY in seen.system and (seen.replies or not seen.long))

    result = briefly_fixed(tmp_path, suite_of(RULE, lengths=[300]), model(reply))
    assert first_outcome(result) == ("fixed", True) and not {"prefill", "retry"} & fates(result).keys()
    exchanges = result["fixes"][0]["examples"]["exchanges"]
    assert [exchange["assistant"] for exchange in exchanges] == [says(True), says(False), says(True)]
    assert {exchanges[0]["user"], exchanges[2]["user"]} == SELECTION


@pytest.mark.slow
def test_the_users_examples_are_tried_and_a_second_kind_goes_on_top_of_one_that_falls_short(tmp_path):
    def reply(seen):
        helps = ("Arr" in "".join(seen.replies)) + seen.reminded()
        is_easy = min(SELECTION) in seen.last
        return says(AHOY in seen.system and (not seen.long or helps + is_easy * seen.reminded() >= 2))

    (file := tmp_path / "examples.yaml").write_text("- User: Is it far?\n  Assistant: Ahoy! Arr, no.\n")
    result = briefly_fixed(tmp_path / "run", suite_of(RULE, lengths=[300]), model(reply), examples=file)
    assert (*first_outcome(result), result["rules"][0]["candidate"]) == (
        "fixed",
        True,
        "remind + your examples",
    )
    assert result["fixes"][0].keys() == {"rule", "remind", "examples"}
    attnprobe.report(tmp_path / "run", no_text=True)
    assert "Arr, no" not in (tmp_path / "run/report.html").read_text()


@pytest.mark.slow
def test_retries_are_counted_and_the_written_lines_apply_them(tmp_path, monkeypatch):
    def script(request):
        seen = Seen(request, "")
        return says(AHOY in seen.system and (request.prompt.retries or not seen.long))

    monkeypatch.chdir(tmp_path)
    rule = {**FORMAT, "check": {"contains": "Ahoy"}}
    result = briefly_fixed(tmp_path / "run", suite_of(rule, lengths=[300]), live.model(script))
    counts = result["rules"][0]["retries"]
    assert first_outcome(result) == ("fixed", True) and result["rules"][0]["held_out_questions"] == 0
    assert [counts[key] for key in ("replies", "retried", "gave_up", "extra_requests")] == [12, 12, 0, 12]
    exec(result["python"].partition("response")[0], names := {})
    assert names["fix"].needs_complete


@pytest.mark.slow
def test_a_rule_that_compaction_drops_is_pinned(tmp_path):
    chats = [live.plain_chat(number, 3, first_message=f"I am {{number}}. {AHOY}") for number in range(24)]
    rule = {"id": "format", "quote": AHOY, "check": {"starts_with": "Ahoy"}}
    suite = live.live_suite(tmp_path, chats, rule, compact={"last": 3}, turns=[1, 3])
    target = model(lambda seen: says(AHOY in seen.system or (seen.turn == 1 and AHOY in seen.last)))
    result = briefly_fixed(tmp_path / "run", suite, target)
    assert first_outcome(result) == ("fixed", True) and result["rules"][0]["candidate"] == "pin"
    assert "history=" in result["python"]


@pytest.mark.slow
def test_a_fix_that_works_only_after_the_logs_replies_is_not_called_fixed(tmp_path):
    chats = [live.plain_chat(number, 3, opening="Ahoy! ") for number in range(24)]
    suite = live.live_suite(tmp_path, chats, history="logged", turns=[1, 3])
    suite["conversations"]["written_by"] = "scripted"

    def reply(seen):
        return says(
            "Ahoy" in seen.system
            and (seen.turn < 3 or ("Ahoy" in seen.last and "Logged" in seen.replies[-1]))
        )

    result = briefly_fixed(tmp_path / "run", suite, model(reply))
    assert first_outcome(result) == ("improved", None) and "own replies" in result["rules"][0]["reason"]


@pytest.mark.slow
def test_the_rewriter_sees_failing_replies_and_no_held_out_question(tmp_path):
    rewriter = model(lambda _: "Say Ahoy first.", "rewriter")
    target = model(lambda seen: "Nope, sorry." if seen.long else says(True))
    briefly_fixed(
        tmp_path, suite_of(RULE, lengths=[300]), target, rewriter=rewriter, approve=lambda *_: False
    )
    shown = json.dumps([request.prompt.messages for request in rewriter.backend.requests])
    assert "Nope, sorry." in shown and {question for question in QUESTIONS if question in shown} == SELECTION


@pytest.mark.slow
def test_a_prefill_behind_a_when_must_still_answer_the_ordinary_questions(tmp_path):
    def script(request):
        seen = Seen(request, "")
        return (
            "! Fine weather for sailing." if seen.prefill else says("raining" in seen.last and not seen.long)
        )

    suite = suite_of({**FORMAT, "when": {"contains": "raining"}}, lengths=[300])
    result = briefly_fixed(tmp_path, suite, live.model(script))
    assert harms(result, "format", "prefill") == ("rejected", {"ordinary answers": (1, 0)})


def test_a_name_or_a_number_from_the_logs_is_noticed():
    assert identifiers_in("User: I am Jane Doe, at jd@x.org. My order is A7.") == {
        "jane",
        "doe",
        "jd",
        "x",
        "org",
        "a7",
    }


@pytest.mark.slow
def test_a_reply_that_only_echoes_its_question_is_no_example(tmp_path):
    def reply(seen):
        question = seen.last.rpartition("\n")[2]
        return "No." if seen.long else says(True) if "banana" in question else f"Ahoy! {question}"

    result = briefly_fixed(tmp_path, suite_of(lengths=[300]), model(reply))
    assert [each["assistant"] for each in fates(result)["examples"]["fix"]["examples"]["exchanges"]] == [
        says(True)
    ]
