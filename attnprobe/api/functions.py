"""The functions that `attnprobe` exports for a whole run."""

import json
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from attnprobe.api.follow_up import explain_folder, probe_folder
from attnprobe.api.sweep import prepare, run_sweep
from attnprobe.api.targets import PathLike
from attnprobe_harness.analysis.notes import run_notes
from attnprobe_harness.config.suite import SuiteSource
from attnprobe_harness.errors import InputError
from attnprobe_harness.explain.explanation import explanations
from attnprobe_harness.explain.settings import CELLS, Settings
from attnprobe_harness.parsing.numbers import token_count
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.store.folder import open_run
from attnprobe_harness.store.probes import attention_reader
from attnprobe_harness.store.tables import RunTables, find_trial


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
    adaptive: bool = False,
    budget: int | str | None = None,
) -> pd.DataFrame:
    """Sweeps `suite` and returns one row a trial, with the columns of `attnprobe export`.

    suite: a YAML file, a dict with the same keys, or "builtin".
    model: a name in models.yaml, a Hugging Face id or folder, a dict like an entry of models.yaml, or a
        loaded transformers model together with `tokenizer`. "logged" scores the replies that the logs hold.
    out: the run folder, which a later call resumes. With none, nothing is kept on disk.
    models: the models file, by default ./models.yaml.
    judge: a second model that judges each reply, given like `model`, or as (model, tokenizer).
    max_cost: raise RunStopped before this call spends more, at the entries' prices.
    model_version: a tag that marks a change which cannot be seen in the weights, such as a hook, or new
        weights behind a served name. Replies stored under another tag are not reused, and a model with
        hooks resumes a run only under a tag.
    skip_unfit: leave out the cells that cannot fit the model's window, instead of refusing them.
    probe: then rerun this many trials through transformers, as `attnprobe.probe` does.
    adaptive: take only the trials that settle how long the prompt may be at each depth.
    budget: raise RunStopped before this call sends more prompt tokens, such as "2m".
    """
    subject = model if tokenizer is None else (model, tokenizer)
    sweep = prepare(
        suite,
        subject,
        models,
        judge,
        model_version,
        skip_unfit,
        out is not None,
        probe=probe,
        adaptive=adaptive,
    )
    for message in sweep.warnings:
        warnings.warn(message, stacklevel=2)
    with ExitStack() as stack:
        folder = Path(out if out is not None else stack.enter_context(TemporaryDirectory()))
        tables = run_sweep(
            sweep, folder, Progress(), Budget(max_cost, token_count("budget", budget)), visible=progress
        )
    return _noted(tables)


def compare(
    candidates: Sequence[Any],
    suite: SuiteSource = "standard",
    *,
    budget: int | str | None = None,
    out: PathLike | None = None,
    lengths: Sequence[int | str] | None = None,
    models: PathLike | None = None,
    judge: Any = None,
    max_cost: float | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Ranks models by how well they keep rules in long prompts, and returns the summary.

    candidates: two or more models, each given as in `run`, or as (model, tokenizer).
    budget: the most prompt tokens for each model, such as "1m".
    out: where the replies and report.html go. A later call resumes. With none, nothing is kept on disk.
    lengths: in place of the suite's. Those past the shortest window are left out.
    """
    from attnprobe.api.compare import prepare_comparison, run_comparison
    from attnprobe_harness.compare.output import write_ranking

    contest = prepare_comparison(candidates, suite, token_count("budget", budget), lengths, models, judge)
    with ExitStack() as stack:
        folder = Path(out if out is not None else stack.enter_context(TemporaryDirectory()))
        ranked = run_comparison(contest, folder, Budget(max_cost), progress)
    if out is not None:
        write_ranking(folder, ranked)
    for message in ranked.summary()["notes"]:
        warnings.warn(message, stacklevel=2)
    return ranked.summary()


def probe(
    run: PathLike,
    model: Any = None,
    tokenizer: Any = None,
    *,
    sample: int | None = None,
    models: PathLike | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Follows a run's replies through transformers, and returns its trials with their attention.

    model: the sweep's weights, given as in `run`; by default the run's own model.
    sample: how many trials, spread evenly over the cells; by default all.
    """
    subject = model if tokenizer is None else (model, tokenizer)
    return _noted(probe_folder(Path(run), subject, models, sample, visible=progress))


def explain(
    run: PathLike,
    model: Any = None,
    tokenizer: Any = None,
    *,
    rules: str | Sequence[str] | None = None,
    cells: int = CELLS,
    doses: Sequence[float] | None = None,
    heads: int | Sequence[Sequence[int]] | None = None,
    suite: SuiteSource | None = None,
    models: PathLike | None = None,
    progress: bool = True,
) -> dict[str, dict[str, Any]]:
    """Tests by intervention whether lost attention is why a rule fails. Returns each rule's explanation.

    model: the sweep's weights, given as in `run`; by default the run's own model.
    rules: their ids; by default all.
    cells: how many of a rule's worst cells to explain.
    doses: the biases of the dose-response curve.
    heads: how many top heads to test against random ones; by default 5% of them. Or your own, such as [(7, 3)].
    suite: the run's suite. A Python check is loaded only from it.
    """
    subject = model if tokenizer is None else (model, tokenizer)
    settings = Settings.of(rules, cells, doses, heads)
    tables = explain_folder(Path(run), subject, models, suite, settings, visible=progress)
    _noted(tables)
    return {found.rule_id: found.as_data() for found in explanations(tables)}


def fix(
    run: PathLike,
    model: Any = None,
    tokenizer: Any = None,
    *,
    rules: str | Sequence[str] | None = None,
    prompts: PathLike | Sequence[PathLike] = (),
    rewriter: Any = None,
    approve: Callable[[str, str], bool] | None = None,
    steer: bool = False,
    budget: int | str | None = None,
    max_cost: float | None = None,
    judge: Any = None,
    suite: SuiteSource | None = None,
    models: PathLike | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Finds a change that brings each lost rule back, proves it on fresh trials, and returns RUN/fix/fix.json.

    model: the run's model, given as in `run`; by default the one that the run names.
    rules: their ids; by default all.
    prompts: files that each hold a whole system prompt to try, as with --try.
    rewriter: a model that rewords each rule. A rewording is tried only if `approve(rule_id, text)` is true.
    steer: try steering attention too, which needs open weights.
    budget, max_cost: raise RunStopped before this call sends more prompt tokens, or spends more. It resumes.
    suite: the run's suite. A Python check is loaded only from it.
    """
    from attnprobe.api.fixing import FixRequest, fix_folder

    subject = model if tokenizer is None else (model, tokenizer)
    files = [prompts] if isinstance(prompts, str | os.PathLike) else prompts
    request = FixRequest(rules, files, steer, subject, rewriter, approve, judge, suite, models)
    limits = Budget(max_cost, token_count("budget", budget))
    result = fix_folder(Path(run), request, limits, lambda _: None, progress)
    for note in result.notes if not result.complete else ():
        warnings.warn(note, stacklevel=2)
    return json.loads(json.dumps(result.as_data()))


def report(
    run: PathLike | Sequence[PathLike],
    *,
    scorer: str = "check",
    no_text: bool | None = None,
    out: PathLike | None = None,
) -> dict[str, Any]:
    """Writes report.html, the figures and summary.json, and returns that summary.

    run: a run's folder, or a list of them to compare with the first.
    scorer: whose verdict counts: "check", "self" or "judge".
    no_text: leave all message text out of them, for private logs. The run remembers it until no_text=False.
    out: where to write them; by default the run's folder, or comparison/ in the last of several.
    """
    from attnprobe.api.comparing import COMPARISON, compare_runs, tables_of
    from attnprobe_harness.report.findings_of_run import RunFindings
    from attnprobe_harness.report.write import SUMMARY, write_report

    if not (folders := [Path(run)] if isinstance(run, str | os.PathLike) else [*map(Path, run)]):
        raise InputError("Name at least one run.")
    if len(folders) == 1:
        tables = tables_of(folders[0], no_text)
        write_report(folder := Path(out or folders[0]), RunFindings.of(tables, scorer))
        _noted(tables)
    else:
        folder = Path(out or folders[-1] / COMPARISON)
        for note in compare_runs(folders, folder, scorer, None, no_text).notes:
            warnings.warn(note, stacklevel=2)
    return json.loads((folder / SUMMARY).read_bytes())


def load_attention(run: PathLike, trial_id: str) -> dict[str, NDArray[np.generic]]:
    """A trial's attention by layer and head, as arrays named `layers`, `prompt/rule` and so on."""
    with open_run(Path(run)) as opened:
        return attention_reader(opened)(find_trial(opened, trial_id)["measurement_id"])


def _noted(tables: RunTables) -> pd.DataFrame:
    for message in run_notes(tables):
        warnings.warn(message, stacklevel=3)
    return tables.trials
