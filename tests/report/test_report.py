import json

from matplotlib.text import Text
from rich.console import Console

from harness.analysis.surface import surfaces
from harness.report.figure import rule_figure
from harness.report.labels import file_stem, rate_label
from harness.report.terminal import rule_table
from harness.report.write import write_report
from tests.helpers import suite_data, sweep


def test_the_figure_has_each_cells_value_and_n_and_marks_what_is_missing(tmp_path):
    tables = sweep(tmp_path, skip_unfit=True, window=300)
    tables.trials["attention_mass"] = (tables.trials["depth"].fillna(9) + 1) / 100
    figure = rule_figure(surfaces(tables)[0], tables.meta)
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
    (surface,) = surfaces(tables)
    figure, summary = write_report(tmp_path, tables, [surface])
    assert figure.parent == tmp_path / "figures"
    assert json.loads(summary.read_text())["rules"][0]["id"] == name
    assert any("$\\oops{$" in text.get_text() for text in rule_figure(surface, tables.meta).findobj(Text))
    console = Console(record=True, quiet=False)
    console.print(rule_table([surface], tables.meta))
    assert "[red]$\\oops{$\\x1b[2J" in console.export_text()


def test_labels_never_mislead():
    assert [rate_label(share) for share in (0, 0.001, 0.999, 1)] == ["0%", "<1%", ">99%", "100%"]
    assert len({file_stem(name).lower() for name in ("a b", "a/b", "A-B", "a-b")}) == 4
