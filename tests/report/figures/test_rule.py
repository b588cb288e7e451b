import pytest
from matplotlib.figure import Figure

import attnprobe
from attnprobe_harness.analysis.findings.rule import run_findings
from attnprobe_harness.errors import InputError
from attnprobe_harness.report.figures.rule import conversation_figure, filler_figure
from tests.support.live import AHOY, answer, findings, live_suite, model, plain_chat, run, text_of, turn_of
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


def slips(request):
    """Break the rule at turn 2 of the first conversation, and at turn 4 of the second."""
    customer = int(text_of(request).split("Customer ")[-1][0])
    return "Ahoy! " * ((customer, turn_of(request)) not in ((0, 2), (1, 4))) + answer(request)


def panels(tables):
    """Return the figure's panels, as lists by the label of their y axis."""
    by_label = {}
    for axes in conversation_figure(findings(tables).maps[0], tables.meta).axes:
        by_label.setdefault(axes.get_ylabel(), []).append(axes)
    return by_label


@pytest.mark.parametrize("grid", [{"turns": [1, 5]}, {"lengths": [1000]}], ids=["turns", "lengths"])
def test_the_unbroken_share_and_the_attention_are_drawn_at_real_turns(tmp_path, grid):
    records = [plain_chat(number, 5) for number in range(4)]
    tables = run(tmp_path, live_suite(tmp_path, records, controls=False, **grid), model(slips))
    tables.trials["attention_mass"] = 0.1 / tables.trials["turn"]
    found = panels(tables)
    (unbroken,) = found["Conversations still unbroken"]
    (steps,) = unbroken.lines
    assert steps.get_drawstyle() == "steps-post" and unbroken.get_xlabel() == "Turn"
    assert steps.get_xydata()[-4:].tolist() == [[2, 0.75], [3, 0.75], [4, 0.5], [5, 0.5]]
    assert not unbroken.get_shared_x_axes().joined(unbroken, found["Adherence"][0])
    attention = dict(found["Attention on the rule"][-1].lines[0].get_xydata())
    assert attention[4] == pytest.approx(0.025)


def test_attention_is_drawn_once_where_the_grid_has_every_turn(tmp_path):
    tables = run(tmp_path, live_suite(tmp_path, [plain_chat(0, 3)], controls=False), model(slips))
    with pytest.raises(InputError, match="no attention"):
        attnprobe.plot.turns(tmp_path / "run", measure="attention_along_the_way")
    tables.trials["attention_mass"] = 0.1 / tables.trials["turn"]
    assert len(panels(tables)["Attention on the rule"]) == 1


def test_the_turn_at_which_the_rule_was_dropped_is_marked_on_both_axes(tmp_path):
    rule = {"id": "ahoy", "quote": AHOY["text"], "check": AHOY["check"]}
    records = [plain_chat(0, 5, first_message=f"Customer 0. {AHOY['text']}")]
    suite = live_suite(tmp_path, records, rule, turns=[1, 5], compact={"last": 3}, controls=False)
    found = panels(run(tmp_path, suite, model(slips)))
    (alone,) = attnprobe.plot.turns(tmp_path / "run", measure="unbroken", ax=Figure().subplots()).axes
    marks = [axes.lines[-1] for axes in (*found["Adherence"], *found["Conversations still unbroken"], alone)]
    assert {mark.get_label() for mark in marks} == {"dropped from the prompt at turn 3"}
    assert [mark.get_xdata()[0] for mark in marks] == [0.5, 3, 3]
