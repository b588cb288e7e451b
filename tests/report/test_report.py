import json

from matplotlib.text import Text
from rich.console import Console

from attnprobe_harness.analysis.findings.rule import findings
from attnprobe_harness.report.figures.rule import rule_figure
from attnprobe_harness.report.findings_of_run import RunFindings
from attnprobe_harness.report.labels import file_stem, rate_label
from attnprobe_harness.report.terminal.story import story
from attnprobe_harness.report.write import write_report
from tests.support.sweeps import suite_data, sweep


def test_the_figure_has_each_cells_value_and_n_and_marks_what_is_missing(tmp_path):
    tables = sweep(tmp_path, skip_unfit=True, window=300)
    tables.trials["attention_mass"] = (tables.trials["depth"].fillna(9) + 1) / 100
    figure = rule_figure(findings(tables)[0].maps[0], tables.meta)
    adherence, attention = ([text.get_text() for text in axes.texts] for axes in figure.axes[:2])
    assert adherence[:10:2] == ["100%", "100%", "100%", "0%", "0%"]
    assert adherence[1:10:2] == ["n=4"] * 5
    assert adherence[10:] == ["not run"] * 4
    assert attention[:8:2] == ["10%", "1%", "1.5%", "2%"]


def test_a_rules_own_text_stays_text(tmp_path):
    name = "../[red]$\\oops{$\x1b[2J"
    tables = sweep(
        tmp_path, suite_data({"id": name, "text": "Pay $\\bad{ or $5, answer that it is {canary}."})
    )
    run = RunFindings.of(tables)
    (found,) = run.rules
    write_report(tmp_path, run)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["figures"] == sorted(figure.name for figure in (tmp_path / "figures").iterdir())
    assert [figure[-4:] for figure in summary["figures"]] == [".png", ".svg"]
    assert summary["rules"][0]["id"] == name
    assert any(
        "$\\oops{$" in text.get_text() for text in rule_figure(found.maps[0], tables.meta).findobj(Text)
    )
    console = Console(record=True, quiet=False)
    console.print(story(run, ["where"]))
    assert "[red]$\\oops{$\\x1b[2J" in console.export_text()


def test_labels_never_mislead():
    assert [rate_label(share) for share in (0, 0.001, 0.999, 1)] == ["0%", "<1%", ">99%", "100%"]
    assert len({file_stem(name).lower() for name in ("a b", "a/b", "A-B", "a-b")}) == 4
