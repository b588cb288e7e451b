"""What a click on a cell shows, within a budget of bytes that all cells share."""

from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import zip_longest
from typing import Any

import pandas as pd
from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from attnprobe_harness.analysis.cells import NONE, CellResult, rows_by_cell

BUDGET_BYTES = 8_000_000
LONGEST_TEXT, SHORTEST_TEXT = 2000, 100
FIELDS = ["trial_id", "adhered", "status", "repeat", "canary"]
NO_ROOM = " […] The page has no room for the rest. attnprobe show prints it."
NOTES = {"tool_calls": "Tool calls", "failure_mode": "Self-reported failure mode", "judge_rationale": "Judge"}
MARKS = {
    "quoted": "It passes only through a quotation of the rule.",
    "passes_without_markdown": "It would pass without its Markdown.",
}
Trial = dict[str, Any]


class RuleTrials:
    """One rule's trials by cell. Identical greedy prompts are one trial."""

    def __init__(self, trials: pd.DataFrame) -> None:
        self._rows = rows_by_cell(trials)
        names = [
            "request_id",
            *FIELDS,
            *NOTES,
            *MARKS,
            "conversation_id",
            "turn",
            "finish",
            "degenerate",
            "passed",
            "question",
            "response",
            "error",
        ]
        self._columns = {name: trials[name].to_numpy(object, na_value=NONE) for name in names}

    def of(self, cell: CellResult) -> Iterator[Trial]:
        """Broken, unscored and obeyed trials take turns, so that a sample shows each."""
        kinds: dict[bool | None, dict[str, int]] = {False: {}, None: {}, True: {}}
        for row in self._rows.get((cell.arm, *cell.key), ()):
            kinds[self._columns["adhered"][row]].setdefault(self._columns["request_id"][row], row)
        for turn in zip_longest(*(rows.values() for rows in kinds.values())):
            for row in turn:
                if row is not None:
                    yield {name: values[row] for name, values in self._columns.items()}


@dataclass(frozen=True, slots=True)
class Judged:
    """What the replies of a cell are held to."""

    wordings: tuple[str, ...]  # which the repeats take turns through
    check: str


@dataclass(frozen=True, slots=True)
class _Detail:
    title: str
    lines: list[str]
    total: int
    judged: int
    trials: Iterator[Trial]


class CellDetails:
    def __init__(self) -> None:
        self._details: list[_Detail] = []
        self._judged: dict[Judged, int] = {}

    def add(self, title: str, lines: list[str], total: int, judged: Judged, trials: Iterator[Trial]) -> int:
        self._details.append(
            _Detail(title, lines, total, self._judged.setdefault(judged, len(self._judged)), trials)
        )
        return len(self._details) - 1

    def as_json(self) -> Markup:
        """Every trial gets its start first. The room that is left then makes the long ones whole."""
        longest = min(max(BUDGET_BYTES // (4 * len(self._details) + 1), SHORTEST_TEXT), LONGEST_TEXT)
        shown: list[list[list[object]]] = [[] for _ in self._details]
        turns, left, shortened = deque(enumerate(self._details)), BUDGET_BYTES, []
        while turns and left > 0:
            index, detail = turns.popleft()
            if trial := next(detail.trials, None):
                whole = _record(trial)
                shown[index].append(record := [_shortened(value, longest) for value in whole])
                shortened += [(record, whole)] * (record != whole)
                left -= len(_json(record))
                turns.append((index, detail))
        for record, whole in shortened:
            if (more := len(_json(whole)) - len(_json(record))) <= left:
                record[:], left = whole, left - more
        cells = [
            [d.title, d.lines, d.total, d.judged, own] for d, own in zip(self._details, shown, strict=True)
        ]
        return _json({"rules": [asdict(judged) for judged in self._judged], "cells": cells})


def _record(trial: Trial) -> list[object]:
    notes = [f"{label}: {trial[name]}" for name, label in NOTES.items() if trial[name] not in (None, "none")]
    if trial["conversation_id"]:
        notes.insert(0, f"Conversation {trial['conversation_id']}, turn {trial['turn']}.")
    notes += [sentence for name, sentence in MARKS.items() if trial[name]]
    if trial["passed"] and not trial["adhered"]:
        notes.append(f"It passes the check, and does not count as obeying ({trial['degenerate']}).")
    texts = " ".join(notes), trial["question"], trial["response"] or trial["error"] or trial["tool_calls"]
    return [*(trial[name] for name in FIELDS), int(trial["finish"] == "length"), *texts]


def _shortened(value: object, longest: int) -> object:
    if isinstance(value, str) and len(value) > longest + len(NO_ROOM):
        return value[:longest] + NO_ROOM
    return value


def _json(value: object) -> Markup:
    return htmlsafe_json_dumps(value, separators=(",", ":"))
