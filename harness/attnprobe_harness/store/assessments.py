"""The table of self-reports and judgements, and the trials that are owed one."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.interventions import Row
from attnprobe_harness.store.replies import RETRIED


@dataclass(frozen=True, slots=True)
class Assessment:
    status: str  # ok, unsure, malformed, truncated, context_overflow, filtered or error
    verdict: dict[str, Any] | None
    attempts: Sequence[str]

    def save(self, run: RunFolder, trial_id: str, kind: str, recipe: str) -> None:
        answer = {
            "status": self.status,
            "verdict": json.dumps(self.verdict),
            "attempts": json.dumps(self.attempts),
        }
        run.insert("assessments", {"trial_id": trial_id, "kind": kind, "recipe": recipe, **answer})


def with_assessments(run: RunFolder, kind: str) -> list[Row]:
    """The current trials with their replies. `owed` says that one lacks an assessment of this kind."""
    return run.database.execute(
        f"SELECT t.*, finish, response, coalesce(a.status, 'error') IN {RETRIED} AS owed FROM current_trials "
        "JOIN trials t USING (trial_id) JOIN measured_replies USING (measurement_id) "
        "LEFT JOIN assessments a ON a.trial_id = t.trial_id AND kind = ? ORDER BY t.rule_id, t.canary",
        (kind,),
    ).fetchall()
