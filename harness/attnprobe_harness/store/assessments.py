"""Second opinions on a trial: self-reports, judgements, and a review's draw and labels."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from attnprobe_harness.errors import InputError
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.interventions import Row
from attnprobe_harness.store.replies import RETRIED, now


@dataclass(frozen=True, slots=True)
class Assessment:
    status: str  # ok, unsure, malformed, truncated, context_overflow, filtered or error
    verdict: dict[str, Any] | None
    attempts: Sequence[str]

    def save(self, run: RunFolder, trial_id: str, kind: str, recipe: str) -> None:
        answer = {"verdict": json.dumps(self.verdict), "attempts": json.dumps(self.attempts)}
        run.insert(
            "assessments",
            {"trial_id": trial_id, "kind": kind, "recipe": recipe, "status": self.status, **answer},
        )


def with_assessments(run: RunFolder, kind: str) -> list[Row]:
    """The current trials with their replies. `owed` says that one lacks an assessment of this kind."""
    return run.database.execute(
        f"SELECT t.*, finish, response, tool_calls, coalesce(a.status, 'error') IN {RETRIED} AS owed "
        "FROM current_trials JOIN trials t USING (trial_id) JOIN measured_replies USING (measurement_id) "
        "LEFT JOIN assessments a ON a.trial_id = t.trial_id AND kind = ? ORDER BY t.rule_id, t.canary, t.rowid",
        (kind,),
    ).fetchall()


def set_strata(run: RunFolder, strata: Mapping[str, str]) -> None:
    with run.database as database:
        database.executemany("INSERT OR REPLACE INTO strata VALUES (?, ?)", strata.items())


def add_labels(run: RunFolder, labels: Mapping[str, bool]) -> None:
    """A later label for a trial replaces the earlier one."""
    with run.database as database:
        for trial_id, adhered in labels.items():
            if database.execute("SELECT 1 FROM trials WHERE trial_id = ?", (trial_id,)).fetchone() is None:
                raise InputError(f"{run.path} has no trial {trial_id}. Is the sheet from another run?")
            run.insert("labels", {"trial_id": trial_id, "adhered": adhered, "timestamp": now()})
