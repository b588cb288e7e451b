"""Stores second opinions on whether the reply of a trial (one question to the model) obeyed its rule.

They come from the tested model itself (a self-report), a second model (a judge), or a review sheet (labels).
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from attnprobe_harness.errors import InputError
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import RETRIED_STATUSES, timestamp_now
from attnprobe_harness.store.trials import TrialRow


@dataclass(frozen=True, slots=True)
class Assessment:
    """The result of asking a model for a self-report or a judge's verdict."""

    status: str  # This is ok, unsure, malformed, truncated, context_overflow, filtered or error.
    verdict: dict[str, Any] | None  # This is the model's validated answer, if it gave one.
    attempts: Sequence[str]  # These are the ids of the requests that it took, in order.

    def save(self, run: RunFolder, trial_id: str, kind: str, config_hash: str) -> None:
        """Store this as the trial's "self" or "judge" assessment, made under the settings that `config_hash` hashes."""
        row = {
            "trial_id": trial_id,
            "kind": kind,
            "recipe": config_hash,
            "status": self.status,
            "verdict": json.dumps(self.verdict),
            "attempts": json.dumps(self.attempts),
        }
        run.insert("assessments", row)


def trials_to_assess(run: RunFolder, kind: str) -> list[TrialRow]:
    """Return the current trials with their replies. `is_pending` marks those that lack this kind of assessment."""
    return run.database.execute(
        f"SELECT t.*, finish, response, tool_calls, coalesce(a.status, 'error') IN {RETRIED_STATUSES} AS is_pending "
        "FROM current_trials JOIN trials t USING (trial_id) JOIN measured_replies USING (measurement_id) "
        "LEFT JOIN assessments a ON a.trial_id = t.trial_id AND kind = ? ORDER BY t.rule_id, t.canary, t.rowid",
        (kind,),
    ).fetchall()


def set_strata(run: RunFolder, strata: Mapping[str, str]) -> None:
    """Store, by trial id, the stratum from which each trial was sampled for review."""
    with run.database as database:
        database.executemany("INSERT OR REPLACE INTO strata VALUES (?, ?)", strata.items())


def add_labels(run: RunFolder, labels: Mapping[str, bool]) -> None:
    """Store the verdicts of a review sheet, by trial id. A later label replaces an earlier one."""
    with run.database as database:
        for trial_id, adhered in labels.items():
            if database.execute("SELECT 1 FROM trials WHERE trial_id = ?", (trial_id,)).fetchone() is None:
                raise InputError(f"{run.path} has no trial {trial_id}. Is the sheet from another run?")
            run.insert("labels", {"trial_id": trial_id, "adhered": adhered, "timestamp": timestamp_now()})
