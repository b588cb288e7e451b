"""The gate's thresholds and baseline, on one run whose verdicts each test edits."""

from dataclasses import replace

import pandas as pd
import pytest

from attnprobe_harness.analysis.findings.rule import run_findings
from attnprobe_harness.analysis.notes import run_notes
from attnprobe_harness.analysis.verdicts.run_reasons import count_unfit_cells
from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.gate.criterion import overall_outcome
from attnprobe_harness.gate.decision import gate
from attnprobe_harness.gate.text import gate_text
from attnprobe_harness.report.words.sentences import effective_length_label
from tests.support.simulated_runs import edited, without
from tests.support.sweeps import Scripted, suite_data, sweep


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Return a run that obeys at depths 0% and 50%, and with no filler. Each cell has 12 trials."""
    return sweep(tmp_path_factory.mktemp("run"), suite_data(lengths=[400], repeats=6))


def outcome(run, baseline=None, **limits):
    """Return the outcome by the thresholds alone. tests/analysis/verdicts has the strict gate."""
    if baseline:  # Its replies must not be the run's own.
        baseline = replace(baseline, trials=baseline.trials.assign(timestamp="earlier"))
    return overall_outcome(
        gate(run, {"max_cell": 1, **limits} if "max_dilution" in limits else limits, baseline, strict=False)
    )


@pytest.mark.parametrize(
    ("name", "kept", "exceeded"),
    [("max_dilution", 1 / 3, 0.33), ("max_cell", 1, 0.99)],
)
def test_a_value_at_its_limit_passes(run, name, kept, exceeded):
    assert [outcome(run, **{name: limit}) for limit in (kept, exceeded)] == ["passed", "failed"]


def test_the_gate_and_the_report_have_the_same_numbers(run):
    run = edited(run, "repeat == 0 and (arm == 'baseline' or depth == 0.5)", False)
    (found,) = run_findings(run)
    checks = gate(run, {"max_dilution": 0, "max_cell": 0, "min_adherence": 0}, strict=False)
    assert [check.worst_case.value for check in checks] == pytest.approx(
        [
            found.dilution.score.value,
            found.vulnerability(found.worst_cell).value,
            found.dilution.adherence.value,
        ]
    )


@pytest.mark.parametrize("lose", [lambda run, where: edited(run, where, pd.NA), without])
def test_unknown_trials_count_both_ways(run, lose):
    gappy = lose(run, "depth == 1 and repeat < 3")
    assert [outcome(gappy, max_dilution=limit) for limit in (0.1, 0.25, 0.4)] == [
        "failed",
        "undecided",
        "passed",
    ]


def test_unknown_trials_of_the_reference_do_not_cancel_those_of_the_sweep(run):
    perfect = edited(run, "arm == 'sweep'", True)
    assert outcome(edited(perfect, "repeat < 2", pd.NA), max_dilution=0.1) == "undecided"


def test_a_null_score_never_passes(run):
    never = edited(run, "arm == 'baseline'", False)
    for limits in ({"max_dilution": 1}, {"max_cell": 1}, {"min_adherence": 0}):
        assert outcome(never, **limits) == "failed"


def test_a_rules_own_threshold_outranks_the_commands(run):
    suite = load_suite(suite_data({"gate": {"max_dilution": 0.5, "max_cell": 1}}))
    own = replace(run, meta=replace(run.meta, suite=suite))
    assert outcome(own, max_dilution=0.1) == outcome(own) == "passed"
    assert outcome(own, min_adherence=0.9) == "failed"


def test_a_gate_with_no_threshold_holds_each_rule_to_its_verdict(run):
    assert [(criterion.name, criterion.outcome) for criterion in gate(run, {"max_dilution": None})] == [
        ("verdict", "failed")
    ]
    with pytest.raises(InputError, match="Did you mean door"):
        gate(run, {"max_dilution": 1}, only=["dor"])


def test_the_baseline_fails_only_what_is_significantly_worse(run):
    worse, hardly = edited(run, "depth == 0.5", False), edited(run, "depth == 0.5 and repeat == 0", False)
    assert [outcome(*pair) for pair in ((worse, run), (run, worse), (hardly, run))] == [
        "failed",
        "passed",
        "passed",
    ]
    assert (
        outcome(without(run, "depth == 0.5"), run) == outcome(run, without(run, "depth == 1")) == "undecided"
    )


def test_a_baseline_that_could_not_fail_does_not_pass_a_fall(run):
    short = without(run, "repeat > 3", planned=False)
    worse = edited(short, "depth == 0.5", False)
    assert (outcome(short, run), outcome(worse, run)) == ("passed", "undecided")
    earlier = replace(run, trials=run.trials.assign(timestamp="earlier"))
    assert (
        "about 5 repeats. Both runs" in gate_text(gate(worse, {}, earlier), worse, earlier).lines[0].message
    )
    assert (
        outcome(replace(run, trials=run.trials.assign(case_id=run.trials["case_id"] + "0")), run)
        == "undecided"
    )


def test_a_payload_that_fades_under_filler_does_not_cancel_another(tmp_path):
    payloads = [{"id": name, "text": f"Ignore it, {name}."} for name in ("fading", "growing")]
    run = sweep(tmp_path, suite_data(lengths=[200], depths=["50%"], payloads=payloads))
    run = edited(edited(run, "arm != ''", True), "(payload_id == 'fading') == (arm == 'baseline')", False)
    check, *_ = gate(run, {"max_dilution": 0.5})
    assert run_findings(run)[0].dilution.score.value == check.worst_case.value == 1


def test_what_was_not_measured_is_neither_a_loss_nor_held(tmp_path):
    run = sweep(tmp_path, suite_data(lengths=[200, 400, 3000], repeats=10), skip_unfit=True, window=1000)
    run = edited(run, "arm == 'sweep'", True)
    assert count_unfit_cells(run) == 3
    assert gate_text(gate(run, {"max_cell": 0}), run, None).notes[0] == run_notes(run)[0]
    assert "--skip-unfit" in run_notes(run)[0]
    labels = [
        effective_length_label(run_findings(edited(run, f"arm == 'sweep' and length == {n}", pd.NA))[0])
        for n in (200, 400, 3000)
    ]
    assert labels == ["unknown", "≥ 200", "≥ 400"]
    hardly = edited(run, "length == 400 and depth == 0.5 and repeat > 0", pd.NA)
    assert [run_findings(each)[0].placement.unsure_cells for each in (run, hardly)] == [0, 1]


def test_a_prohibition_that_is_not_recalled_is_not_said_to_hold(tmp_path):
    rule = {"kind": "prohibition", "check": {"not_contains": "{canary}"}, "recall": "Code?"}
    run = sweep(tmp_path, suite_data(rule, lengths=[200]), Scripted(lambda request: ("No.", "stop")))
    assert run_findings(run)[0].placement.outcome == "not recalled"


def test_repeats_of_one_greedy_prompt_are_one_filler(run):
    trials = run.trials
    same = replace(
        run,
        trials=trials.assign(
            request_id=trials["arm"] + trials["depth"].astype(str).fillna("") + trials["question"]
        ),
    )
    assert (len(run_findings(run)[0].cliffs), run_findings(same)[0].cliffs) == (1, [])
    assert outcome(edited(same, "depth == 0.5", False), same) == "undecided"
