"""Whose verdict is mapped: the rule's check, the model's self-report, or the judge's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pandas as pd

from attnprobe_harness.errors import InputError
from attnprobe_harness.schema.base import suggestion
from attnprobe_harness.store.export.tables import RunTables

VERDICTS = {"check": "adhered", "self": "self_adhered", "judge": "judge_adhered", "label": "label_adhered"}


def is_inline(tables: RunTables) -> bool:
    return tables.meta["suite"].get("self_report", {}).get("mode") == "inline"


def uses_check(check: object, kind: str) -> bool:
    """Whether a stored check, or any part of it, is of this kind."""
    if isinstance(check, dict):
        return kind in check or any(uses_check(part, kind) for part in check.values())
    return isinstance(check, list) and any(uses_check(part, kind) for part in check)


def scored_by(tables: RunTables, scorer: str) -> RunTables:
    """The same run, with that scorer's verdict as `adhered`."""
    if scorer not in (names := ("check", "self", "judge")):
        raise InputError(f"There is no scorer {scorer!r}. {suggestion(scorer, names)}")
    if scorer == "check":
        return tables
    if scorer == "self" and "self_report" not in tables.meta["suite"]:
        raise InputError(
            "This run has no self-reports. Add self_report: followup to the suite and run it again."
        )
    if scorer == "judge" and "judge" not in tables.meta:
        raise InputError("This run has no judge. Add one with `attnprobe score RUN --judge MODEL`.")
    trials, verdicts = tables.trials, tables.trials[VERDICTS[scorer]]
    if not (scorer == "self" and is_inline(tables)):  # which is about no reply
        blank = (trials["response"].str.strip() == "").fillna(False)
        verdicts = verdicts.mask(blank & verdicts.fillna(False))  # saying nothing never counts as obeying
    # The recall question has only its own check, whoever scores the rest.
    trials = trials.assign(adhered=verdicts.mask(trials["arm"] == "recall", trials["adhered"]))
    meta = {**tables.meta, "scorer": scorer}
    if scorer == "self" and is_inline(tables):
        meta["role"] = "user"
        # The answer came from another prompt, which a context's trials share, and whose attention is unknown.
        unknown: dict[str, Any] = dict.fromkeys(
            ["attention_mass", "attention_lift", "rule_visible", "position", "judge_leaked"], pd.NA
        )
        request = trials["self_request_id"].fillna(trials["request_id"])
        trials = trials.assign(request_id=request, recited=False, quoted=False, response="{}", **unknown)
    return replace(tables, trials=trials, meta=meta)
