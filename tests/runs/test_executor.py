"""The one loop: planners and selectors can act on earlier replies, and the executor manages the models."""

import sqlite3
from dataclasses import replace

import pytest

from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.config.generation import Sampling
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.runs.executor import Executor, TeacherForcedBatch
from attnprobe_harness.runs.plan import Plan
from attnprobe_harness.store.folder import open_run
from attnprobe_harness.store.tables import read_tables
from tests.support.sweeps import Scripted, run_plan, scripted_target, suite_data, sweep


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
    plan = Plan(load_suite(data), scripted_target(backend))
    with open_run(tmp_path, create=True) as run:
        run_plan(plan, run, selector=Deepening(plan.cases))
        tables = read_tables(run)
    assert tables.trials.groupby("depth")["adhered"].mean().to_dict() == {0: 1, 0.5: 1, 0.9: 0}
    assert tables.missing.empty
    assert len(sweep(tmp_path, data, backend).trials) == len(backend.requests) == len(plan.cases)


class Echoing:
    """Asks one planned question, and then two more, each of which quotes the reply to the one before."""

    def __init__(self, case):
        self._last, self._rounds = case, 0

    def next_cases(self, read_outcomes):
        self._rounds += 1
        if self._rounds > 3:
            return []
        if self._rounds > 1:
            question = f"You said: {read_outcomes()[self._last.id].response}"
            self._last = replace(self._last, id=digest(self._last.id, question), question=question)
        return [self._last]


def test_a_case_can_be_built_from_an_earlier_reply_and_resumes_without_asking_again(tmp_path):
    backend = Scripted(lambda request: (request.prompt.messages[-1]["content"].upper(), "stop"))
    plan = Plan(load_suite(suite_data({"questions": ["Hi"]})), scripted_target(backend))
    for _ in range(2):
        with open_run(tmp_path, create=True) as run:
            run_plan(plan, run, selector=Echoing(plan.cases[0]))
            responses = read_tables(run).trials["response"].tolist()
        assert responses == ["HI", "YOU SAID: HI", "YOU SAID: YOU SAID: HI"] and len(backend.requests) == 3


class Closing(Scripted):
    def __init__(self, name, events):
        super().__init__(lambda _: (events.append(f"ask {name}") or "", "stop"))
        self.close = lambda: events.append(f"close {name}")


class InTurn:
    def __init__(self, *targets):
        self._targets = targets

    def batches(self, progress):
        for target in self._targets:
            yield TeacherForcedBatch(target, [Request("id", None, 1, Sampling())], lambda _: None)


def test_one_local_model_is_loaded_at_a_time_and_a_served_one_unloads_none():
    events = []
    first, second = (scripted_target(Closing(name, events)) for name in ("first", "second"))
    served = replace(first, backend=Closing("served", events), entry=ModelEntry(model="m", backend="openai"))
    with Executor() as executor:
        executor.run(InTurn(first, served, first, second))
    local = [event for event in events if "served" not in event]
    assert local == ["ask first", "ask first", "close first", "ask second", "close second"]


class InFolder(InTurn):
    def __init__(self, folder, *targets):
        super().__init__(*targets)
        self._folder = folder

    def batches(self, progress):
        with open_run(self._folder, create=True):
            yield from super().batches(progress)


def test_a_storage_error_reaches_the_folder_that_the_planner_holds_open(tmp_path):
    def locked(request):
        raise sqlite3.OperationalError("database is locked")

    with Executor() as executor, pytest.raises(InputError, match="locked"):
        executor.run(InFolder(tmp_path, scripted_target(Scripted(locked))))
