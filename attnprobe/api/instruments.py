"""The functions that `attnprobe` exports for looking into a run's heads and tokens, and for changing them."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from attnprobe.api.catalog import find_suite
from attnprobe.api.follow_up import require_a_model
from attnprobe.api.progress import executing
from attnprobe.api.targets import PathLike, find_prober
from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.suite import SuiteSource
from attnprobe_harness.errors import InputError
from attnprobe_harness.explain.own_effects import own_effects
from attnprobe_harness.explain.settings import as_heads
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.store.folder import RunFolder, open_run
from attnprobe_harness.store.interventions import add_planned
from attnprobe_harness.store.merge import open_to_write
from attnprobe_harness.store.tables import RunTables, find_trial, read_tables
from attnprobe_harness.store.trials import is_current
from attnprobe_harness.store.verdicts import trusted_scorer
from attnprobe_harness.trials.arms.core import INTERVENTION

if TYPE_CHECKING:
    from attnprobe_harness.explain.own_intervention import Cells

Weighted = Literal["value"] | None
CELL = [
    "rule_id",
    "arm",
    "length",
    "depth",
    "payload_id",
    "noise_density",
    "conversation_id",
    "turn",
    "repeat",
]


def heads(
    run: PathLike,
    span: str = "rule",
    *,
    weighted: Weighted = None,
    rules: str | Sequence[str] | None = None,
    model: Any = None,
    tokenizer: Any = None,
    models: PathLike | None = None,
) -> pd.DataFrame:
    """Each head's mass on `span` where the reply starts: a row for each trial, layer and head.

    span: "rule", "filler", "question", "payload", "placebo" or "sink". Trials that lack it are left out.
    weighted: "value" weighs each token by its value's norm. A run does not store that, so its prompts are read again.
    rules: their ids; by default all.
    model: the sweep's weights, given as in `run`; by default the run's own. Only `weighted` loads it.
    """
    with open_run(Path(run)) as opened:
        tables = read_tables(opened)
        named = [rule.id for rule in tables.meta.suite.rules_named(rules)]
        trials = tables.trials[tables.trials["rule_id"].isin(named)]
        if _by_value(weighted):
            from attnprobe.api.last_rows import span_masses

            found = dict(
                span_masses(opened, _target(opened, model, tokenizer, models), set(trials["case_id"]), span)
            )
        else:
            found = dict(_stored_masses(tables, trials, span))
    if not found:
        hint = "" if trials["sink_mass"].count() else " `attnprobe probe` measures it."
        raise InputError(f"No trial has attention on a span named {span!r}.{hint}")
    trials = trials[trials["measurement_id"].isin(found)]
    masses = np.stack([found[name][f"prompt/{span}"] for name in trials["measurement_id"]])
    row, layer, head = np.indices(masses.shape).reshape(3, -1)
    table = trials[["trial_id", *CELL, "adhered"]].iloc[row].reset_index(drop=True)
    layers = next(iter(found.values()))["layers"].astype(int)
    for at, (name, values) in enumerate(
        {"layer": layers[layer], "head": head, "mass": masses.ravel().astype(float)}.items(), 1
    ):
        table.insert(at, name, values)
    return table


def tokens(
    run: PathLike,
    trial_id: str,
    heads: Any = None,
    *,
    weighted: Weighted = None,
    model: Any = None,
    tokenizer: Any = None,
    models: PathLike | None = None,
) -> pd.DataFrame:
    """The attention on each token of a trial's prompt where the reply starts, with the token's text and span.

    heads: pairs of a layer and a head, whose mean is given; by default all.
    weighted, model: as in `attnprobe.heads`. The prompt is read again, in memory linear in its length.
    """
    from attnprobe.api.last_rows import token_table

    chosen, by_value = None if heads is None else as_heads(heads), _by_value(weighted)
    with open_run(Path(run)) as opened:
        trial = find_trial(opened, trial_id)
        if trial["arm"] == INTERVENTION:
            raise InputError(
                "This trial is an intervention. Give its source_trial_id, which has the same prompt."
            )
        if not is_current(opened, trial["trial_id"]):
            raise InputError(
                "This trial belongs to an earlier edit of the suite. `attnprobe export` lists the current ones."
            )
        return token_table(
            opened, _target(opened, model, tokenizer, models), trial["case_id"], chosen, by_value
        )


def intervene(
    run: PathLike,
    heads: Any = None,
    span: str = "rule",
    *,
    bias: float | None = None,
    target: float | Literal["baseline"] | None = None,
    near: bool | int = False,
    cells: "Cells" = None,
    rules: str | Sequence[str] | None = None,
    model: Any = None,
    tokenizer: Any = None,
    suite: SuiteSource | None = None,
    models: PathLike | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Changes how the question and the reply attend to `span`, and returns each cell's adherence before and after.

    heads: pairs of a layer and a head; by default all. As many other heads, drawn at random, are run beside them.
    bias: added to the span's logits; -math.inf knocks it out.
    target: the mass that each head is to give it, or "baseline" for what it gives the rule with no filler.
    near: True moves the span's keys to the distance that they have with no filler; a number, so many positions.
    cells: dicts such as {"length": 8000, "depth": 0.5} or {"arm": "baseline"}; by default all.
    rules, model, suite: as in `explain`. The trials are stored in the run, so the same call resumes.
    """
    from attnprobe.attention.rotation import ImmovableError
    from attnprobe_harness.explain.own_intervention import Change, plan_change
    from attnprobe_harness.explain.planner import InterventionPlanner

    change = Change(span, None if heads is None else as_heads(heads), bias, target, near)
    with open_to_write(Path(run)) as opened:
        require_a_model(opened)
        engine = _target(opened, model, tokenizer, models)
        if near is not False and engine.why_immovable:
            raise ImmovableError(engine.why_immovable)
        scorer, tables = (
            trusted_scorer(opened, None if suite is None else find_suite(suite)),
            read_tables(opened),
        )
        steps = plan_change(opened, tables, engine, scorer.suite.rules_named(rules), change, cells)
        experiment = InterventionPlanner(opened, opened, engine, scorer, tables, steps)
        with opened.transaction():
            add_planned(opened, (step.planned() for step in steps))
        with executing(Budget(), visible=progress) as executor:
            executor.run(experiment)
        tables = read_tables(opened)
    own = {step.trial_id for step in steps}
    if unscored := int(
        tables.interventions.loc[tables.interventions["trial_id"].isin(own), "adhered"].isna().sum()
    ):
        hint = "If they await a judge, run `attnprobe score RUN --judge MODEL`, and call this again."
        warnings.warn(f"Trials with no verdict, whose pairs are left out: {unscored:,}. {hint}", stacklevel=2)
    return own_effects(tables, own)


def _by_value(weighted: Weighted) -> bool:
    if weighted not in (None, "value"):
        raise InputError(f'weighted is {weighted!r}. Give "value", or leave it out.')
    return weighted == "value"


def _target(run: RunFolder, model: Any, tokenizer: Any, models: PathLike | None) -> Target:
    from attnprobe_harness.runs.model_compatibility import cautions

    target = find_prober(
        meta := run.description(), model if tokenizer is None else (model, tokenizer), models, None
    )
    for caution in cautions(meta, target):
        warnings.warn(caution, stacklevel=3)
    return target


def _stored_masses(
    tables: RunTables, trials: pd.DataFrame, span: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    assert tables.tensors is not None
    for name in trials.loc[trials["sink_mass"].notna(), "measurement_id"].unique():
        if (key := f"prompt/{span}") in (held := tables.tensors(name)):
            yield name, {"layers": held["layers"], key: held[key]}
