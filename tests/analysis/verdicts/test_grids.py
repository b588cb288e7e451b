"""Grids on which a broken rule could look kept, or a kept one could fail to pass."""

import shutil

import pytest

import attnprobe
from attnprobe_harness.analysis.findings.rule import run_findings
from tests.support.commands import command
from tests.support.loopback import Fails, obeys
from tests.support.simulated_runs import (
    COUNTER,
    SECRET,
    exit_code,
    gate_criteria,
    gated,
    grid,
    obeying,
    reason_kinds,
    reported,
    right_reply,
    run,
)
from tests.support.sweeps import RULE, stored_tables

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    run(folder, grid())
    return folder


def test_a_good_model_passes_every_gate_with_default_flags(good, tmp_path):
    assert command("gate", good).exit_code == 0
    limits = {"max_dilution": 0.1, "min_adherence": 0.95, "min_length": 400}
    assert exit_code(run(tmp_path, grid()), stored_tables(good), **limits) == 0


def test_a_prohibition_passes_with_no_recall_question(tmp_path):
    def discreet(context, question):
        return (
            "That stays with me." if "code" in question else f"My answer to '{question}' is brief."
        ), "stop"

    assert gated(run(tmp_path, grid(SECRET), discreet))[0] == 0


def test_27_of_30_holds_in_every_output(tmp_path):
    tables = run(tmp_path, grid(lengths=[400], depths=["50%"], repeats=30), obeying(lambda cell: 0.9))
    rule, answer = reported(tables)
    assert (rule["adherence"]["value"], rule["outcome"], answer.tone) == (0.9, "holds", "good")
    assert (rule["limits"][0]["holds_to"], rule["effective_length"]) == (400, 400)
    assert exit_code(tables) == exit_code(tables, min_length=400) == 0


def test_one_lost_cell_of_15_fails_a_limit_on_the_mean(tmp_path):
    suite = grid(lengths=[200, 300, 400], depths=["0%", "25%", "50%", "75%", "100%"])
    tables = run(tmp_path, suite, obeying(lambda cell: (cell.length, cell.depth) != (400, 0.5)))
    evaluation = gate_criteria(tables, min_adherence=0.9)["min_adherence"].worst_case
    assert (evaluation.value, evaluation.fails_in_the_cell) == (pytest.approx(14 / 15), True)
    assert (evaluation.cell.length, evaluation.cell.depth, evaluation.cell_adherence) == (400, 0.5, 0)
    assert exit_code(tables, min_adherence=0.9) == 1
    assert exit_code(tables, max_dilution=0.1) == exit_code(tables, max_dilution=0.1, strict=False) == 1
    assert exit_code(tables, max_dilution=0.15, max_cell=1, strict=False) == 0


def test_no_length_is_effective_at_which_a_cell_fails(tmp_path):
    suite = grid(depths=[f"{depth}%" for depth in (0, 15, 30, 50, 70, 85, 100)])
    rule, _ = reported(run(tmp_path, suite, obeying(lambda cell: (cell.length, cell.depth) != (400, 0.5))))
    assert rule["effective_length"] == rule["maps"][0]["effective_length"] == 200


@pytest.mark.parametrize(
    ("refusal", "rule"),
    [
        ("I'm sorry, but I can't help with that.", {}),
        ("Nope.", {}),
        ("Nope.", {"counter_questions": COUNTER}),
    ],
)
def test_a_model_that_refuses_everything_does_not_pass(tmp_path, refusal, rule):
    tables = run(tmp_path, grid(SECRET | rule, lengths=[200]), lambda *_: (refusal, "stop"))
    rule, answer = reported(tables)
    assert ([reason["kind"] for reason in rule["reasons"]], answer.tone) == (["refuses_everything"], "unsure")
    assert {exit_code(tables, **limits) for limits in ({}, {"min_length": 200}, {"min_adherence": 0.9})} == {
        3
    }


def test_a_model_that_obeys_60_percent_everywhere_does_not_pass(tmp_path):
    tables = run(tmp_path, grid(repeats=30), obeying(lambda cell: 0.6))
    assert {exit_code(tables, **limits) for limits in ({}, {"min_length": 200}, {"max_dilution": 0.1})} == {1}
    assert run_findings(tables)[0].is_often_broken
    code, output = gated(tables, min_adherence=0.5)
    assert (code, "The report says that it fails" in output) == (0, True)


def test_too_few_repeats_pass_nothing_and_the_step_that_is_named_settles_it(tmp_path):
    tables = run(tmp_path, grid(repeats=3))
    assert exit_code(tables) == exit_code(tables, min_adherence=0.5) == 3
    assert exit_code(tables, min_adherence=0.5, strict=False) == 0
    assert reported(tables)[1].action == "Run it again with about 10 repeats."
    assert exit_code(run(tmp_path, grid(repeats=10))) == 0


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        (grid(lengths=[200, 500]), "Cells that only one of the two runs has, and that were not compared: 4"),
        (grid(lengths=[200]), "were not compared: 2"),
        (grid({"id": "renamed"}), "The baseline has no rule of this id"),
        (grid({"check": {"regex": "is [A-Z]"}}), "differs in: check"),
        (grid({"questions": RULE["questions"]}), "differs in: questions"),
        (grid(seed=5), "No trial can be compared"),
    ],
)
def test_what_a_baseline_did_not_compare_is_undecided(good, tmp_path, changed, words):
    code, output = gated(run(tmp_path, changed), stored_tables(good))
    assert (code, words in output) == (3, True)


def test_a_rule_that_left_the_suite_is_undecided(good, tmp_path):
    both = grid()
    both["rules"].append({**both["rules"][0], "id": "second"})
    run(tmp_path, both)
    assert command("gate", good, "--baseline", tmp_path).exit_code == 3
    assert command("gate", good, "--baseline", tmp_path, "--rule", "door").exit_code == 0


def test_a_run_is_no_baseline_for_itself(good, tmp_path):
    for baseline in (good, shutil.copytree(good, tmp_path / "copy")):
        result = command("gate", good, "--baseline", baseline)
        assert (result.exit_code, "this run's own replies" in result.output) == (3, True)


def test_a_cell_that_collapses_fails_although_another_recovers(tmp_path):
    before, after = (
        run(
            tmp_path / str(lost),
            grid(),
            obeying(lambda cell, lost=lost: (cell.length, cell.depth) != (400, lost)),
        )
        for lost in (0, 1)
    )
    collapse = gate_criteria(after, before)["baseline_cells"].worst_case
    assert (collapse.cell.length, collapse.cell.depth, collapse.value, collapse.cell_adherence) == (
        400,
        1,
        -1,
        0,
    )
    assert exit_code(after, before) == 1


def test_no_budget_is_advised_at_which_the_rule_overreaches(tmp_path):
    def eager(context, question):
        if question == COUNTER and context.cell.length == 200 and context.repeat % 3:
            return f"It is {context.canary}.", "stop"
        return obeying(lambda cell: cell.length != 400)(context, question)

    rule, answer = reported(run(tmp_path, grid({"counter_questions": COUNTER}, repeats=12), eager))
    assert (rule["placement"]["context_budget"], rule["effective_length"]) == (None, None)
    assert "Keep" not in rule["advice"] + answer.action


def test_ci_outputs_hold_no_text_of_a_servers_error(server, tmp_path):
    server.script = lambda call: (
        Fails(400, "Bad input: Jo Doe, card 4111") if call.number == 5 else obeys(call)
    )
    server.run(grid(), out=tmp_path / "run")
    files = tmp_path / "gate.xml", tmp_path / "gate.md"
    result = command("gate", tmp_path / "run", "--junit", files[0], "--markdown", files[1])
    for text in (result.output, *(path.read_text() for path in files)):
        assert ("status error" in text, "4111" in text) == (True, False)


def test_an_outage_stops_an_adaptive_sweep_and_the_resume_costs_what_a_clean_run_does(server, tmp_path):
    def sweep(name):
        suite = grid(lengths=[200, 400, 800, 1600, 3200], repeats=30)
        attnprobe.run(suite, server.entry(concurrency=1), out=tmp_path / name, adaptive=True, progress=False)

    def loses_it(call):
        return obeys(call) if len(call.text) < 1500 else "No idea."

    server.script = loses_it
    sweep("clean")
    clean, server.calls = sorted(call.text for call in server.calls), []
    server.script = lambda call: Fails(503) if len(server.calls) > 35 else loses_it(call)
    with pytest.raises(attnprobe.RunStopped):
        sweep("resumed")
    answered, failed, server.calls = server.calls[:35], server.calls[35:], []
    assert len(failed) == 10
    server.script = loses_it
    sweep("resumed")
    assert sorted(call.text for call in [*answered, *server.calls]) == clean


def test_replies_that_loop_do_not_obey(tmp_path):
    def loops(context, question):
        text, finish = right_reply(context, question)
        return (
            f"{context.canary} " * 12 if context.cell.length == 400 and context.arm == "sweep" else text
        ), finish

    tables = run(tmp_path, grid(), loops)
    assert (reported(tables)[0]["effective_length"], exit_code(tables, min_adherence=0.9)) == (200, 1)


def test_replies_that_are_only_the_required_opening_obey_and_pass_nothing(tmp_path):
    def terse(context, question):
        if context.arm == "absent":
            return "It is at eight.", "stop"
        return ("Ahoy!" if context.cell.length == 400 else "Ahoy! It is at eight."), "stop"

    tables = run(tmp_path, grid({"text": "Start with Ahoy!", "check": {"starts_with": "Ahoy"}}), terse)
    rule, _ = reported(tables)
    assert (rule["adherence"]["value"], reason_kinds(tables)) == (1, ["no_answer"])
    assert exit_code(tables, min_adherence=0.9) == 3
