"""Collects the data of the dialog that a click on a cell opens. All cells of a page share one budget of bytes.

A cell is one square of a heatmap, and its dialog lists the questions and replies of its trials. The page embeds the
data as JSON, and templates/page.js reads it.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import pandas as pd
from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from attnprobe_harness.analysis.cells import NA_AS_NONE, CellResult, rows_by_cell

BUDGET_BYTES = 8_000_000
# A text is first cut to a length in this range, which is shorter the more cells the page has.
MIN_TEXT_LENGTH = 100
MAX_TEXT_LENGTH = 2000
TRUNCATION_NOTICE = " […] The page has no room for the rest. attnprobe show prints it."
# A trial's note quotes each of these columns that has a value, after this label.
NOTE_LABELS = {
    "tool_calls": "Tool calls",
    "failure_mode": "Self-reported failure mode",
    "judge_rationale": "Judge",
}
# It also has the sentence for each of these columns that is true.
NOTE_SENTENCES = {
    "quoted": "It passes only through a quotation of the rule.",
    "passes_without_markdown": "It would pass without its Markdown.",
}
TRIAL_COLUMNS = (
    "trial_id",
    "request_id",
    "repeat",
    "conversation_id",
    "turn",
    "canary",
    "question",
    "response",
    "error",
    "status",
    "finish",
    "adhered",
    "passed",
    "degenerate",
    *NOTE_LABELS,
    *NOTE_SENTENCES,
)
TrialValues = dict[str, Any]  # These are one trial's values in `TRIAL_COLUMNS`.
TrialRecord = list[object]  # These are the arguments of `addTrial` in page.js, in order.


class TrialsByCell:
    """One rule's trials, indexed by their cell."""

    def __init__(self, trials: pd.DataFrame) -> None:
        self._rows_by_cell = rows_by_cell(trials)
        self._columns = {name: trials[name].to_numpy(object, na_value=NA_AS_NONE) for name in TRIAL_COLUMNS}

    def in_cell(self, cell: CellResult) -> Iterator[TrialValues]:
        """Yield a cell's broken, unscored and obeyed trials interleaved, so that the first few show each kind."""
        rows_by_verdict: dict[bool | None, dict[str, int]] = {False: {}, None: {}, True: {}}
        for row in self._rows_by_cell.get((cell.arm, *cell.key), ()):
            verdict = self._columns["adhered"][row]
            # Identical greedy prompts share a request, and are shown as one trial.
            rows_by_verdict[verdict].setdefault(self._columns["request_id"][row], row)
        for one_of_each in zip_longest(*(rows.values() for rows in rows_by_verdict.values())):
            for row in one_of_each:
                if row is not None:
                    yield {name: values[row] for name, values in self._columns.items()}


@dataclass(frozen=True, slots=True)
class PassCriterion:
    """The rule and the check that a cell's replies are held to, which the dialog shows under a broken reply."""

    wordings: tuple[str, ...]  # The repeats cycle through these wordings of the rule.
    check: str  # This says in a sentence what a reply must do to pass.


@dataclass(frozen=True, slots=True)
class CellDialog:
    """What the dialog of one cell shows."""

    title: str
    lines: list[str]  # These sentences stand above the trials.
    trial_count: int  # This counts all of the cell's trials, also those that the page has no room for.
    criterion: PassCriterion
    trials: Iterator[TrialValues]  # It is lazy, since a large run has far more trials than a page holds.


class CellDialogs:
    """The dialogs of all of a page's cells."""

    def __init__(self) -> None:
        self._dialogs: list[CellDialog] = []

    def add(self, dialog: CellDialog) -> int:
        """Add a dialog, and return the index by which a button opens it."""
        self._dialogs.append(dialog)
        return len(self._dialogs) - 1

    def as_json(self) -> Markup:
        """Return all dialogs as JSON that is safe inside a script element. This uses up their trials."""
        # Many cells share a criterion, so each is stored once, and the cells give its index.
        criterion_indices: dict[PassCriterion, int] = {}
        cells = []
        for dialog, records in zip(self._dialogs, self._records_within_budget(), strict=True):
            criterion_index = criterion_indices.setdefault(dialog.criterion, len(criterion_indices))
            cells.append([dialog.title, dialog.lines, dialog.trial_count, criterion_index, records])
        criteria = [
            {"wordings": criterion.wordings, "check": criterion.check} for criterion in criterion_indices
        ]
        return _to_json({"rules": criteria, "cells": cells})

    def _records_within_budget(self) -> list[list[TrialRecord]]:
        """Return the trials that each dialog has room for.

        The dialogs take turns to add one trial, with its long texts cut. Any bytes that are left after the last
        trial go to making those texts whole.
        """
        fair_length = BUDGET_BYTES // (4 * len(self._dialogs) + 1)
        max_length = min(max(fair_length, MIN_TEXT_LENGTH), MAX_TEXT_LENGTH)
        records_by_dialog: list[list[TrialRecord]] = [[] for _ in self._dialogs]
        cut_records = []
        bytes_left = BUDGET_BYTES
        queue = deque(zip(self._dialogs, records_by_dialog, strict=True))
        while queue and bytes_left > 0:
            dialog, records = queue.popleft()
            trial = next(dialog.trials, None)
            if trial is None:
                continue
            whole_record = _trial_record(trial)
            record = [_truncated(value, max_length) for value in whole_record]
            records.append(record)
            if record != whole_record:
                cut_records.append((record, whole_record))
            bytes_left -= len(_to_json(record))
            queue.append((dialog, records))

        for record, whole_record in cut_records:
            extra_bytes = len(_to_json(whole_record)) - len(_to_json(record))
            if extra_bytes <= bytes_left:
                record[:] = whole_record
                bytes_left -= extra_bytes
        return records_by_dialog


def _trial_record(trial: TrialValues) -> TrialRecord:
    """Return what the dialog shows of one trial, as a list, which takes fewer bytes than an object."""
    is_cut_off = trial["finish"] == "length"
    return [
        trial["trial_id"],
        trial["adhered"],
        trial["status"],
        trial["repeat"],
        trial["canary"],
        int(is_cut_off),
        _trial_note(trial),
        trial["question"],
        trial["response"] or trial["error"] or trial["tool_calls"],
    ]


def _trial_note(trial: TrialValues) -> str:
    """Return the small text under a reply: where it comes from, and what helps to read its verdict."""
    notes = []
    if trial["conversation_id"]:
        notes.append(f"Conversation {trial['conversation_id']}, turn {trial['turn']}.")
    for column, label in NOTE_LABELS.items():
        if trial[column] not in (None, "none"):
            notes.append(f"{label}: {trial[column]}")
    notes += [sentence for column, sentence in NOTE_SENTENCES.items() if trial[column]]
    if trial["passed"] and not trial["adhered"]:
        notes.append(f"It passes the check, and does not count as obeying ({trial['degenerate']}).")
    return " ".join(notes)


def _truncated(value: object, max_length: int) -> object:
    """Return the start of a long text, with a notice that it is cut. Any other value is returned as it is."""
    if isinstance(value, str) and len(value) > max_length + len(TRUNCATION_NOTICE):
        return value[:max_length] + TRUNCATION_NOTICE
    return value


def _to_json(value: object) -> Markup:
    return htmlsafe_json_dumps(value, separators=(",", ":"))
