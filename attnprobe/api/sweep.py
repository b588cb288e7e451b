"""Prepares a sweep, and runs it into a folder."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from attnprobe.api.targets import PathLike, find_prober, find_target, for_one_call
from attnprobe.catalog import find_suite
from attnprobe.progress import show_progress
from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.errors import InputError, RunStopped
from attnprobe_harness.hashing import digest
from attnprobe_harness.runs.assessing.judging import judge_run, require_room_to_judge
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.planning.default_max_tokens import (
    plan_with_default,
    stored_max_tokens,
    with_max_tokens,
)
from attnprobe_harness.runs.planning.plan import Plan
from attnprobe_harness.runs.planning.planner import Planner
from attnprobe_harness.runs.planning.slots import WHOLE_GRID, Slots
from attnprobe_harness.runs.planning.workload import estimate
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.runs.runner import own_cases, run_plan
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.spec.suite import Suite, SuiteSource
from attnprobe_harness.store.export.tables import RunTables, read_tables
from attnprobe_harness.store.merge import open_to_write
from attnprobe_harness.store.meta import describe_model
from attnprobe_harness.store.shards import WHOLE, Shard


@dataclass(frozen=True, slots=True)
class Sweep:
    plan: Plan
    scorer: Scorer
    judge: Target | None
    prober: Target | None = None
    probe_size: int | None = None
    kept: bool = True  # whether the run's folder outlasts the call
    # This is set where the suite leaves max_tokens to the default.
    replan: Callable[[Suite], Plan] | None = None

    def resuming(self, folder: Path) -> "Sweep":
        """Return the sweep with the `max_tokens` of the run in the folder, unless the suite sets its own."""
        if self.replan is None:
            return self
        stored = stored_max_tokens(folder)
        if stored is None or stored == self.plan.suite.max_tokens:
            return self
        plan = self.replan(with_max_tokens(self.plan.suite, stored))
        return replace(self, plan=plan, replan=None)

    @property
    def warnings(self) -> list[str]:
        return [*self.plan.warnings, *self._doubts()]

    def _doubts(self) -> Iterator[str]:
        target = self.plan.target
        if self.judge and self.judge.fingerprint == target.fingerprint:
            yield "The judge is the model under test, so it is not independent."
        if self.probe_size is not None and self.prober is None:
            yield "A transformers sweep records attention in every trial, so none is probed again."
        if self.kept and target.hooks and not target.tagged:
            yield (
                f"{target.name} has {target.hooks}. What a hook does cannot be seen in the weights, so no stored "
                'reply is reused. To resume a run, pass model_version="a-name" each time, and change the name '
                "whenever the hooks change."
            )
        if self.kept and self.judge and self.judge.hooks:
            yield f"The judge has {self.judge.hooks}, so none of its stored verdicts is reused."

    def run(
        self,
        folder: Path,
        progress: Progress,
        budget: Budget,
        visible: bool = True,
        shard: Shard | None = None,
        planner: Planner | None = None,
    ) -> RunTables:
        """A caller that brings a `planner` takes its cases from the plan, so it calls `resuming` first."""
        if planner is None and (resumed := self.resuming(folder)) is not self:
            return resumed.run(folder, progress, budget, visible, shard)
        if shard and self.plan.adaptive:
            raise InputError(
                "--adaptive decides from all the verdicts so far, so it cannot be split into shards."
            )
        for target in filter(None, (self.plan.target, self.judge)):
            budget.require_price(target)
            target.check_ready()
        longest = estimate(self.plan).longest
        for target in filter(None, (self.plan.target, self.prober)):
            target.expect(longest)
        with open_to_write(folder, shard, create=True) as opened:
            try:
                with show_progress(progress, visible):
                    run_plan(self.plan, self.scorer, opened, progress, budget, shard or WHOLE, planner)
                    if self.judge:
                        self.plan.target.backend.close()
                        judge_run(opened, self.scorer, self.judge, budget, progress)
                    if self.prober:
                        from attnprobe.experiments.rerun import probe_run

                        probe_run(opened, opened, self.prober, self.probe_size, progress)
            except RunStopped as stop:
                stop.trials = read_tables(opened).trials
                raise
            tables = read_tables(opened)
        if shard is None:
            return tables
        own = [case.id for case in own_cases(self.plan.cases, shard, self.plan.settings.max_tokens)]
        return replace(tables, missing=tables.missing[tables.missing["case_id"].isin(own)])


def prepare(
    suite: SuiteSource | Suite,
    model: Any,
    models: PathLike | None = None,
    judge: Any = None,
    model_version: str | None = None,
    skip_unfit: bool = False,
    kept: bool = True,
    controls: bool = True,
    probe: int | None = None,
    adaptive: bool = False,
    overrides: Mapping[str, object] = {},
    slots: Slots | None = None,
) -> Sweep:
    """Everything that can be checked before a model is loaded or called. `overrides` replace keys of the suite.

    With `slots`, the caller picks the cases to run.
    """
    spec = find_suite(suite).overridden(overrides)
    scorer, judge = Scorer(spec), spec.judge if judge is None else judge
    if judge is None and (judged := [rule.id for rule in spec.rules if rule.rubric]):
        raise InputError(
            f"The check of {judged[0]} needs a judge. Add judge: MODEL to the suite, or pass --judge."
        )
    target, call = find_target(model, models, kept), uuid4().hex
    if model_version:
        fingerprint = digest(target.fingerprint, model_version)
        target = replace(target, version=model_version, fingerprint=fingerprint, tagged=True)
    else:
        target = for_one_call(target, call)
    if spec.score_first and target.entry.logged:
        # Logged replies are scored whole, and the same suite may also be replayed on a model.
        spec = spec.model_copy(update={"score_first": None})
        scorer = Scorer(spec)
    if probe is not None and target.entry.logged:
        raise InputError(
            "Logs do not say which weights wrote them. Run it, then `attnprobe probe RUN -m MODEL`."
        )

    def plan_for(one: Suite) -> Plan:
        return Plan(
            one, target, skip_unfit, controls, adaptive, slots or WHOLE_GRID, sampled=slots is not None
        )

    plan = plan_with_default(spec, target, slots or WHOLE_GRID, plan_for, judged=judge is not None)
    prober = None
    if probe is not None and "measure" not in target.backend.abilities:
        weights = None if target.entry.served else target.entry
        prober = find_prober(describe_model(target), weights, models, probe)
    judge = None if judge is None else for_one_call(find_target(judge, models, kept), call)
    if judge is not None:
        require_room_to_judge(spec, judge)
    return Sweep(plan, scorer, judge, prober, probe, kept, None if spec.sets_max_tokens else plan_for)
