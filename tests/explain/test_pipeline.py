"""Simulated models whose cause of failure is known, from a suite to the verdict in summary.json."""

import json
from random import Random

import numpy as np
import pytest

from attnprobe.api.explaining import explain_folder
from attnprobe.api.options import parse_explain_settings
from attnprobe_harness.backends.attention import Attention
from attnprobe_harness.backends.protocol import Backend, Intervention, Reply
from tests.support.commands import command
from tests.support.sweeps import scripted_target, suite_data, sweep

RUNS, LONG = 8, 300
UNMOVED = Intervention()


class Simulated(Backend):
    """It obeys in 95% of trials. Without attention on the rule that falls to 25%, or else with length it does."""

    abilities = frozenset(("measure", "steer"))

    def __init__(self, needs_attention):
        self._needs_attention = needs_attention

    def generate(self, requests, follow_ups):
        for request in requests:
            prompt, change = request.prompt, request.intervention or UNMOVED
            mass = 4 / len(prompt)
            if change.span == "rule" and change.target is not None:
                mass = float(np.nanmean(change.target))
            lost = mass < 2 * 4 / LONG if self._needs_attention else len(prompt) > LONG / 2
            obeys = "rule" in prompt.spans and Random(request.id).random() < (0.25 if lost else 0.95)
            masses = {name: np.full((1, 2), mass, np.float32) for name in prompt.spans}
            seen, rows = {name: np.ones(1) for name in masses}, {"rule": np.full((1, 2, change.rows), mass)}
            attention = Attention([0], masses, seen, {}, {}, rows if change.traced else {})
            yield Reply(request, "Yes" if obeys else "No", "stop", 0.0, 1, [5], attention)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("needs_attention", "verdict"), [(True, "dilution"), (False, "not restored by attention")]
)
def test_the_planted_cause_gets_its_verdict(needs_attention, verdict, tmp_path, monkeypatch):
    backend, right, covered = Simulated(needs_attention), 0, 0
    monkeypatch.setattr("attnprobe.api.explaining.find_probe_target", lambda *_: scripted_target(backend))
    for seed in range(RUNS):
        rule, folder = {"check": {"contains": "Yes"}}, tmp_path / str(seed)
        sweep(folder, suite_data(rule, lengths=[LONG], depths=["0%", "50%"], repeats=30, seed=seed), backend)
        explain_folder(folder, None, None, None, parse_explain_settings(cells=2, doses=[]), visible=False)
        command("report", folder, "--figures", 0)
        explanation = json.loads((folder / "summary.json").read_text())["rules"][0]["explanation"]
        right += explanation["verdict"] == verdict
        covered += explanation["share"]["low"] <= needs_attention <= explanation["share"]["high"]
    print(f"{right=} {covered=}")
    assert min(right, covered) >= RUNS - 2  # which a true rate of 95% passes in 99 of 100 such experiments
