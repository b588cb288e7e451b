"""Reads whether each reply obeyed while a sweep is still running, for a planner to act on."""

from dataclasses import dataclass, fields
from typing import Any

import pandas as pd

from attnprobe_harness.scoring.outcome import obeyed
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.tables import COLUMNS, trial_columns

NEEDED = ["case_id", "request_id", "rule_id", "arm", "grid_turn", "status", "adhered", "degenerate"]
NEEDED += ["response", "tool_calls"]


@dataclass(frozen=True, slots=True)
class CaseOutcome:
    """The reply that a case got, and its verdict."""

    request_id: str
    status: str
    obeyed: bool | None
    response: str | None = None
    tool_calls: str | None = None  # This is JSON.


class OutcomeReader:
    """Reads each trial once, since an adaptive sweep asks after every round."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._meta = run, run.description()
        self._rows: dict[tuple[str, str], list[Any]] = {}

    def read(self) -> dict[str, CaseOutcome]:
        """Return the outcome of each case that has a trial."""
        query = "SELECT trial_id, scored FROM cases JOIN trials USING (trial_id)"
        # A trial that erred keeps its id when it is asked again.
        current = [(trial_id, scored) for trial_id, scored in self._run.database.execute(query)]
        for key in current:
            if key not in self._rows:
                columns = trial_columns(self._run, key[0], self._meta)
                self._rows[key] = [columns.get(name) for name in NEEDED]
        trials = pd.DataFrame([self._rows[key] for key in current], columns=NEEDED, dtype=object)
        trials = trials.astype({name: COLUMNS[name] for name in NEEDED})
        trials = trials.assign(obeyed=obeyed(trials, self._meta.suite))
        rows = trials[["case_id", *(field.name for field in fields(CaseOutcome))]]
        rows = rows.astype(object).where(rows.notna(), None)
        return {case_id: CaseOutcome(*values) for case_id, *values in rows.to_numpy()}
