"""An intervention that the user describes, on the heads and cells that they choose."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal

import pandas as pd

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.suite import Rule
from attnprobe_harness.errors import InputError
from attnprobe_harness.explain.choice import trials_to_explain
from attnprobe_harness.explain.head_grid import HeadGrid
from attnprobe_harness.explain.own_effects import CHOSEN, RANDOM
from attnprobe_harness.explain.planned import (
    Pair,
    PlannedTrial,
    counterpart,
    counterparts,
    other_heads,
    usable_rows,
)
from attnprobe_harness.explain.settings import Heads
from attnprobe_harness.hashing import digest
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.probes import attention_reader, followable
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.arms.core import BASELINE, SWEEP

MOST_NAMED = 8  # heads, in an experiment's name
CELL_KEYS = ("arm", "length", "depth", "payload_id", "noise_density", "turn", "repeat")
Cells = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


@dataclass(frozen=True, slots=True)
class Change:
    span: str
    heads: Heads | None  # by the model's own numbers; None is all
    bias: float | None
    target: float | Literal["baseline"] | None
    near: bool | int

    def __post_init__(self) -> None:
        if (self.bias is not None) + (self.target is not None) + (self.near is not False) != 1:
            raise InputError("Give one of bias, target and near, such as bias=-math.inf.")
        if self.bias is not None and not (isinstance(self.bias, Real) and self.bias < math.inf):
            raise InputError("bias should be a number, or -math.inf to knock the span out.")
        if self.target not in (None, "baseline") and not (
            isinstance(self.target, Real) and 0 <= self.target <= 1
        ):
            raise InputError(
                'target should be a mass from 0 to 1, or "baseline" for the rule\'s mass with no filler.'
            )
        if not isinstance(self.near, Integral):
            raise InputError("near should be True, or the number of positions to move the span by.")

    @property
    def name(self) -> str:
        what = f"bias {self.bias:g}" if self.bias is not None else f"target {self.target}"
        what = what if self.near is False else "near" if self.near is True else f"near {self.near}"
        heads = sorted(self.heads or ())
        listed = " ".join(f"{layer}.{head}" for layer, head in heads)
        where = f"{len(heads)} heads {digest(heads)[:6]}" if len(heads) > MOST_NAMED else f"heads {listed}"
        return f"{what} on {self.span} in {where if heads else 'all heads'}"


def plan_change(
    run: RunFolder, tables: RunTables, target: Target, rules: Sequence[Rule], change: Change, cells: Cells
) -> list[PlannedTrial]:
    grid = (
        HeadGrid.of(tables.trials, attention_reader(run))
        if change.heads or isinstance(change.target, Real)
        else None
    )
    planned, usable = list[PlannedTrial](), followable(run)
    for rule in rules:
        trials = trials_to_explain(tables, rule)
        baselines = counterparts(usable_rows(trials, usable))
        for row in usable_rows(
            trials[trials["arm"].isin([SWEEP, BASELINE]) & _among(trials, cells, tables.trials)], usable
        ):
            reference = baselines.get(counterpart(row, row["payload_id"]))
            if reference or not (change.near is True or change.target == "baseline"):
                planned += _trials(Pair(run, target, rule, row, reference or row), change, grid)
    if not planned:
        raise InputError(
            f"No trial of those rules and cells has a span named {change.span!r} to intervene on."
        )
    return [replace(one, experiment=change.name) for one in planned]


def _among(trials: pd.DataFrame, cells: Cells, every: pd.DataFrame) -> "pd.Series[bool]":
    chosen = pd.Series(cells is None, index=trials.index)
    for cell in [cells] if isinstance(cells, Mapping) else cells or ():
        if not isinstance(cell, Mapping) or not cell.keys() <= set(CELL_KEYS):
            raise InputError(
                f"A cell is a dict such as {{'length': 8000, 'depth': 0.5}}, with keys among {', '.join(CELL_KEYS)}."
            )
        fits = pd.Series(True, index=trials.index)
        for key, value in cell.items():
            values = pd.Series(value if pd.api.types.is_list_like(value) else [value], dtype=object)
            if unknown := [one for one in values.dropna() if one not in set(every[key].dropna())]:
                known = ", ".join(map(str, sorted(every[key].dropna().unique())[:MOST_NAMED])) or "none"
                raise InputError(f"No trial has the {key} {unknown[0]!r}. The run has: {known}.")
            fits &= trials[key].isin(values.dropna()) | (trials[key].isna() & values.hasnans)
        chosen |= fits
    return chosen


def _trials(pair: Pair, change: Change, grid: HeadGrid | None) -> Iterator[PlannedTrial]:
    if change.span not in pair.spans or (change.near is True and change.span not in pair.short_spans):
        return
    chosen = grid.indices(change.heads) if grid and change.heads else None
    conditions = {CHOSEN: chosen}
    if grid and chosen and 2 * len(chosen) <= math.prod(grid.shape):
        conditions[RANDOM] = other_heads(grid.shape, chosen, pair.source)
    yield pair.unbiased()
    if aim := pair.unfilled() if change.target == "baseline" else None:
        yield aim
    for name, heads in conditions.items():
        if change.target is not None:
            level = None if aim else float(change.target)
            yield pair.trial(name, pair.source, aim, heads, level, span=change.span, rows=pair.rows)
        elif change.bias is not None:
            yield pair.trial(
                name, pair.source, span=change.span, rows=pair.rows, bias=float(change.bias), heads=heads
            )
        else:
            moved = (
                pair.near(change.span, change.span)
                if change.near is True
                else (change.span, int(change.near))
            )
            if moved[1] > (room := pair.room_after(change.span)):
                raise InputError(
                    f"near moves {change.span} past the question, where it has room for {room:,}. Choose cells."
                )
            yield pair.trial(name, pair.source, rows=pair.rows, moved=moved, heads=heads)
