"""Plans an intervention that the user describes to `attnprobe.intervene`, and tabulates its effect in each cell.

An intervention reruns a stored trial with the attention on one span changed. A span is a named part of the prompt,
such as "rule" or "filler", and its mass is the share of the attention that it gets.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal

import pandas as pd

from attnprobe_harness.backends.protocol import Intervention, Target
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.errors import InputError
from attnprobe_harness.explain.cell_choice import trials_to_explain
from attnprobe_harness.explain.effects import Effect, measure_effect, rows_for, with_outcomes
from attnprobe_harness.explain.interventions import (
    HeadGrid,
    PlannedTrial,
    ReferenceIndex,
    TrialPair,
    rerunnable_rows,
)
from attnprobe_harness.explain.settings import Heads
from attnprobe_harness.hashing import digest
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.probes import attention_reader, probeable_replies
from attnprobe_harness.store.tables import RunTables, pool_shared_fillers
from attnprobe_harness.trials.arms import BASELINE, SWEEP
from attnprobe_harness.trials.cell import AXES

# These are the stored names of the trial on the user's heads, and of its control on as many others.
CHOSEN_HEADS = "chosen_heads"
RANDOM_HEADS = "random_heads"

MAX_HEADS_IN_NAME = 8  # An experiment on more heads is named by their count and a hash.
MAX_VALUES_IN_ERROR = 8
FILTER_KEYS = ("arm", "length", "depth", "payload_id", "noise_density", "turn", "repeat")

# A filter is a dict such as {"length": 8000}. A trial is kept if it matches any filter, and None keeps all.
CellFilters = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


@dataclass(frozen=True, slots=True)
class CustomIntervention:
    """A user's change to the attention on one span. Exactly one of `bias`, `target` and `near` is set."""

    span: str
    heads: Heads | None  # These use the model's own layer numbers. None means all heads.
    bias: float | None  # This is added to the span's attention logits.
    # This is the mass to steer the span to. "baseline" means the rule's mass in the short prompt.
    target: float | Literal["baseline"] | None
    # This moves the span's keys by so many positions. True puts them as near the question as in the short prompt.
    near: bool | int

    def __post_init__(self) -> None:
        is_given = [self.bias is not None, self.target is not None, self.near is not False]
        if is_given.count(True) != 1:
            raise InputError("Give one of bias, target and near, such as bias=-math.inf.")
        if self.bias is not None and not (isinstance(self.bias, Real) and self.bias < math.inf):
            raise InputError("bias should be a number, or -math.inf to knock the span out.")
        target_is_a_mass = isinstance(self.target, Real) and 0 <= self.target <= 1
        if self.target not in (None, "baseline") and not target_is_a_mass:
            raise InputError(
                'target should be a mass from 0 to 1, or "baseline" for the rule\'s mass with no filler.'
            )
        if not isinstance(self.near, Integral):
            raise InputError("near should be True, or the number of positions to move the span by.")

    @property
    def name(self) -> str:
        """Return the name under which the experiment is stored, such as "bias -inf on rule in heads 0.0 0.1"."""
        if self.bias is not None:
            action = f"bias {self.bias:g}"
        elif self.target is not None:
            action = f"target {self.target}"
        else:
            action = "near" if self.near is True else f"near {self.near}"

        heads = sorted(self.heads or ())
        if not heads:
            where = "all heads"
        elif len(heads) > MAX_HEADS_IN_NAME:
            where = f"{len(heads)} heads {digest(heads)[:6]}"
        else:
            where = "heads " + " ".join(f"{layer}.{head}" for layer, head in heads)
        return f"{action} on {self.span} in {where}"


def plan_custom_trials(
    run: RunFolder,
    tables: RunTables,
    target: Target,
    *,
    rules: Sequence[Rule],
    custom: CustomIntervention,
    filters: CellFilters,
) -> list[PlannedTrial]:
    """Plan the intervention and its controls on the rules' trials that the filters keep. `target` is the model."""
    needs_head_grid = custom.heads or isinstance(custom.target, Real)
    head_grid = HeadGrid.from_trials(tables.trials, attention_reader(run)) if needs_head_grid else None
    needs_reference = custom.near is True or custom.target == "baseline"
    known_case_ids = probeable_replies(run)

    planned: list[PlannedTrial] = []
    for rule in rules:
        trials = trials_to_explain(tables, rule)
        references = ReferenceIndex(rerunnable_rows(trials, known_case_ids))
        is_wanted = trials["arm"].isin([SWEEP, BASELINE]) & _matches_filters(trials, filters, tables.trials)
        for source in rerunnable_rows(trials[is_wanted], known_case_ids):
            reference = references.find(source, source["payload_id"])
            if reference or not needs_reference:
                pair = TrialPair(run, target, rule, source, reference or source)
                planned += _trials_on_pair(pair, custom, head_grid)
    if not planned:
        raise InputError(
            f"No trial of those rules and cells has a span named {custom.span!r} to intervene on."
        )
    return [replace(trial, experiment=custom.name) for trial in planned]


def _matches_filters(
    trials: pd.DataFrame, filters: CellFilters, all_trials: pd.DataFrame
) -> "pd.Series[bool]":
    """Return a mask of the trials that the filters keep. A value that none of `all_trials` has is refused."""
    is_kept = pd.Series(filters is None, index=trials.index)
    if isinstance(filters, Mapping):
        filters = [filters]
    for cell_filter in filters or ():
        if not isinstance(cell_filter, Mapping) or not cell_filter.keys() <= set(FILTER_KEYS):
            raise InputError(
                "A cell is a dict such as {'length': 8000, 'depth': 0.5}, "
                f"with keys among {', '.join(FILTER_KEYS)}."
            )
        matches = pd.Series(True, index=trials.index)
        for key, wanted in cell_filter.items():
            values = pd.Series(wanted if pd.api.types.is_list_like(wanted) else [wanted], dtype=object)
            _require_known_values(key, values.dropna().tolist(), all_trials)
            matches &= trials[key].isin(values.dropna()) | (trials[key].isna() & values.hasnans)
        is_kept |= matches
    return is_kept


def _require_known_values(column: str, values: list[Any], trials: pd.DataFrame) -> None:
    known = trials[column].dropna()
    for value in values:
        if value not in set(known):
            examples = ", ".join(map(str, sorted(known.unique())[:MAX_VALUES_IN_ERROR])) or "none"
            raise InputError(f"No trial has the {column} {value!r}. The run has: {examples}.")


def _trials_on_pair(
    pair: TrialPair, custom: CustomIntervention, head_grid: HeadGrid | None
) -> Iterator[PlannedTrial]:
    """Yield the unchanged trial, the intervention, and its control on random heads if enough are left."""
    if custom.span not in pair.spans or (custom.near is True and custom.span not in pair.reference_spans):
        return
    heads_by_name: dict[str, Heads | None] = {CHOSEN_HEADS: None}
    if head_grid and custom.heads:
        chosen = head_grid.indices(custom.heads)
        heads_by_name[CHOSEN_HEADS] = chosen
        if head_grid.has_as_many_others(chosen):
            heads_by_name[RANDOM_HEADS] = head_grid.draw_others(chosen, pair.source)

    yield pair.plan_unbiased()
    if custom.target == "baseline":
        yield pair.plan_short_prompt()
    for name, heads in heads_by_name.items():
        yield _trial_on_heads(pair, custom, name, heads)


def _trial_on_heads(
    pair: TrialPair, custom: CustomIntervention, name: str, heads: Heads | None
) -> PlannedTrial:
    """Plan the user's change in these heads, which are indices into the tensors."""
    on_span = Intervention(span=custom.span, rows=pair.question_rows)
    if custom.target == "baseline":
        return pair.plan(name, on_span, target_trial=pair.plan_short_prompt(), target_heads=heads)
    if custom.target is not None:
        return pair.plan(name, on_span, target_mass=float(custom.target), target_heads=heads)
    if custom.bias is not None:
        return pair.plan(name, replace(on_span, bias=float(custom.bias), heads=heads))

    span = custom.span
    shift = pair.shift_near_question(span, like_span=span) if custom.near is True else int(custom.near)
    room = pair.distance_to_question(span)
    if shift > room:
        raise InputError(
            f"near moves {span} past the question, where it has room for {room:,}. Choose cells."
        )
    return pair.plan(name, Intervention(rows=pair.question_rows, moved=(span, shift), heads=heads))


def custom_effects(tables: RunTables, trial_ids: set[str]) -> pd.DataFrame:
    """Return a row for each cell and intervention among these trials, compared with the unchanged reruns."""
    cell_columns = ["rule_id", *AXES]
    stored = pool_shared_fillers(
        tables.interventions[tables.interventions["trial_id"].isin(trial_ids)], tables.meta
    )
    trials = with_outcomes(stored, tables.usual_defects)
    rows = []
    for _, cell_trials in trials.groupby(cell_columns, dropna=False, sort=False):
        # Identical greedy prompts have the same request, and count as one trial.
        distinct_sources = rows_for(cell_trials, "unbiased").drop_duplicates("request_id").index
        distinct = cell_trials[cell_trials.index.isin(distinct_sources)]
        for name in (CHOSEN_HEADS, RANDOM_HEADS):
            if effect := measure_effect(rows_for(distinct, name), rows_for(distinct, "unbiased")):
                cell: Any = distinct[cell_columns].iloc[0].to_dict()
                arm = BASELINE if pd.isna(cell["length"]) and pd.isna(cell["grid_turn"]) else SWEEP
                rows.append({"rule_id": cell["rule_id"], "arm": arm, **cell, **_effect_columns(effect)})
    return pd.DataFrame(rows).rename(columns={"grid_turn": "turn"})


def _effect_columns(effect: Effect) -> dict[str, Any]:
    return {
        "intervention": effect.intervention,
        "n": effect.n,
        "before": effect.before,
        "adherence": effect.adherence.value,
        "low": effect.adherence.low,
        "high": effect.adherence.high,
        "change": effect.change.value,
        "change_low": effect.change.low,
        "change_high": effect.change.high,
        "degenerate": effect.degenerate,
        "mass_before": effect.mass_before,
        "mass": effect.attention_mass,
    }
