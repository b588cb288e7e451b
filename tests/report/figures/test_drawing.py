import pytest
from matplotlib.figure import Figure

from attnprobe_harness.report.figures.drawing import set_log_mass_ticks


@pytest.mark.parametrize("limits", [(0.0123, 0.0131), (0.011, 0.045), (0.004, 0.15), (1e-7, 0.9)])
def test_a_log_axis_has_several_distinct_ticks(limits):
    axes = Figure().subplots()
    axes.set(yscale="log", ylim=limits)
    set_log_mass_ticks(axes.yaxis)
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert 3 <= len(set(labels)) == len(labels) <= 9
    assert [float(label[:-1]) / 100 for label in labels] == pytest.approx(axes.get_yticks(), rel=0.03)
