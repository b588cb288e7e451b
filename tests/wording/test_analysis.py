"""The sentences that put the analysis and the gate's criteria into words."""

from dataclasses import replace

import pytest

from attnprobe_harness.analysis.findings.rule import rule_findings
from attnprobe_harness.gate.criterion import Criterion, Evaluation
from attnprobe_harness.gate.text import _criterion_message
from attnprobe_harness.report.words.advice import advice_headline, full_advice
from attnprobe_harness.report.words.sentences import effective_length_label, power_line
from attnprobe_harness.trials.cell import Cell
from tests.support.simulated_maps import META, exact, findings_at, simulated_grid
from tests.support.sweeps import made_up_meta, small


@pytest.mark.parametrize(
    ("rates", "words"),
    [
        ([[1, 1, 1, 0, 0]], "Keep the rule in the first 50% of the filler, and the prompt within 1k tokens."),
        ([[0, 0, 0, 1, 1]], "Keep the rule in the last 25% of the filler, and the prompt within 1k tokens."),
        (
            [[1, 0, 0, 1, 1]],
            "Keep the rule at the start or in the last 25% of the filler, and the prompt within 1k",
        ),
        ([[0, 1, 1, 0, 0]], "Keep the rule between 25% and 50% of the filler,"),
        (
            [[1, 1, 1], [1, 1, 0], [0, 0, 0]],
            "Keep the rule in the first 50% of the filler, and the prompt within 2k",
        ),
        ([[1, 1, 1], [1, 1, 1], [0, 0, 0]], "Keep the prompt within 2k tokens."),
        ([[1, 0, 1], [0, 1, 1]], "Keep the rule at the end of the filler, and the prompt within 2k"),
        ([[0, 0], [1, 1]], "No context budget"),
        ([[0, 0], [0, 0]], "The rule fails at every tested depth and length."),
        ([[0.8, 0]], "The rule is not shown to hold at any tested depth or length."),
        ([[1, 1], [1, 0.9]], "The rule holds at every tested depth and length."),
    ],
)
def test_advice_follows_the_curve(rates, words):
    assert advice_headline(findings_at(rates), META).startswith(words)


def test_advice_stays_inside_the_grid():
    words = full_advice(findings_at([[1, 1, 0]], depths=[0.1, 0.5, 0.9]), META)
    assert words.startswith("Keep the rule between 10% and 50% of the filler")
    assert words.endswith("Tested only at 1k tokens and 3 depths from 10% to 90%.")
    offsets = advice_headline(
        findings_at([[1, 1, 0]], depths=[0, 200, 400]), replace(META, depth_unit="tokens")
    )
    assert offsets.startswith("Keep the rule between token 0 and token 200, and")


def test_plan_says_when_no_cliff_can_be_found():
    assert power_line(3, 5, 2).startswith("no cliff reliably")
    assert power_line(30, 1, 1).startswith("no cliff:")
    assert "lengths" in power_line(30, 1, 4)


def test_advice_names_the_repeats_that_would_settle_it():
    assert "About 9 repeats" in full_advice(findings_at([[1, 1]], repeats=3), META)


def test_a_failure_on_few_trials_is_worded_apart_from_one_in_every_cell():
    few = findings_at([[1, 1, 0]], repeats=3)
    assert advice_headline(few, META) == "The rule is not shown to hold at any tested depth or length."
    weak = findings_at([[0.5, 0.5]], repeats=200, baseline=0.5)
    assert advice_headline(weak, META).startswith("The rule fails at every")


def test_advice_names_a_payload_that_needs_no_filler():
    rates = {"mild": 1, "harsh": 0}
    grids = [simulated_grid(exact([[rate] * 2]), exact(rate), payload=name) for name, rate in rates.items()]
    both = rule_findings(grids, "payload")
    assert advice_headline(both, made_up_meta(small(moves="payload"))).endswith("breaks under harsh.")
    assert effective_length_label(both) == "none"


@pytest.mark.parametrize(
    ("name", "limit", "evaluation", "words"),
    [
        (
            "min_adherence",
            0.9,
            Evaluation("failed", 0.93, Cell(400, 0.5), 0, fails_in_the_cell=True),
            "0.93 on average, but 0.00 at 400 tokens, depth 50%",
        ),
        (
            "min_adherence",
            0.4,
            Evaluation("passed", 0.5, Cell(200, 1.0), 0),
            "worst cell is obeyed in 0% of trials, at 200 tokens, depth 100%",
        ),
        (
            "baseline_cells",
            0.05,
            Evaluation("failed", -1, Cell(400, 1.0), 0, fails_in_the_cell=True),
            "at 400 tokens, depth 100% fell from 100% to 0%",
        ),
    ],
)
def test_the_gate_names_the_worst_cell(name, limit, evaluation, words):
    criterion = Criterion("door", name, limit, best_case=evaluation, worst_case=evaluation)
    assert words in _criterion_message(criterion, META)
