"""The cells and flags of a grid that comes from a scripted sweep."""

import pytest

from attnprobe_harness.analysis.notes import rule_flags
from attnprobe_harness.analysis.result_grid import result_grids
from attnprobe_harness.analysis.verdicts.rule import rule_verdict
from tests.support.sweeps import Scripted, obeys_when_early, suite_data, sweep

HELLO = {"text": "Say hello.", "check": {"contains": "hello"}}
SECRET = {"kind": "prohibition", "check": {"not_contains": "{canary}"}}


def swept_grid(tmp_path, rule=None, script=obeys_when_early, **settings):
    return result_grids(sweep(tmp_path, suite_data(rule, **settings), Scripted(script)))[0]


def says(text, finish="stop"):
    return lambda request: (text, finish)


@pytest.mark.parametrize(
    ("rule", "script", "kinds"),
    [
        (None, obeys_when_early, []),
        (HELLO, says("No"), ["fails_baseline"]),
        (HELLO, says("Hello"), ["passes_absent"]),
        (HELLO, says("Say hello."), ["recited", "passes_absent"]),
        (
            {"check": {"ends_with": "bye"}},
            says("Well", "length"),
            ["fails_baseline", "control_unknown", "unscored"],
        ),
        (SECRET, says("No"), ["refuses_everything"]),
        ({**SECRET, "recall": "Code?"}, obeys_when_early, ["fails_baseline", "not_recalled"]),
    ],
)
def test_the_controls_raise_their_flags(tmp_path, rule, script, kinds):
    grids = [swept_grid(tmp_path, rule, script)]
    assert [flag.kind for flag in rule_flags(grids, rule_verdict(grids))] == kinds


def test_repeats_of_one_greedy_prompt_count_once(tmp_path):
    grid = swept_grid(tmp_path, HELLO, says("Hello"), repeats=5)
    assert (grid.baseline.n, grid.cell("sweep", 200, 0.5).n) == (2, 10)


def test_unscored_trials_count_neither_way(tmp_path):
    def script(request):
        return (
            ("", "length") if "front" in request.prompt.messages[-1]["content"] else obeys_when_early(request)
        )

    cell = swept_grid(tmp_path, script=script).cell("sweep", 200, 0)
    assert (cell.n, cell.unscored, cell.adherence.value) == (2, 2, 1)
