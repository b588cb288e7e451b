"""The Python interface, and the only place that wires the parts together."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from attnprobe.catalog import find_entry, find_suite
from attnprobe.progress import show_progress
from harness.analysis.explain.explanation import explanations
from harness.analysis.explain.settings import CELLS, Settings
from harness.analysis.inspection import Inspection
from harness.analysis.notes import run_notes
from harness.backends.protocol import Target
from harness.errors import InputError, RunStopped
from harness.hashing import digest
from harness.prompts.quoted import defused
from harness.runs.budget import Budget
from harness.runs.folder import RunFolder, open_run
from harness.runs.judging import judge_run
from harness.runs.merge import join_own_shards
from harness.runs.plan import Plan
from harness.runs.probes import attention_reader
from harness.runs.progress import Progress
from harness.runs.rescoring import rescore_run, trusted_scorer
from harness.runs.runner import own_contexts, run_plan
from harness.runs.shards import WHOLE, Shard, open_shard, shard_folders
from harness.runs.store import describe_model
from harness.runs.tables import RunTables, find_trial, read_tables
from harness.scoring.score import Scorer
from harness.spec.chat import load_chat
from harness.spec.models import ModelEntry
from harness.spec.suite import SuiteSource

if TYPE_CHECKING:
    from attnprobe.experiments.intervene import Cost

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
    probe: int | None = None,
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
    probe: then rerun this many trials through transformers, as `attnprobe.probe` does.
    """
    subject = model if tokenizer is None else (model, tokenizer)
    sweep = prepare(
        suite, subject, models, judge, model_version, skip_unfit, kept=out is not None, probe=probe
    )
    for message in sweep.warnings:
        warnings.warn(message, stacklevel=2)
    with ExitStack() as stack:
        folder = Path(out if out is not None else stack.enter_context(TemporaryDirectory()))
        tables = sweep.run(folder, Progress(), Budget(max_cost), visible=progress)
    return _noted(tables)


def probe(
    run: PathLike,
    model: Any = None,
    *,
    sample: int | None = None,
    models: PathLike | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Follows a run's replies through transformers, and returns its trials with their attention.

    model: a name, id, folder or entry with the sweep's weights; by default the run's own model.
    sample: how many trials, spread evenly over the cells; by default all.
    """
    return _noted(probe_folder(Path(run), model, models, sample, visible=progress))


def explain(
    run: PathLike,
    model: Any = None,
    tokenizer: Any = None,
    *,
    rules: str | Sequence[str] | None = None,
    cells: int = CELLS,
    doses: Sequence[float] | None = None,
    heads: int | None = None,
    suite: SuiteSource | None = None,
    models: PathLike | None = None,
    progress: bool = True,
) -> dict[str, dict[str, Any]]:
    """Tests by intervention whether lost attention is why a rule fails. Returns each rule's explanation.

    model: the sweep's weights, given as in `run`; by default the run's own model.
    rules: their ids; by default all.
    cells: how many of a rule's worst cells to explain.
    doses: the biases of the dose-response curve.
    heads: how many top heads to test against random ones; by default 5% of them.
    suite: the run's suite. A Python check is loaded only from it.
    """
    subject, settings = (
        model if tokenizer is None else (model, tokenizer),
        Settings.of(rules, cells, doses, heads),
    )
    tables = explain_folder(Path(run), subject, models, suite, settings, visible=progress)
    _noted(tables)
    return {found.rule_id: found.as_data() for found in explanations(tables)}


def load_attention(run: PathLike, trial_id: str) -> dict[str, NDArray[np.generic]]:
    """A trial's attention by layer and head, as arrays named `layers`, `prompt/rule` and so on."""
    with open_run(Path(run)) as opened:
        return attention_reader(opened)(find_trial(opened, trial_id)["request_id"])


def _noted(tables: RunTables) -> pd.DataFrame:
    for message in run_notes(tables):
        warnings.warn(message, stacklevel=3)
    return tables.trials


@dataclass(frozen=True, slots=True)
class Sweep:
    plan: Plan
    scorer: Scorer
    judge: Target | None
    prober: Target | None = None
    probe_size: int | None = None

    @property
    def warnings(self) -> list[str]:
        own = self.judge is not None and self.judge.fingerprint == self.plan.target.fingerprint
        needless = self.probe_size is not None and self.prober is None
        return [
            *self.plan.warnings,
            *["The judge is the model under test, so it is not independent."] * own,
            *["A transformers sweep records attention in every trial, so none is probed again."] * needless,
        ]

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
        with _writing(folder, shard, create=True) as opened:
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


@contextmanager
def _writing(folder: Path, shard: Shard | None = None, create: bool = False) -> Iterator[RunFolder]:
    """One shard of a run, or the whole of it with all that its shards have done."""
    if shard:
        with open_shard(folder, shard) as opened:
            yield opened
    else:
        with open_run(folder, write=True, create=create or bool(shard_folders(folder))) as opened:
            join_own_shards(opened)
            yield opened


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
    target = find_target(model, models, kept)
    if model_version:
        fingerprint = digest(target.fingerprint, model_version)
        target = replace(target, version=model_version, fingerprint=fingerprint, tagged=True)
    plan = Plan(spec, target, skip_unfit, controls)
    prober = None
    if probe is not None and target.entry.backend != "transformers":  # which records attention as it goes
        prober = _find_prober(
            describe_model(target), None if target.entry.served else target.entry, models, probe
        )
    return Sweep(plan, scorer, None if judge is None else find_target(judge, models, kept), prober, probe)


def probe_folder(
    folder: Path,
    model: Any,
    models: PathLike | None,
    size: int | None,
    shard: Shard | None = None,
    visible: bool = True,
) -> RunTables:
    from attnprobe.experiments.rerun import probe_run

    with open_run(folder) if shard else _writing(folder) as source, ExitStack() as stack:
        target, progress = _find_prober(source.description(), model, models, size), Progress()
        written = stack.enter_context(open_shard(folder, shard)) if shard else source
        with show_progress(progress, visible):
            probe_run(source, written, target, size, progress, shard or WHOLE)
        return read_tables(source)


def explain_folder(
    folder: Path,
    model: Any,
    models: PathLike | None,
    suite: SuiteSource | None,
    settings: Settings,
    shard: Shard | None = None,
    dry_run: bool = False,
    announce: Callable[[Cost], None] = lambda _: None,
    visible: bool = True,
) -> RunTables:
    from attnprobe.experiments.intervene import Experiment

    with open_run(folder) if shard or dry_run else _writing(folder) as source, ExitStack() as stack:
        target, progress = _find_prober(source.description(), model, models, None), Progress()
        scorer = trusted_scorer(source, None if suite is None else find_suite(suite))
        written = stack.enter_context(open_shard(folder, shard)) if shard and not dry_run else source
        experiment = Experiment(source, written, target, scorer, settings, shard or WHOLE)
        announce(experiment.cost())
        if not dry_run:
            with show_progress(progress, visible):
                experiment.run(progress)
        return read_tables(source)


def _find_prober(meta: dict[str, Any], model: Any, models: PathLike | None, size: int | None) -> Target:
    from attnprobe.experiments import likeness

    if size is not None and size < 1:
        raise InputError("The number of trials to probe must be 1 or more.")
    likeness.require_known_tokens(meta)
    target = local_target(likeness.stored_entry(meta) if model is None else model, models)
    likeness.cautions(meta, target)
    return target


def inspect_chat(file: Path, model: str, quotes: list[str], models: PathLike | None) -> Inspection:
    chat = load_chat(file)
    from attnprobe.experiments.own_prompt import inspect_messages, left_out

    target = plain = local_target(model, models)
    if chat.tools:
        variables = {**target.entry.chat_template_kwargs, "tools": defused(target.tokenizer, chat.tools)}
        target = local_target(target.entry.model_copy(update={"chat_template_kwargs": variables}), models)
    for message in (*target.warnings, *left_out(chat, target, plain)):
        warnings.warn(message, stacklevel=2)
    return inspect_messages(target, chat.messages, quotes)


def local_target(model: Any, models: PathLike | None) -> Target:
    """The weights that a name or an entry stands for, in the transformers engine."""
    from attnprobe.engines.local_model import for_transformers, target_from_entry

    if not isinstance(model, str | os.PathLike | Mapping | ModelEntry):
        return find_target(model, models)  # already loaded
    name, entry = (model.model, model) if isinstance(model, ModelEntry) else find_entry(model, models)
    return target_from_entry(name, for_transformers(name, entry))


def score(
    folder: Path, suite: SuiteSource | None, judge: str | None, models: PathLike | None, budget: Budget
) -> RunTables:
    edited = None if suite is None else find_suite(suite)
    judge = judge or (edited.judge if edited else None)
    target = None if judge is None else find_target(judge, models)
    if target:
        budget.require_price(target)
        target.check_ready()
    with _writing(folder) as opened:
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
