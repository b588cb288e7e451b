"""What a click on a cell shows, within a budget of bytes that all cells share."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import pandas as pd
from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from attnprobe_harness.analysis.cells import NONE, CellResult, rows_by_cell

BUDGET_BYTES = 8_000_000
LONGEST_TEXT, SHORTEST_TEXT = 2000, 100
FIELDS = ["trial_id", "adhered", "status", "repeat", "question", "response", "error"]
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
        names = ["request_id", *FIELDS, *NOTES, *MARKS, "conversation_id", "turn"]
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
class _Detail:
    title: str
    lines: list[str]
    total: int
    trials: Iterator[Trial]


class CellDetails:
    def __init__(self) -> None:
        self._details: list[_Detail] = []

    def add(self, title: str, lines: list[str], total: int, trials: Iterator[Trial]) -> int:
        self._details.append(_Detail(title, lines, total, trials))
        return len(self._details) - 1

    def as_json(self) -> Markup:
        longest = min(max(BUDGET_BYTES // (4 * len(self._details) + 1), SHORTEST_TEXT), LONGEST_TEXT)
        shown: list[list[object]] = [[] for _ in self._details]
        turns, left = deque(enumerate(self._details)), BUDGET_BYTES
        while turns and left > 0:
            index, detail = turns.popleft()
            if trial := next(detail.trials, None):
                shown[index].append(record := _record(trial, longest))
                left -= len(_json(record))
                turns.append((index, detail))
        return _json([[d.title, d.lines, d.total, own] for d, own in zip(self._details, shown, strict=True)])


def _record(trial: Trial, longest: int) -> list[object]:
    notes = [f"{label}: {trial[name]}" for name, label in NOTES.items() if trial[name] not in (None, "none")]
    if trial["conversation_id"]:
        notes.insert(0, f"Conversation {trial['conversation_id']}, turn {trial['turn']}.")
    notes += [sentence for name, sentence in MARKS.items() if trial[name]]
    values = [*(trial[name] for name in FIELDS), " ".join(notes)]
    return [f"{v[:longest]} […]" if isinstance(v, str) and len(v) > longest else v for v in values]


def _json(value: object) -> Markup:
    return htmlsafe_json_dumps(value, separators=(",", ":"))
