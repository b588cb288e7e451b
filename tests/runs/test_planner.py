"""A planner that looks at the verdicts so far runs through the same loop as the grid."""

from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.planning.plan import Plan
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.runs.runner import run_plan
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.spec.suite import load_suite
from attnprobe_harness.store.export.tables import read_tables
from attnprobe_harness.store.folder import open_run
from tests.helpers import Scripted, scripted_target, suite_data, sweep


class Deepening:
    """Takes one depth at a time, and stops after the first at which the rule fails."""

    def __init__(self, cases):
        depths = sorted({case.context.cell.depth for case in cases} - {None})
        self._rounds = iter(
            [[case for case in cases if case.context.cell.depth == depth] for depth in depths]
        )

    def next_cases(self, read_outcomes):
        return next(self._rounds, []) if all(one.obeyed for one in read_outcomes().values()) else []


def test_a_planner_gets_the_verdicts_and_a_grid_then_fills_in_the_rest(tmp_path):
    data, backend = suite_data(lengths=400, depths=["0%", "50%", "90%", "100%"]), Scripted()
    plan = Plan(suite := load_suite(data), scripted_target(backend))
    with open_run(tmp_path, create=True) as run:
        run_plan(plan, Scorer(suite), run, Progress(), Budget(), planner=Deepening(plan.cases))
        tables = read_tables(run)
    assert tables.trials.groupby("depth")["adhered"].mean().to_dict() == {0: 1, 0.5: 1, 0.9: 0}
    assert tables.missing.empty
    assert len(sweep(tmp_path, data, backend).trials) == len(backend.requests) == len(plan.cases)
