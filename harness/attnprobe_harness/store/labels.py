"""Stores how a review was drawn, and its labels. A later label for a trial replaces the earlier one."""

from __future__ import annotations

from collections.abc import Mapping

from attnprobe_harness.errors import InputError
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import now


def set_strata(run: RunFolder, strata: Mapping[str, str]) -> None:
    with run.database as database:
        database.executemany("INSERT OR REPLACE INTO strata VALUES (?, ?)", strata.items())


def add_labels(run: RunFolder, labels: Mapping[str, bool]) -> None:
    with run.database as database:
        for trial_id, adhered in labels.items():
            if database.execute("SELECT 1 FROM trials WHERE trial_id = ?", (trial_id,)).fetchone() is None:
                raise InputError(f"{run.path} has no trial {trial_id}. Is the sheet from another run?")
            run.insert("labels", {"trial_id": trial_id, "adhered": adhered, "timestamp": now()})
