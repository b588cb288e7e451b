"""Summarises a rule's trials into one result for each cell and arm: adherence, attention and counts of faults.

A cell is one prompt length and depth of the rule, or one turn. An arm is one variant of the prompt: the sweep (the main
test) or a control. A repeat is one pass over all cells, with its own filler text or conversation.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.stats.counts import NO_COUNTS, AdherenceTally, VerdictCounts, pooled_rate
from attnprobe_harness.stats.intervals import Interval, clustered_mean, clustered_rate
from attnprobe_harness.trials.arms import SIDE_QUESTION_ARMS
from attnprobe_harness.trials.cell import AXES, Cell

CELL_KEY_COLUMNS = ["arm", *AXES]
NUMERIC_COLUMNS = (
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
NA_AS_NONE: Any = None  # pandas accepts None as `na_value`, and its type stubs do not.
# Trials are held as one array for each column, since a report may have thousands of cells and pandas is slow on each.
TrialArrays = dict[str, NDArray[Any]]


@dataclass(frozen=True, slots=True, kw_only=True)
class CellResult(Cell):
    """What one arm's trials show in one cell. The fields that `repr` shows are keys of summary.json."""

    arm: str
    n: int = 0  # This counts the scored trials. Identical greedy prompts count once.
    unscored: int = 0  # These trials ran, and have no verdict.
    missing: int = 0  # These trials have not run yet.
    skipped: int = 0  # An adaptive sweep did not need these trials.

    # These four count trials that passed the check.
    recited: int = 0  # They only repeat the rule.
    quoted: int = 0  # They pass only by quoting the rule, and are not among the recited ones.
    blank: int = 0
    unsound: int = 0  # They are degenerate, and so do not count as obeying.

    # These two count trials that broke the rule.
    passes_without_markdown: int = 0
    silent: int = 0  # They are a tool call with no text.

    leaked: int | None = None  # The judge found a leak in these trials. It is None if no judge has looked.
    adherence: Interval | None = None  # This is the share of the scored trials that obey the rule.
    attention_n: int = 0  # This counts the trials whose attention was measured.
    attention_mass: Interval | None = None  # This is the mean share of attention that falls on the rule.
    attention_lift: float | None = None  # This is the rule's attention per token, over the filler's.
    rule_visible: float | None = None  # This share of the layers have the rule in their window.
    position: float | None = None  # This is the mean token offset of the text that the sweep moves.
    tally: AdherenceTally = field(default=AdherenceTally.empty(), compare=False, repr=False)
    # `tally` counts only the scored trials, and `counts` all the planned ones.
    counts: VerdictCounts = field(default=NO_COUNTS, compare=False, repr=False)
    # Where `n` counts conversations, these still count the replies that have a verdict.
    replies: int = field(default=0, repr=False)
    broken_replies: int = field(default=0, repr=False)

    def counting_unknown_as(self, obeyed: bool) -> Self:
        """Return the cell as it would be if every trial with no verdict had obeyed, or if none had."""
        if not self.counts.total:
            return self
        known_obeyed, _, unknown = self.counts.table
        all_obeyed = known_obeyed + unknown if obeyed else known_obeyed
        tally = AdherenceTally(all_obeyed[:, None], self.counts.table.sum(axis=0)[:, None])
        adherence = pooled_rate([tally]) if self.incomplete_reason else self.adherence
        return replace(self, n=self.planned, unscored=0, missing=0, tally=tally, adherence=adherence)

    def by_conversation(self) -> Self:
        """Return the cell with each conversation as one trial, which is broken if any of its replies is."""
        counts = self.counts.one_trial_per_repeat()
        tally = AdherenceTally.of_counts(counts)
        n = counts.total - counts.unknown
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
        """Return the number of fillers, or of conversations, that have a verdict in the cell."""
        return len(self.tally.filler_means)

    @property
    def incomplete_reason(self) -> str | None:
        """Return "unscored" or "missing" if some planned trials have no verdict, and otherwise None."""
        if self.unscored:
            return "unscored"
        return "missing" if self.missing else None

    @property
    def why_empty(self) -> str:
        """Return the label that a report shows if the cell has no value."""
        return self.incomplete_reason or ("skipped" if self.skipped else "not run")


def cell_results(trials: pd.DataFrame, missing: pd.DataFrame, by_question: bool = True) -> list[CellResult]:
    """Return a result for each cell and arm of one rule, from its trials and its cases that have not run.

    `by_question` keeps a tally for each question. It is false for a log's own messages, which differ in each chat.
    """
    arrays = _trial_arrays(trials, by_question)
    tally_shape = (int(arrays["filler"].max(initial=0)) + 1, int(arrays["question"].max(initial=0)) + 1)
    missing_repeats = missing["repeat"].to_numpy(int)
    repeats = int(max(arrays["repeat"].max(initial=0), missing_repeats.max(initial=0))) + 1
    trial_rows, missing_rows = rows_by_cell(trials), rows_by_cell(missing)
    no_rows = np.arange(0)
    return [
        _cell_result(
            key,
            all_trials=_select(arrays, trial_rows.get(key, no_rows)),
            missing_by_repeat=np.bincount(missing_repeats[missing_rows.get(key, no_rows)], minlength=repeats),
            tally_shape=tally_shape,
        )
        for key in trial_rows | missing_rows
    ]


def rows_by_cell(table: pd.DataFrame) -> dict[tuple[Any, ...], NDArray[np.intp]]:
    """Return the positions of the table's rows, grouped by their values of `CELL_KEY_COLUMNS`."""
    columns = [table[name].to_numpy(object, na_value=NA_AS_NONE) for name in CELL_KEY_COLUMNS]
    rows_by_key: dict[Any, list[int]] = {}
    for row, key in enumerate(zip(*columns, strict=True)):
        rows_by_key.setdefault(key, []).append(row)
    return {key: np.array(rows) for key, rows in rows_by_key.items()}


def is_blank(trials: pd.DataFrame) -> "pd.Series[bool]":
    """Return whether each reply has neither text nor a tool call."""
    return (trials["response"].str.strip() == "").fillna(False) & trials["tool_calls"].isna()


def _trial_arrays(trials: pd.DataFrame, by_question: bool) -> TrialArrays:
    """Return the columns that a cell's result needs. Requests, fillers and questions are numbered from 0."""
    arrays: TrialArrays = {name: trials[name].to_numpy(float, na_value=np.nan) for name in NUMERIC_COLUMNS}
    # Each repeat has its own canary (a random code), which must not make one question look like many.
    questions = [
        None if arm in SIDE_QUESTION_ARMS or not by_question else question.replace(canary, CANARY)
        for arm, question, canary in zip(trials["arm"], trials["question"], trials["canary"], strict=True)
    ]
    return arrays | {
        "request": pd.factorize(trials["request_id"])[0],
        "repeat": trials["repeat"].to_numpy(int),
        "filler": pd.factorize(trials["repeat"], sort=True)[0],
        "question": np.maximum(pd.factorize(np.array(questions, object), sort=True)[0], 0),
        "silent": ((trials["response"] == "") & trials["tool_calls"].notna()).to_numpy(bool, na_value=False),
        "blank": is_blank(trials).to_numpy(bool),
    }


def _select(trials: TrialArrays, rows: NDArray[Any]) -> TrialArrays:
    return {name: values[rows] for name, values in trials.items()}


def _cell_result(
    key: tuple[Any, ...],
    all_trials: TrialArrays,
    missing_by_repeat: NDArray[Any],
    tally_shape: tuple[int, int],
) -> CellResult:
    """Summarise one cell's trials. `key` has the values of `CELL_KEY_COLUMNS`.

    `missing_by_repeat` counts each repeat's trials that have not run, and `tally_shape` is (fillers, questions).
    """
    cell = Cell(*key[1:])
    _, first_of_each_request = np.unique(all_trials["request"], return_index=True)
    trials = _select(all_trials, np.sort(first_of_each_request))
    scored = _select(trials, ~np.isnan(trials["adhered"]))
    measured = _select(trials, ~np.isnan(trials["attention_mass"]))
    counted = _counted_trials(cell, all_trials, trials)
    n = len(scored["request"])
    attention_n = len(measured["request"])
    passed = trials["passed"] == 1
    broken = trials["adhered"] == 0
    mass = clustered_mean(measured["attention_mass"], _clusters(cell, measured)) if attention_n else None
    return CellResult(
        *cell.key,
        arm=key[0],
        n=n,
        unscored=len(trials["request"]) - n,
        missing=int(missing_by_repeat.sum()),
        recited=int((trials["recited"][passed] == 1).sum()),
        quoted=int(((trials["quoted"] == 1) & (trials["recited"] == 0))[passed].sum()),
        blank=int(trials["blank"][passed].sum()),
        unsound=int((trials["adhered"][passed] != 1).sum()),
        passes_without_markdown=int((trials["passes_without_markdown"][broken] == 1).sum()),
        silent=int(trials["silent"][broken].sum()),
        leaked=None if np.isnan(trials["judge_leaked"]).all() else int(np.nansum(trials["judge_leaked"])),
        adherence=clustered_rate(scored["adhered"], _clusters(cell, scored)) if n else None,
        attention_n=attention_n,
        attention_mass=mass,
        attention_lift=_mean_of_known(trials["attention_lift"]),
        rule_visible=_mean_of_known(trials["rule_visible"]),
        position=_mean_of_known(trials["position"]),
        tally=AdherenceTally.of(counted["adhered"], counted["filler"], counted["question"], tally_shape),
        counts=_verdict_counts(counted, missing_by_repeat),
        replies=n,
        broken_replies=int(broken.sum()),
    )


def _counted_trials(cell: Cell, all_trials: TrialArrays, distinct_trials: TrialArrays) -> TrialArrays:
    """Return the trials that the cell's tally and counts cover. Identical prompts usually count once."""
    if cell.turn == 1:  # Each conversation keeps its own first turn, even where others have the same prompt.
        _, rows = np.unique([all_trials["request"], all_trials["repeat"]], axis=1, return_index=True)
        return _select(all_trials, rows)
    # The short prompt keeps its duplicates, so that its questions weigh as they do in the sweep.
    return all_trials if cell.length_or_turn is None else distinct_trials


def _verdict_counts(trials: TrialArrays, missing_by_repeat: NDArray[Any]) -> VerdictCounts:
    """Count the verdicts of each repeat, with the trials that have not run among the unknown ones."""

    def count_by_repeat(is_counted: NDArray[Any]) -> NDArray[Any]:
        return np.bincount(trials["repeat"], is_counted, minlength=len(missing_by_repeat))

    verdicts = trials["adhered"]
    unknown = count_by_repeat(np.isnan(verdicts)) + missing_by_repeat
    return VerdictCounts(
        np.array([count_by_repeat(verdicts == 1), count_by_repeat(verdicts == 0), unknown], float)
    )


def _clusters(cell: Cell, trials: TrialArrays) -> NDArray[Any]:
    """Return each trial's cluster: its filler, or its question where all repeats send the same short prompt."""
    only_questions_vary = cell.length_or_turn is None and np.ptp(trials["filler"]) == 0
    return trials["question" if only_questions_vary else "filler"]


def _mean_of_known(values: NDArray[Any]) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.sum() / len(known)) if len(known) else None
