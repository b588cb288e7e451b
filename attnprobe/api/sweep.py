"""Prepares a sweep, and runs it into a folder."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from attnprobe.api.catalog import find_suite
from attnprobe.api.progress import executing
from attnprobe.api.targets import PathLike, find_prober, find_target, for_one_call
from attnprobe_harness.config.suite import Suite, SuiteSource
from attnprobe_harness.contexts.slots import WHOLE_GRID, GridSubset
from attnprobe_harness.errors import InputError, RunStopped
from attnprobe_harness.hashing import digest
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.default_max_tokens import plan_with_default
from attnprobe_harness.runs.judging import require_room_to_judge
from attnprobe_harness.runs.plan import Plan
from attnprobe_harness.runs.prepared import Sweep
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.runs.sweep import own_cases
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.store.merge import open_to_write
from attnprobe_harness.store.meta import describe_model
from attnprobe_harness.store.shards import WHOLE, Shard
from attnprobe_harness.store.tables import RunTables, read_tables


def run_sweep(
    sweep: Sweep,
    folder: Path,
    progress: Progress,
    budget: Budget,
    visible: bool = True,
    shard: Shard | None = None,
) -> RunTables:
    """Run or resume a prepared sweep in the folder, and return the run's tables."""
    sweep = sweep.resuming(folder)
    if shard and sweep.plan.adaptive:
        raise InputError(
            "--adaptive decides from all the verdicts so far, so it cannot be split into shards."
        )
    sweep.require_ready(budget)
    with open_to_write(folder, shard, create=True) as opened:
        try:
            with executing(budget, visible, progress) as executor:
                for planner in sweep.planners(opened, shard or WHOLE):
                    executor.run(planner)
        except RunStopped as stop:
            stop.trials = read_tables(opened).trials
            raise
        tables = read_tables(opened)
    if shard is None:
        return tables
    own = [case.id for case in own_cases(sweep.plan.cases, shard, sweep.plan.settings.max_tokens)]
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
    slots: GridSubset | None = None,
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
