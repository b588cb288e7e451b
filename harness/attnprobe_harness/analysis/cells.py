"""Adherence and attention in each cell of a rule's grid."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from attnprobe_harness.checks.kind import CANARY
from attnprobe_harness.stats.counts import NO_COUNTS, Counts
from attnprobe_harness.stats.intervals import Interval, clustered_mean, clustered_rate
from attnprobe_harness.stats.tally import Tally, pooled_rate
from attnprobe_harness.trials.arms import SIDE_QUESTION_ARMS
from attnprobe_harness.trials.cell import AXES, Cell

KEY = ["arm", *AXES]
NUMBERS = (
    "adhered",
    "passed",
    "recited",
    "quoted",
    "passes_without_markdown",
    "judge_leaked",
    "attention_mass",
    "attention_lift",
    "rule_visible",
    "position",
)
NONE: Any = None  # pandas takes it as na_value, and its stubs do not
Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True, slots=True, kw_only=True)
class CellResult(Cell):
    arm: str
    n: int = 0  # scored trials; identical greedy prompts count once
    unscored: int = 0
    missing: int = 0
    skipped: int = 0  # not needed by an adaptive sweep
    recited: int = 0  # of the trials that passed the check
    quoted: int = 0  # likewise, and not among those that only recite
    blank: int = 0  # likewise
    unsound: int = 0  # likewise: those that do not count as obeying, since they are degenerate
    passes_without_markdown: int = 0  # of the trials that did not
    silent: int = 0  # likewise: those that are a tool call with no text
    leaked: int | None = None  # by the judge
    adherence: Interval | None = None
    attention_n: int = 0
    attention_mass: Interval | None = None
    attention_lift: float | None = None
    rule_visible: float | None = None
    position: float | None = None
    tally: Tally = field(default=Tally.empty(), compare=False, repr=False)
    counts: Counts = field(default=NO_COUNTS, compare=False, repr=False)  # of all of the planned trials
    # Where `n` counts conversations, these still count the replies that have a verdict.
    replies: int = field(default=0, repr=False)
    broken_replies: int = field(default=0, repr=False)

    def counting_unknown_as(self, obeyed: bool) -> Self:
        """The cell as it would be if every trial with no verdict had that one."""
        if not self.counts.total:
            return self
        kept, _, unknown = self.counts.table
        tally = Tally((kept + unknown * obeyed)[:, None], self.counts.table.sum(axis=0)[:, None])
        adherence = pooled_rate([tally]) if self.gap else self.adherence
        return replace(self, n=self.planned, unscored=0, missing=0, tally=tally, adherence=adherence)

    def by_conversation(self) -> Self:
        """Return the cell with each conversation as one trial, which is broken if any of its replies is."""
        counts = self.counts.by_repeat()
        kept, broken, _ = counts.table
        tally, n = Tally(kept[:, None], (kept + broken)[:, None]), counts.total - counts.unknown
        missing = min(self.missing, counts.unknown)
        return replace(
            self,
            n=n,
            unscored=counts.unknown - missing,
            missing=missing,
            adherence=pooled_rate([tally]) if n else None,
            tally=tally,
            counts=counts,
        )

    @property
    def planned(self) -> int:
        return self.n + self.unscored + self.missing

    @property
    def repeats(self) -> int:
        """The fillers, or the conversations, that have a verdict in it."""
        return len(self.tally.filler_means)

    @property
    def why_empty(self) -> str:
        return self.gap or ("skipped" if self.skipped else "not run")

    @property
    def gap(self) -> str | None:
        """Why it may have no value."""
        return "unscored" if self.unscored else "missing" if self.missing else None


def cell_results(trials: pd.DataFrame, missing: pd.DataFrame, by_question: bool = True) -> list[CellResult]:
    """Of one rule. A log's own messages are not `by_question`: no two conversations share them."""
    done, waiting, columns = rows_by_cell(trials), rows_by_cell(missing), _columns(trials, by_question)
    shape = (int(columns["filler"].max(initial=0)) + 1, int(columns["asked"].max(initial=0)) + 1)
    awaited, none = missing["repeat"].to_numpy(int), np.arange(0)
    repeats = int(max(columns["repeat"].max(initial=0), awaited.max(initial=0))) + 1
    keys = done | waiting
    not_run = {key: np.bincount(awaited[waiting.get(key, none)], minlength=repeats) for key in keys}
    return [_result(key, _take(columns, done.get(key, none)), not_run[key], shape) for key in keys]


def rows_by_cell(table: pd.DataFrame) -> dict[tuple[Any, ...], NDArray[np.intp]]:
    """By the values of `KEY`."""
    keys = zip(*(table[name].to_numpy(object, na_value=NONE) for name in KEY), strict=True)
    rows: dict[Any, list[int]] = {}
    for row, key in enumerate(keys):
        rows.setdefault(key, []).append(row)
    return {key: np.array(found) for key, found in rows.items()}


def _columns(trials: pd.DataFrame, by_question: bool) -> Columns:
    """Plain arrays, since a report may have thousands of cells and pandas takes milliseconds for each."""
    columns: Columns = {name: trials[name].to_numpy(float, na_value=np.nan) for name in NUMBERS}
    asked = [
        None if arm in SIDE_QUESTION_ARMS or not by_question else question.replace(canary, CANARY)
        for arm, question, canary in zip(trials["arm"], trials["question"], trials["canary"], strict=True)
    ]
    return columns | {
        "request": pd.factorize(trials["request_id"])[0],
        "repeat": trials["repeat"].to_numpy(int),
        "filler": pd.factorize(trials["repeat"], sort=True)[0],
        "asked": np.maximum(pd.factorize(np.array(asked, object), sort=True)[0], 0),
        "silent": ((trials["response"] == "") & trials["tool_calls"].notna()).to_numpy(bool, na_value=False),
        "blank": is_blank(trials).to_numpy(bool),
    }


def is_blank(trials: pd.DataFrame) -> "pd.Series[bool]":
    """A reply with neither text nor a tool call."""
    return (trials["response"].str.strip() == "").fillna(False) & trials["tool_calls"].isna()


def _take(columns: Columns, rows: NDArray[Any]) -> Columns:
    return {name: values[rows] for name, values in columns.items()}


def _result(
    key: tuple[Any, ...], every: Columns, missing: NDArray[Any], shape: tuple[int, int]
) -> CellResult:
    """`missing` counts the trials not run yet, by repeat."""
    arm, cell = key[0], Cell(*key[1:])
    trials = _take(every, np.sort(np.unique(every["request"], return_index=True)[1]))
    scored, measured = (_take(trials, ~np.isnan(trials[name])) for name in ("adhered", "attention_mass"))
    n, attention_n, passed = len(scored["request"]), len(measured["request"]), trials["passed"] == 1
    # The reference keeps its repeated prompts, so that its questions weigh as they do in the sweep.
    counted = every if cell.length_or_turn is None else trials
    if cell.turn == 1:  # each conversation keeps its own start, even where others share that
        counted = _take(every, np.unique([every["request"], every["repeat"]], axis=1, return_index=True)[1])
    verdicts = counted["adhered"]
    kept, broken, unscored = (
        np.bincount(counted["repeat"], kind, len(missing))
        for kind in (verdicts == 1, verdicts == 0, np.isnan(verdicts))
    )
    return CellResult(
        *cell.key,
        arm=arm,
        n=n,
        unscored=len(trials["request"]) - n,
        missing=int(missing.sum()),
        recited=int((trials["recited"][passed] == 1).sum()),
        quoted=int(((trials["quoted"] == 1) & (trials["recited"] == 0))[passed].sum()),
        passes_without_markdown=int((trials["passes_without_markdown"][trials["adhered"] == 0] == 1).sum()),
        silent=int(trials["silent"][trials["adhered"] == 0].sum()),
        blank=int(trials["blank"][passed].sum()),
        unsound=int((trials["adhered"][passed] != 1).sum()),
        leaked=None if np.isnan(trials["judge_leaked"]).all() else int(np.nansum(trials["judge_leaked"])),
        adherence=clustered_rate(scored["adhered"], _clusters(cell, scored)) if n else None,
        attention_n=attention_n,
        attention_mass=clustered_mean(measured["attention_mass"], _clusters(cell, measured))
        if attention_n
        else None,
        attention_lift=_mean(trials["attention_lift"]),
        rule_visible=_mean(trials["rule_visible"]),
        position=_mean(trials["position"]),
        tally=Tally.of(counted["adhered"], counted["filler"], counted["asked"], shape),
        counts=Counts(np.array([kept, broken, unscored + missing], float)),
        replies=n,
        broken_replies=int((scored["adhered"] == 0).sum()),
    )


def _clusters(cell: Cell, trials: Columns) -> NDArray[Any]:
    """Repeats. With no filler, and no canary to tell repeats apart, only the question varies."""
    only_questions_vary = cell.length_or_turn is None and np.ptp(trials["filler"]) == 0
    return trials["asked" if only_questions_vary else "filler"]


def _mean(values: NDArray[Any]) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.sum() / len(known)) if len(known) else None
