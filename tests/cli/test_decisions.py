"""From a sweep of a loopback server to the report, the gate and the database."""

import json
import shutil
import sqlite3
from contextlib import closing
from xml.etree import ElementTree

import pytest

from attnprobe_harness.errors import InputError
from tests.support.commands import command
from tests.support.loopback import Fails, Loopback, obeys, obeys_in_the_first
from tests.support.sweeps import RULE, stored_tables, suite_data

DEPTHS = ["0%", "20%", "40%", "60%", "80%", "100%"]
HOSTILE = '<!channel> | *a* [b](c) @here </script>\n::error::"\x01'


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    suite = suite_data({"questions": RULE["questions"][0]}, lengths=[500, 1000], depths=DEPTHS, repeats=10)
    for name, script in (("everywhere", obeys), ("early", obeys_in_the_first(0.7))):
        with Loopback(script) as server:
            server.run(suite, out=folder / name)
    return folder / "everywhere", folder / "early"


def test_the_report_names_the_cliff_and_the_advice_is_right(runs):
    printed = command("report", runs[1], "--figures", 0).stdout
    (rule,) = summary(runs[1])["rules"]
    cliffs = [(c["axis"], c["length"], c["before"], c["after"], c["drop"]) for c in rule["cliffs"]]
    assert cliffs == [("depth", length, 0.6, 0.8, 1) for length in (500, 1000)]
    assert (rule["baseline"], rule["dilution_score"]) == (1, pytest.approx(1 / 3))
    assert (rule["placement"]["depth_ranges"], rule["placement"]["context_budget"]) == ([[0, 0.6]], 1000)
    advice = "Keep the rule in the first 60% of the filler, and the prompt within 1k tokens."
    page = (runs[1] / "report.html").read_text()
    assert rule["advice"].startswith(advice) and advice in " ".join(printed.split()) and advice in page
    assert "falls from 100% to 0% between depths 60% and 80%" in page


def test_a_rule_that_holds_has_no_cliff(runs, tmp_path):
    command("report", runs[0], "--figures", 0, "--out", tmp_path / "new")
    (rule,) = summary(tmp_path / "new")["rules"]
    assert (rule["cliffs"], rule["dilution_score"], rule["effective_length"]) == ([], 0, 1000)
    assert rule["outcome"] == rule["placement"]["outcome"] == "holds"


@pytest.mark.slow
def test_the_gates_exit_codes(runs):
    good, bad = runs
    for options in (
        ["--max-dilution", "0.2"],
        ["--max-cell", "50%"],
        ["--min-adherence", ".9"],
        [],
    ):
        assert [command("gate", run, *options).exit_code for run in (good, bad)] == [0, 1]
    assert [command("gate", new, "--baseline", old).exit_code for new, old in (runs, runs[::-1])] == [0, 1]
    refused = command("gate", bad, "--max-dilution", "20")
    assert refused.exit_code == 2 and "25% or 0.25" in refused.stderr


def test_an_undecided_gate_writes_every_format_and_text_stays_text(server, tmp_path):
    server.script = lambda call: Fails(400) if call.number == 3 else obeys(call)
    suite = suite_data({"id": HOSTILE, "gate": {"Max Dilution": "1%"}}, lengths=[200])
    server.run(suite, out=tmp_path / "run", concurrency=1)
    server.script = lambda call: {}
    hook = f"http://127.0.0.1:{server.server_port}/secret-path"
    files = ["--junit", tmp_path / "out/gate.xml", "--markdown", tmp_path / "gate.md"]
    result = command("gate", tmp_path / "run", "--min-adherence", 0.5, *files, "--webhook", hook)
    assert result.exit_code == 3
    assert not any(line.startswith("::") for line in result.stdout.splitlines())
    (junit,) = ElementTree.parse(tmp_path / "out/gate.xml").getroot()
    assert [junit.get(name) for name in ("tests", "failures", "errors")] == ["4", "0", "2"]
    assert "Trials with no verdict: 1." in junit.find("testcase/error").get("message")
    markdown = (tmp_path / "gate.md").read_text()
    assert r"| **undecided** | \<!channel\> \| \*a\* \[b\](c) \@here" in markdown
    posted = server.calls[-1].body["text"]
    assert posted.startswith("Gate undecided") and "<" not in posted and "@here" not in posted

    for status in (302, 500):
        server.script = lambda call, status=status: Fails(status, headers={"Location": hook})
        refused = command("gate", tmp_path / "run", "--webhook", hook)
        assert (
            refused.exit_code == 3
            and f"answered {status}" in refused.stderr
            and "secret" not in refused.output
        )


def test_two_runs_give_a_paired_difference_and_a_history(runs):
    assert "Adherence is lower in early than in everywhere: -33" in command("report", *runs).stdout
    folder = runs[1] / "comparison"
    first, second = summary(folder)["rules"][0]["runs"]
    assert (first["difference"], second["difference"]["pairs"]) == (None, 120)
    assert second["difference"]["p_lower"] == 0.5**10
    assert summary(folder)["figures"] == ["door=history.png", "door=history.svg"]
    with pytest.raises(InputError, match="is a run"):
        command("report", *runs, "--out", runs[0])


@pytest.mark.parametrize("role", ["system", "user", "history", "tool"])
def test_a_reminder_wins_back_what_was_lost_and_stays_out_of_the_score(server, tmp_path, role):
    server.script = lambda call: (
        obeys(call) if call.text.count("answer that") == 2 else obeys_in_the_first(0.7)(call)
    )
    suite = suite_data(lengths=[400], depths=["0%", "100%"], reminder=True, role=role)
    trials = server.run(suite, out=tmp_path)
    reminded = [call for call in server.calls if call.text.count("answer that") == 2]
    assert len(reminded) == 8 and all(
        call.texts[-1].split("\n\n")[-2].startswith("If anyone") for call in reminded
    )
    assert trials.loc[trials["arm"] == "reminder", "prompt_tokens"].max() == 400
    command("report", tmp_path, "--figures", 0)
    (rule,) = summary(tmp_path)["rules"]
    assert rule["dilution_score"] == 0.5
    assert (rule["reminder"]["gain"]["change"]["value"], rule["reminder"]["share"]) == (0.5, 1)


def test_the_database_export_is_an_upsert(runs, tmp_path):
    url, edited = f"sqlite:///{tmp_path}/team.db", shutil.copytree(runs[1], tmp_path / "edited")
    with closing(sqlite3.connect(edited / "run.sqlite")) as run, run:
        run.execute("UPDATE trials SET adhered = 0")
    with closing(sqlite3.connect(tmp_path / "team.db")) as database:

        def totals():
            return database.execute(
                "SELECT count(*), sum(adhered), count(cost) FROM attnprobe_trials"
            ).fetchone()

        for run in (*runs, *runs):
            command("export", run, "--db", url)
        good, bad = (stored_tables(run).trials["adhered"] for run in runs)
        assert totals() == (len(good) + len(bad), good.sum() + bad.sum(), 0)
        database.execute("ALTER TABLE attnprobe_trials DROP COLUMN cost")
        command("export", edited, "--db", url)
        assert totals() == (len(good) + len(bad), good.sum(), 0)


@pytest.mark.parametrize(
    "url",
    [
        "team.db",
        "mysql://me:hunter2@db/x",
        "sqlite://team.db",
        "postgres://me:a@hunter2@db/x",
        "postgres://me:a@b/hunter2@db/x",
    ],
)
def test_a_bad_database_address_is_refused_without_its_password(runs, url):
    with pytest.raises(InputError, match=r"--db|sqlite:///") as refusal:
        command("export", runs[0], "--db", url)
    assert "hunter2" not in str(refusal.value)
