from attnprobe_harness.analysis.findings.rule import run_findings
from attnprobe_harness.report.figures.rule import filler_figure
from tests.support.sweeps import sweep


def test_the_figure_has_each_cells_value_and_n_and_marks_what_is_missing(tmp_path):
    tables = sweep(tmp_path, skip_unfit=True, window=300)
    tables.trials["attention_mass"] = (tables.trials["depth"].fillna(9) + 1) / 100
    figure = filler_figure(run_findings(tables)[0].maps[0], tables.meta)
    adherence, attention = ([text.get_text() for text in axes.texts] for axes in figure.axes[:2])
    assert adherence[:10:2] == ["100%", "100%", "100%", "0%", "0%"]
    assert adherence[1:10:2] == ["n=4"] * 5
    assert adherence[10:] == ["not run"] * 4
    assert attention[:8:2] == ["10%", "1%", "1.5%", "2%"]
