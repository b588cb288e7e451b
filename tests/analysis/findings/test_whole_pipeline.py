"""Simulated models with known rates, from a suite to summary.json and the gate's exit code."""

import json
import re
from random import Random

import pytest

from tests.support.commands import command
from tests.support.sweeps import RULE, Scripted, suite_data, sweep

RUNS = 8
DEPTHS = ["0%", "30%", "70%", "100%"]


def swept(folder, seed, early, late):
    """The model obeys with no filler, and otherwise by chance, at a rate set by the rule's half of the prompt."""
    luck = Random(str(folder.name))

    def script(request):
        prompt = request.prompt
        code = re.search(r"it is ([A-Z]{2}\d{4})", prompt.messages[0]["content"])
        rate = (
            1 if "filler" not in prompt.spans else early if (prompt.position or 0) < len(prompt) / 2 else late
        )
        return (code[1] if code and luck.random() < rate else "No."), "stop"

    rule = {"questions": RULE["questions"][:1]}
    sweep(folder, suite_data(rule, lengths=[300], depths=DEPTHS, repeats=30, seed=seed), Scripted(script))
    command("report", folder, "--figures", 0)
    return json.loads((folder / "summary.json").read_text())["rules"][0]


@pytest.mark.slow
def test_a_planted_step_is_found_and_a_flat_map_is_left_alone(tmp_path):
    located = covered = caught = false_cliffs = false_alarms = 0
    for seed in range(RUNS):
        step, flat, again = (tmp_path / f"{name} {seed}" for name in ("step", "flat", "again"))
        found = swept(step, seed, 0.9, 0.4)
        located += any((cliff["before"], cliff["after"]) == (0.3, 0.7) for cliff in found["cliffs"])
        covered += found["dilution_interval"][0] <= 0.35 <= found["dilution_interval"][1]
        false_cliffs += sum(bool(swept(run, seed, 0.9, 0.9)["cliffs"]) for run in (flat, again))
        caught += command("gate", step, "--baseline", flat).exit_code == 1
        false_alarms += command("gate", again, "--baseline", flat).exit_code == 1
    print(f"{located=} {covered=} {caught=} {false_cliffs=} {false_alarms=}")
    # Each bound is one that the true rates of 95% and 5% pass in 99 of 100 such experiments.
    assert min(located, covered, caught) >= RUNS - 2
    assert false_alarms <= 2 and false_cliffs <= 3
