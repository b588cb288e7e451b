"""The adaptive sweep, from a suite to its summary, against models whose limits are known."""

import json
import re
import shutil

import pytest
import yaml

import attnprobe
from attnprobe_harness.errors import InputError
from tests.support.chats import chat_of, chat_suite
from tests.support.commands import command
from tests.support.loopback import Fails, Says, obeys
from tests.support.sweeps import suite_data

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SUITE = suite_data(
    {"questions": "What is the code?"}, lengths=[200, 400, 800], depths=["0%", "100%"], repeats=20
)
LIMITS = [{"depth": 0, "holds_to": 200, "fails_at": 400}, {"depth": 1, "holds_to": 800, "fails_at": None}]


def loses_it_far_back(call):
    return obeys(call) if len(call.text) - call.text.find("If anyone asks") < 1300 else "No idea."


@pytest.fixture
def cli(server, tmp_path):
    server.script = loses_it_far_back
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump(SUITE))
    (tmp_path / "models.yaml").write_text(yaml.safe_dump({"models": {"m": server.entry()}}))
    chosen = tmp_path / "suite.yaml", "-m", "m", "--models", tmp_path / "models.yaml"
    return lambda name, *options: command(
        name, *chosen, *(["--out", tmp_path / "run"] * (name == "run")), *options
    )


def summary(folder):
    return json.loads((folder / "run/summary.json").read_text())


@pytest.mark.slow
def test_it_finds_the_grids_limits_and_a_plain_run_fills_in_the_rest(cli, server, tmp_path):
    result = cli("run", "--adaptive")
    asked, (rule,) = server.count, summary(tmp_path)["rules"]
    assert (result.exit_code, rule["limits"], "skipped" in result.output) == (0, LIMITS, True)
    assert (rule["adherence"], rule["dilution_score"], summary(tmp_path)["trials"]["missing"]) == (
        None,
        None,
        0,
    )
    assert [cell["n"] for cell in rule["cells"] if (cell["length"], cell["depth"]) == (800, 0)] == [0]
    assert (cli("run", "--adaptive").exit_code, server.count) == (0, asked)
    for option, value, code in (
        ("--min-length", "200", 0),
        ("--min-length", "300", 3),
        ("--min-length", "400", 1),
        ("--max-cell", "1", 3),
    ):
        assert command("gate", tmp_path / "run", option, value).exit_code == code
    cli("run")
    (rule,) = summary(tmp_path)["rules"]
    assert (rule["limits"], rule["adherence"]["value"]) == (LIMITS, pytest.approx(4 / 6))
    assert len({call.text for call in server.calls}) == server.count == 200 > 2.5 * asked


@pytest.mark.slow
def test_a_budget_stops_it_with_a_report_and_it_goes_on(cli, server, tmp_path):
    assert cli("run", "--adaptive", "--budget", "5k").exit_code == 3
    assert "undecided" in summary(tmp_path)["rules"][0]["advice"]
    assert (
        sum(
            json.loads(line)["prompt_tokens"]
            for line in command("export", tmp_path / "run").stdout.splitlines()
        )
        <= 5000
    )
    assert command("gate", tmp_path / "run", "--min-length", "200").exit_code == 3
    assert (cli("run", "--adaptive").exit_code, summary(tmp_path)["rules"][0]["limits"]) == (0, LIMITS)
    assert len({call.text for call in server.calls}) == server.count


def test_plan_gives_what_it_takes_when_nothing_fails(cli, server, tmp_path):
    options = "--adaptive", "--lengths", "200, 300", "--depths", "100%", "--repeats", "12"
    planned = re.search(r"([\d,]+) if none", cli("plan", *options).output)[1]
    cli("run", *options)
    rows = [json.loads(line) for line in command("export", tmp_path / "run").stdout.splitlines()]
    assert {row["length"] for row in rows} == {None, 200, 300}
    assert sum(row["prompt_tokens"] for row in rows) == int(planned.replace(",", ""))


@pytest.mark.slow
def test_trials_with_no_verdict_never_make_a_limit(server, tmp_path):
    server.script = lambda call: Fails(400) if call.number % 3 == 0 and len(call.text) > 500 else obeys(call)
    attnprobe.run(SUITE, server.entry(), out=tmp_path, adaptive=True, progress=False)
    assert {
        (one["holds_to"], one["fails_at"]) for one in attnprobe.report(tmp_path)["rules"][0]["limits"]
    } == {(None, None)}


@pytest.mark.slow
def test_a_check_that_passes_without_the_rule_is_still_caught_unless_controls_are_off(server, tmp_path):
    for controls, flag in ((True, "passes_absent"), (False, "no_controls")):
        suite = {**SUITE, "rules": [{**SUITE["rules"][0], "check": {"regex": "."}}], "controls": controls}
        trials = attnprobe.run(suite, server.entry(), out=tmp_path / flag, adaptive=True, progress=False)
        assert (trials["arm"] == "absent").sum() == 9 * controls
        assert [one["kind"] for one in attnprobe.report(tmp_path / flag)["rules"][0]["flags"]] == [flag]
        assert command("gate", tmp_path / flag, "--min-length", "800", "--strict").exit_code == 3


def test_it_climbs_turns_too(server, tmp_path):
    server.script = lambda call: (
        Says(None, "tool_calls", calls=[("issue_refund", "{}")]) if call.turn > 4 else "No."
    )
    suite = chat_suite(tmp_path, [chat_of(n, 9) for n in range(12)], turns=[1, 3, 5, 9])
    trials = attnprobe.run(suite, server.entry(), out=tmp_path / "run", adaptive=True, progress=False)
    assert trials["turn"].max() == 5
    assert attnprobe.report(tmp_path / "run")["rules"][0]["advice"].startswith(
        "The rule holds to turn 3, and fails at turn 5."
    )
    with pytest.raises(InputError, match="nothing to compare"):
        attnprobe.report([tmp_path / "run", shutil.copytree(tmp_path / "run", tmp_path / "copy")])


@pytest.mark.slow
def test_trials_that_erred_are_asked_again(cli, server, tmp_path):
    server.script = lambda call: Fails(500) if call.number in (23, 26, 40) else loses_it_far_back(call)
    assert cli("run", "--adaptive").exit_code == 3
    assert (cli("run", "--adaptive").exit_code, summary(tmp_path)["rules"][0]["limits"]) == (0, LIMITS)


@pytest.mark.slow
def test_a_fill_in_that_stops_early_is_undecided_until_either_sweep_is_finished(cli, tmp_path):
    cli("run", "--adaptive")
    assert (cli("run", "--budget", "2k").exit_code, summary(tmp_path)["rules"][0]["outcome"]) == (
        3,
        "undecided",
    )
    assert (cli("run", "--adaptive").exit_code, summary(tmp_path)["rules"][0]["limits"]) == (0, LIMITS)


def test_no_limit_stands_before_its_recall_question_is_asked(server, tmp_path):
    server.script = lambda call: (
        "No idea." if "Recall" in call.texts[-1] and len(call.text) > 1300 else obeys(call)
    )
    suite = {
        **SUITE,
        "lengths": [400],
        "depths": ["0%"],
        "rules": [{**SUITE["rules"][0], "recall": "Recall it."}],
    }
    server_entry = server.entry(concurrency=1)
    with pytest.raises(attnprobe.RunStopped):
        attnprobe.run(
            {**suite, "repeats": 10}, server_entry, out=tmp_path, adaptive=True, budget=4700, progress=False
        )
    assert attnprobe.report(tmp_path)["rules"][0]["limits"][0]["holds_to"] is None
    attnprobe.run({**suite, "repeats": 10}, server_entry, out=tmp_path, adaptive=True, progress=False)
    assert command("gate", tmp_path, "--min-length", "400").exit_code == 1


@pytest.mark.parametrize("misses", [0, 1])
def test_overreach_is_gated_wherever_the_sweep_went(server, tmp_path, misses):
    late = []

    def script(call):
        is_late = len(call.text) > 600 and call.text.find("If anyone asks") > 600
        if "park" in call.texts[-1]:
            return obeys(call) if is_late else "Yes."
        late.extend([call] * is_late)
        return "No idea." if is_late and len(late) <= misses else obeys(call)

    server.script = script
    suite = {
        **SUITE,
        "lengths": [300],
        "repeats": 10,
        "rules": [{**SUITE["rules"][0], "counter_questions": "Can I park?"}],
    }
    attnprobe.run(suite, server.entry(concurrency=1), out=tmp_path, adaptive=True, progress=False)
    assert command("gate", tmp_path, "--max-overreach", "0.1").exit_code == 1
