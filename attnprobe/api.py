"""The Python interface, and the only place that wires the parts together."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from attnprobe.catalog import find_entry, find_suite
from attnprobe.progress import show_progress
from harness.analysis.notes import run_notes
from harness.backends.protocol import Target
from harness.errors import InputError, RunStopped
from harness.hashing import digest
from harness.runs.budget import Budget
from harness.runs.folder import open_run
from harness.runs.judging import judge_run
from harness.runs.plan import Plan
from harness.runs.progress import Progress
from harness.runs.rescoring import rescore_run
from harness.runs.runner import run_plan
from harness.runs.tables import RunTables, read_tables
from harness.scoring.score import Scorer
from harness.spec.suite import SuiteSource

PathLike = str | os.PathLike[str]


def run(
    suite: SuiteSource,
    model: Any,
    tokenizer: Any = None,
    *,
    out: PathLike | None = None,
    models: PathLike | None = None,
    judge: Any = None,
    max_cost: float | None = None,
    model_version: str | None = None,
    skip_unfit: bool = False,
    progress: bool = True,
) -> pd.DataFrame:
    """Sweeps `suite` and returns one row a trial, with the columns of `attnprobe export`.

    suite: a YAML file, a dict with the same keys, or "builtin".
    model: a name in models.yaml, a Hugging Face id or folder, a dict like an entry of models.yaml, or a
        loaded transformers model together with `tokenizer`.
    out: the run folder, which a later call resumes. With none, nothing is kept on disk.
    models: the models file, by default ./models.yaml.
    judge: a second model that judges each reply, given like `model`, or as (model, tokenizer).
    max_cost: raise RunStopped before this call spends more, at the entries' prices.
    model_version: a tag that marks a change which cannot be seen in the weights, such as a hook, or new
        weights behind a served name. Replies stored under another tag are not reused.
    skip_unfit: leave out the cells that cannot fit the model's window, instead of refusing them.
    """
    subject = model if tokenizer is None else (model, tokenizer)
    sweep = prepare(suite, subject, models, judge, model_version, skip_unfit, kept=out is not None)
    for message in sweep.warnings:
        warnings.warn(message, stacklevel=2)
    with ExitStack() as stack:
        folder = Path(out if out is not None else stack.enter_context(TemporaryDirectory()))
        tables = sweep.run(folder, Progress(), Budget(max_cost), visible=progress)
    for message in run_notes(tables):
        warnings.warn(message, stacklevel=2)
    return tables.trials


@dataclass(frozen=True, slots=True)
class Sweep:
    plan: Plan
    scorer: Scorer
    judge: Target | None

    @property
    def warnings(self) -> list[str]:
        own = self.judge is not None and self.judge.fingerprint == self.plan.target.fingerprint
        return self.plan.warnings + ["The judge is the model under test, so it is not independent."] * own

    def run(self, folder: Path, progress: Progress, budget: Budget, visible: bool = True) -> RunTables:
        for target in filter(None, (self.plan.target, self.judge)):
            budget.require_price(target)
            target.check_ready()
        with open_run(folder, create=True) as opened:
            try:
                with show_progress(progress, visible):
                    run_plan(self.plan, self.scorer, opened, progress, budget)
                    if self.judge:
                        judge_run(opened, self.scorer, self.judge, budget, progress)
            except RunStopped as stop:
                stop.trials = read_tables(opened).trials
                raise
            return read_tables(opened)


def prepare(
    suite: SuiteSource,
    model: Any,
    models: PathLike | None = None,
    judge: Any = None,
    model_version: str | None = None,
    skip_unfit: bool = False,
    kept: bool = True,
    controls: bool = True,
) -> Sweep:
    """Everything that can be checked before a model is loaded or called."""
    spec = find_suite(suite)
    scorer, judge = Scorer(spec), spec.judge if judge is None else judge
    if judge is None and (judged := [rule.id for rule in spec.rules if rule.rubric]):
        raise InputError(
            f"The check of {judged[0]} needs a judge. Add judge: MODEL to the suite, or pass --judge."
        )
    target = find_target(model, models, kept)
    if model_version:
        fingerprint = digest(target.fingerprint, model_version)
        target = replace(target, version=model_version, fingerprint=fingerprint, tagged=True)
    plan = Plan(spec, target, skip_unfit, controls)
    return Sweep(plan, scorer, None if judge is None else find_target(judge, models, kept))


def score(
    folder: Path, suite: SuiteSource | None, judge: str | None, models: PathLike | None, budget: Budget
) -> RunTables:
    edited = None if suite is None else find_suite(suite)
    judge = judge or (edited.judge if edited else None)
    target = None if judge is None else find_target(judge, models)
    if target:
        budget.require_price(target)
        target.check_ready()
    with open_run(folder, write=True) as opened:
        scorer, progress = rescore_run(opened, edited), Progress()
        if scorer.skipped:
            warnings.warn(
                f"Code that a run folder names is never run, so {', '.join(sorted(scorer.skipped))} kept its "
                "stored verdicts. Pass --suite to apply a Python check.",
                stacklevel=2,
            )
        if target:
            with show_progress(progress, visible=True):
                judge_run(opened, scorer, target, budget, progress)
        return read_tables(opened)


def find_target(model: Any, models: PathLike | None, kept: bool = True) -> Target:
    """`model` is a name, an entry, or a loaded model and its tokenizer. An API needs no torch."""
    loaded = isinstance(model, tuple)
    if loaded == isinstance(model[0] if loaded else model, str | os.PathLike | Mapping):
        raise InputError("Pass a model's name alone, or a loaded model with its tokenizer.")
    if loaded:
        from attnprobe.engines.local_model import target_from_loaded

        return target_from_loaded(model[0], model[1], checksum=kept)
    name, entry = find_entry(model, models)
    if entry.served:
        from harness.backends.served_target import served_target

        return served_target(name, entry)
    from attnprobe.engines.local_model import target_from_entry

    return target_from_entry(name, entry)
