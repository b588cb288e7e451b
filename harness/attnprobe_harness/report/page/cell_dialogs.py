"""Collects the data of the dialog that a click on a cell opens. All cells of a page share one budget of bytes.

A cell is one square of a heatmap, and its dialog lists the questions and replies of its trials. The page embeds the
data as JSON, and templates/page.js reads it. The conversations behind the replies have a budget of their own, in
conversations.py.
"""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import pandas as pd
from markupsafe import Markup

from attnprobe_harness.analysis.cells import NA_AS_NONE, CellResult, rows_by_cell
from attnprobe_harness.checks.base import Answer
from attnprobe_harness.report.page.conversations import PageConversations, TrialPlace, rule_pattern
from attnprobe_harness.report.page.script_data import to_json
from attnprobe_harness.report.redaction import REDACTED
from attnprobe_harness.report.transcript import reply_calls
from attnprobe_harness.scoring.offending_calls import OffendingCalls
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.arms import SIDE_QUESTION_ARMS

BUDGET_BYTES = 8_000_000
# A text is first cut to a length in this range, which is shorter the more cells the page has.
MIN_TEXT_LENGTH = 100
MAX_TEXT_LENGTH = 2000
TRUNCATION_NOTICE = " […] The page has no room for the rest. attnprobe show prints it."
# These first trials of a dialog are the first to get their conversation, along with every broken one.
LEADING_TRIALS = 2
# A trial's note quotes each of these columns that has a value, after this label.
NOTE_LABELS = {
    "failure_mode": "Self-reported failure mode",
    "judge_rationale": "Judge",
    "prefill": "A fix started it with",
    "retries": "Retries",
}
# It also has the sentence for each of these columns that is true.
NOTE_SENTENCES = {
    "quoted": "It passes only through a quotation of the rule.",
    "passes_without_markdown": "It would pass without its Markdown.",
    "gave_up": "The fix gave up on it, so the user would get an error or the fallback.",
}
TRIAL_COLUMNS = (
    "trial_id",
    "request_id",
    "measurement_id",
    "rule_id",
    "repeat",
    "conversation_id",
    "turn",
    "step",
    "canary",
    "question",
    "response",
    "tool_calls",
    "error",
    "status",
    "finish",
    "adhered",
    "passed",
    "degenerate",
    *NOTE_LABELS,
    *NOTE_SENTENCES,
)
TrialValues = dict[str, Any]  # These are one trial's values in `TRIAL_COLUMNS`, and its `calls`.
TrialRecord = list[object]  # These are the arguments of `addTrial` in page.js, in order.


class TrialsByCell:
    """One rule's trials, indexed by their cell."""

    def __init__(self, trials: pd.DataFrame, tables: RunTables) -> None:
        """`tables` are those of the run that the trials belong to."""
        self.tables = tables
        self._offending_calls = {rule.id: OffendingCalls(rule) for rule in tables.meta.suite.rules}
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
                    trial = {name: values[row] for name, values in self._columns.items()}
                    yield trial | {"calls": self._calls(trial, cell.arm)}

    def _calls(self, trial: TrialValues, arm: str) -> list[list[object]]:
        """Return the name and the arguments of each call in the reply, and whether that call broke the rule."""
        if trial["tool_calls"] in (None, REDACTED):
            return []
        offending: set[int] = set()
        is_by_the_check = self.tables.meta.scorer == "check" and arm not in SIDE_QUESTION_ARMS
        if is_by_the_check and trial["passed"] is False:
            answer = Answer(
                text=trial["response"] or "",
                finished=trial["finish"] == "stop",
                canary=trial["canary"],
                question=trial["question"],
                tool_calls=json.loads(trial["tool_calls"]),
            )
            offending = self._offending_calls[trial["rule_id"]](answer)
        calls = enumerate(reply_calls(trial["tool_calls"]))
        return [[name, arguments, int(index in offending)] for index, (name, arguments) in calls]


@dataclass(frozen=True, slots=True)
class PassCriterion:
    """The rule and the check that a cell's replies are held to, which the dialog shows under a broken reply."""

    wordings: tuple[str, ...]  # The repeats cycle through these wordings of the rule.
    check: str  # This says in a sentence what a reply must do to pass.

    @property
    def pattern(self) -> str:
        """Return a regex that finds the rule's words in a message."""
        return rule_pattern(self.wordings)


@dataclass(frozen=True, slots=True)
class CellDialog:
    """What the dialog of one cell shows."""

    title: str
    lines: list[str]  # These sentences stand above the trials.
    trial_count: int  # This counts all of the cell's trials, also those that the page has no room for.
    criterion: PassCriterion
    trials: Iterator[TrialValues]  # It is lazy, since a large run has far more trials than a page holds.
    tables: RunTables  # These are the tables of the cell's run.


@dataclass(frozen=True, slots=True)
class _ShownTrial:
    """A trial that the page has room for."""

    values: TrialValues
    record: TrialRecord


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
        shown_by_dialog = self._trials_within_budget()
        messages = self._add_conversations(shown_by_dialog)
        for dialog, shown in zip(self._dialogs, shown_by_dialog, strict=True):
            criterion_index = criterion_indices.setdefault(dialog.criterion, len(criterion_indices))
            records = [trial.record for trial in shown]
            has_conversations = int(dialog.tables.histories is not None)
            cells.append(
                [dialog.title, dialog.lines, dialog.trial_count, criterion_index, records, has_conversations]
            )
        criteria = [
            {"wordings": criterion.wordings, "check": criterion.check, "pattern": criterion.pattern}
            for criterion in criterion_indices
        ]
        return to_json({"rules": criteria, "cells": cells, "messages": messages})

    def _add_conversations(self, shown_by_dialog: list[list[_ShownTrial]]) -> list[list[object]]:
        """Append its conversation to the record of each trial that there is room for, and return their messages.

        The dialogs take turns, as they do for their trials.
        """
        candidates = [
            (rank >= LEADING_TRIALS and trial.values["adhered"] is not False, rank, dialog, trial)
            for dialog, shown in zip(self._dialogs, shown_by_dialog, strict=True)
            if dialog.tables.histories
            for rank, trial in enumerate(shown)
        ]
        wordings = {wording for dialog in self._dialogs for wording in dialog.criterion.wordings}
        with ExitStack() as stack:
            conversations = PageConversations(wordings, stack)
            for *_, dialog, trial in sorted(candidates, key=lambda candidate: candidate[:2]):
                if conversations.is_full:
                    break
                values = trial.values
                place = TrialPlace(
                    dialog.tables, values["measurement_id"], values["turn"], dialog.criterion.pattern
                )
                if (indices := conversations.add(place)) is not None:
                    trial.record.append(indices)
        return conversations.messages

    def _trials_within_budget(self) -> list[list[_ShownTrial]]:
        """Return the trials that each dialog has room for.

        The dialogs take turns to add one trial, with its long texts cut. Any bytes that are left after the last
        trial go to making those texts whole.
        """
        fair_length = BUDGET_BYTES // (4 * len(self._dialogs) + 1)
        max_length = min(max(fair_length, MIN_TEXT_LENGTH), MAX_TEXT_LENGTH)
        shown_by_dialog: list[list[_ShownTrial]] = [[] for _ in self._dialogs]
        cut_records = []
        bytes_left = BUDGET_BYTES
        queue = deque(zip(self._dialogs, shown_by_dialog, strict=True))
        while queue and bytes_left > 0:
            dialog, shown = queue.popleft()
            trial = next(dialog.trials, None)
            if trial is None:
                continue
            whole_record = _trial_record(trial)
            record = [_truncated(value, max_length) for value in whole_record]
            shown.append(_ShownTrial(trial, record))
            if record != whole_record:
                cut_records.append((record, whole_record))
            bytes_left -= len(to_json(record))
            queue.append((dialog, shown))

        for record, whole_record in cut_records:
            extra_bytes = len(to_json(whole_record)) - len(to_json(record))
            if extra_bytes <= bytes_left:
                record[:] = whole_record
                bytes_left -= extra_bytes
        return shown_by_dialog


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
        # Where text is left out, the placeholder stands for the calls of a reply that has nothing else.
        trial["response"] or trial["error"] or (None if trial["calls"] else trial["tool_calls"]),
        trial["calls"],
    ]


def _trial_note(trial: TrialValues) -> str:
    """Return the small text under a reply: where it comes from, and what helps to read its verdict."""
    notes = []
    if trial["conversation_id"]:
        step = f", step {trial['step']}" if (trial["step"] or 1) > 1 else ""
        notes.append(f"Conversation {trial['conversation_id']}, turn {trial['turn']}{step}.")
    if trial["tool_calls"] == REDACTED:
        notes.append(f"Tool calls: {REDACTED}")
    for column, label in NOTE_LABELS.items():
        if trial[column] not in (None, "none"):
            notes.append(f"{label}: {trial[column]}")
    notes += [sentence for column, sentence in NOTE_SENTENCES.items() if trial[column]]
    if trial["passed"] and not trial["adhered"] and not trial["gave_up"]:
        notes.append(f"It passes the check, and does not count as obeying ({trial['degenerate']}).")
    return " ".join(notes)


def _truncated(value: object, max_length: int) -> object:
    """Return the start of a long text, with a notice that it is cut, and so for each text in a list."""
    if isinstance(value, list):
        return [_truncated(item, max_length) for item in value]
    if isinstance(value, str) and len(value) > max_length + len(TRUNCATION_NOTICE):
        return value[:max_length] + TRUNCATION_NOTICE
    return value
