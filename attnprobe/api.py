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
from harness.backends.protocol import Target
from harness.errors import InputError
from harness.hashing import digest
from harness.runs.folder import open_run
from harness.runs.plan import Plan
from harness.runs.runner import Progress, run_plan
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
    model_version: a tag that marks a change which cannot be seen in the weights, such as a hook. Replies
        stored under another tag are not reused.
    skip_unfit: leave out the cells that cannot fit the model's window, instead of refusing them.
    """
    sweep = prepare(suite, model, tokenizer, models, model_version, skip_unfit, kept=out is not None)
    for message in sweep.plan.warnings:
        warnings.warn(message, stacklevel=2)
    with ExitStack() as stack:
        folder = Path(out if out is not None else stack.enter_context(TemporaryDirectory()))
        return sweep.run(folder, Progress(), visible=progress).trials


@dataclass(frozen=True, slots=True)
class Sweep:
    plan: Plan
    scorer: Scorer

    def run(self, folder: Path, progress: Progress, visible: bool = True) -> RunTables:
        with open_run(folder, create=True) as opened:
            with show_progress(progress, visible):
                run_plan(self.plan, self.scorer, opened, progress)
            return read_tables(opened)


def prepare(
    suite: SuiteSource,
    model: Any,
    tokenizer: Any = None,
    models: PathLike | None = None,
    model_version: str | None = None,
    skip_unfit: bool = False,
    kept: bool = True,
) -> Sweep:
    """Everything that can be checked before a model is loaded or called."""
    spec = find_suite(suite)
    scorer = Scorer(spec)
    target = _target(model, tokenizer, models, kept)
    if model_version:
        target = replace(target, version=model_version, fingerprint=digest(target.fingerprint, model_version))
    return Sweep(Plan(spec, target, skip_unfit), scorer)


def _target(model: Any, tokenizer: Any, models: PathLike | None, kept: bool) -> Target:
    if isinstance(model, tuple) and tokenizer is None:
        model, tokenizer = model
    named = isinstance(model, str | os.PathLike | Mapping)
    if named == (tokenizer is not None):
        raise InputError("Pass a model's name alone, or a loaded model with its tokenizer.")
    found = find_entry(model, models) if named else None
    from attnprobe.engines import local_model

    if found is None:
        return local_model.target_from_loaded(model, tokenizer, checksum=kept)
    return local_model.target_from_entry(*found)
