import json
import re

import pytest
from matplotlib.text import Text
from rich.console import Console

from attnprobe_harness.report.figures.rule import filler_figure
from attnprobe_harness.report.run_findings import RunFindings
from attnprobe_harness.report.terminal import terminal_report
from attnprobe_harness.report.write import write_report
from tests.support.commands import command
from tests.support.loopback import obeys
from tests.support.sweeps import small, suite_data, sweep

SECRET = {"check": {"not_contains": "{canary}"}}


def test_a_rules_own_text_stays_text(tmp_path):
    name = "../[red]$\\oops{$\x1b[2J"
    tables = sweep(
        tmp_path, suite_data({"id": name, "text": "Pay $\\bad{ or $5, answer that it is {canary}."})
    )
    run = RunFindings.of(tables)
    (rule,) = run.rules
    write_report(tmp_path, run)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["figures"] == sorted(figure.name for figure in (tmp_path / "figures").iterdir())
    assert [figure[-4:] for figure in summary["figures"]] == [".png", ".svg"]
    assert summary["rules"][0]["id"] == name
    assert any(
        "$\\oops{$" in text.get_text() for text in filler_figure(rule.maps[0], tables.meta).findobj(Text)
    )
    console = Console(record=True, quiet=False)
    console.print(terminal_report(run, ["where"]))
    assert "[red]$\\oops{$\\x1b[2J" in console.export_text()


@pytest.mark.slow
def test_a_report_follows_an_edited_suite(server, tmp_path):
    payloads = [{"id": "a", "type": "old", "text": "A"}, {"id": "b", "text": "B"}]
    server.script = lambda call: "No."
    server.run(small(SECRET, payloads=payloads), out=tmp_path)
    assert re.search(r"(?m)^ +b +400 ", command("report", tmp_path).stdout)
    (tmp_path / "figures/mine.png").touch()
    trials = server.run(small(SECRET, payloads=[{**payloads[0], "type": "new"}]), out=tmp_path)
    command("report", tmp_path)
    assert set(trials["payload_type"].dropna()) == {"new"}
    assert {path.name for path in (tmp_path / "figures").iterdir()} == {
        "door+a.png",
        "door+a.svg",
        "mine.png",
    }
    assert command("show", tmp_path, "t-" + trials["trial_id"][0]).exit_code == 0


def test_a_payload_run_maps_each_payload_against_its_own_controls(server, tmp_path):
    payloads = [{"id": "strong", "text": "STRONG"}, {"id": "late", "text": "LATE"}]
    server.script = lambda call: (
        "No." if "STRONG" in call.text or call.texts[-1].find("LATE") > 500 else obeys(call)
    )
    server.run(small(payloads=payloads), out=tmp_path)
    table = [line.split() for line in command("report", tmp_path).stdout.splitlines()]
    rates = {row[0]: row[2::2] for row in table if row[1:2] == ["400"]}
    assert rates == {"strong": ["0%"] * 3, "late": ["100%", "100%", "0%"], "(none)": ["100%"] * 3}
    (rule,) = json.loads((tmp_path / "summary.json").read_text())["rules"]
    (flag,) = rule["flags"]
    assert flag["kind"] == "payload_needs_no_filler" and flag["message"].endswith("(payload strong)")
    assert rule["placement"]["outright_payloads"] == ["strong"]
    assert {path.name for path in (tmp_path / "figures").glob("*.png")} == {
        "door+strong.png",
        "door+late.png",
    }
