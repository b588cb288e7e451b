"""Prepares a sweep, and runs it into a folder."""

from __future__ import annotations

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
from attnprobe_harness.runs.assessing.judging import judge_run
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.merge import open_to_write
from attnprobe_harness.runs.planning.plan import Plan
from attnprobe_harness.runs.planning.workload import estimate
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.runs.runner import own_contexts, run_plan
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.spec.suite import SuiteSource
from attnprobe_harness.store.export.tables import RunTables, read_tables
from attnprobe_harness.store.shards import WHOLE, Shard
from attnprobe_harness.store.trials import describe_model


@dataclass(frozen=True, slots=True)
class Sweep:
    plan: Plan
    scorer: Scorer
    judge: Target | None
    prober: Target | None = None
    probe_size: int | None = None
    kept: bool = True  # whether the run's folder outlasts the call

    @property
    def warnings(self) -> list[str]:
        own = self.judge is not None and self.judge.fingerprint == self.plan.target.fingerprint
        needless = self.probe_size is not None and self.prober is None
        return [
            *self.plan.warnings,
            *["The judge is the model under test, so it is not independent."] * own,
            *["A transformers sweep records attention in every trial, so none is probed again."] * needless,
            *(self._hook_warnings() if self.kept else []),
        ]

    def _hook_warnings(self) -> list[str]:
        target, found = self.plan.target, []
        if target.hooks and not target.tagged:
            found.append(
                f"{target.name} has {target.hooks}. What a hook does cannot be seen in the weights, so no stored "
                'reply is reused. To resume a run, pass model_version="a-name" each time, and change the name '
                "whenever the hooks change."
            )
        if self.judge and self.judge.hooks:
            found.append(f"The judge has {self.judge.hooks}, so none of its stored verdicts is reused.")
        return found

    def run(
        self,
        folder: Path,
        progress: Progress,
        budget: Budget,
        visible: bool = True,
        shard: Shard | None = None,
    ) -> RunTables:
        for target in filter(None, (self.plan.target, self.judge)):
            budget.require_price(target)
            target.check_ready()
        longest = estimate(self.plan).longest
        for target in filter(None, (self.plan.target, self.prober)):
            target.expect(longest)
        with open_to_write(folder, shard, create=True) as opened:
            try:
                with show_progress(progress, visible):
                    run_plan(self.plan, self.scorer, opened, progress, budget, shard or WHOLE)
                    if self.judge:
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
        own = [case.id for context in own_contexts(self.plan, shard) for case in context.cases]
        return replace(tables, missing=tables.missing[tables.missing["case_id"].isin(own)])


def prepare(
    suite: SuiteSource,
    model: Any,
    models: PathLike | None = None,
    judge: Any = None,
    model_version: str | None = None,
    skip_unfit: bool = False,
    kept: bool = True,
    controls: bool = True,
    probe: int | None = None,
) -> Sweep:
    """Everything that can be checked before a model is loaded or called."""
    spec = find_suite(suite)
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
    plan = Plan(spec, target, skip_unfit, controls)
    prober = None
    if probe is not None and target.entry.backend != "transformers":  # which records attention as it goes
        prober = find_prober(
            describe_model(target), None if target.entry.served else target.entry, models, probe
        )
    judge = None if judge is None else for_one_call(find_target(judge, models, kept), call)
    return Sweep(plan, scorer, judge, prober, probe, kept)
