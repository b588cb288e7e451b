"""Reads a run folder: one row a trial, or one trial whole."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from harness.errors import InputError
from harness.runs import chunks
from harness.runs.folder import RunFolder

TEXT, WHOLE, REAL, FLAG = "string", "Int64", "Float64", "boolean"

# The export columns, in order. Users' programs rely on these names.
COLUMNS = {
    **dict.fromkeys(["run_id", "trial_id", "case_id", "request_id", "timestamp"], TEXT),
    **dict.fromkeys(["model_version", "prompt_version", "rule_id", "arm"], TEXT),
    "length": WHOLE,
    "depth": REAL,
    **dict.fromkeys(["position", "repeat", "sample"], WHOLE),
    **dict.fromkeys(["question", "canary", "payload_id", "payload_type", "payload_hash"], TEXT),
    "noise_density": REAL,
    **dict.fromkeys(["status", "finish", "response", "reasoning", "error"], TEXT),
    **dict.fromkeys(["adhered", "recited", "self_adhered"], FLAG),
    "failure_mode": TEXT,
    **dict.fromkeys(["judge_adhered", "judge_leaked"], FLAG),
    **dict.fromkeys(["prompt_tokens", "completion_tokens"], WHOLE),
    "latency_s": REAL,
    **dict.fromkeys(
        ["attention_mass", "attention_lift", "attention_mass_reply", "attention_mass_answer"], REAL
    ),
    **dict.fromkeys(["rule_visible", "placebo_mass", "question_mass", "filler_mass", "sink_mass"], REAL),
}


@dataclass(frozen=True, slots=True)
class RunTables:
    meta: dict[str, Any]
    trials: pd.DataFrame  # of the suite as it was last run
    missing: pd.DataFrame  # its cases that have no trial yet
    superseded: int  # trials kept from earlier edits of the suite

    @property
    def complete(self) -> bool:
        return self.missing.empty and bool((self.trials["status"] == "ok").all())


def read_tables(run: RunFolder) -> RunTables:
    with run.database as database:
        database.execute("BEGIN")  # one snapshot, though a sweep may be writing
        meta = run.meta()
        if "suite" not in meta:
            raise InputError(f"{run.path} holds no run yet.")
        rows = database.execute(
            "SELECT t.*, r.* FROM cases c JOIN trials t USING (trial_id) JOIN replies r USING (request_id) "
            "ORDER BY c.rowid"
        )
        trials = _frame([_columns(dict(row), meta) for row in rows])
        missing = _frame(
            [dict(row) for row in database.execute("SELECT * FROM cases WHERE trial_id IS NULL")]
        )
        (stored,) = database.execute("SELECT count(*) FROM trials").fetchone()
    return RunTables(meta, trials, missing, stored - len(trials))


def read_trial(run: RunFolder, trial_id: str) -> dict[str, Any]:
    """`trial_id` may be cut short, as long as it names one trial."""
    rows = run.database.execute(
        "SELECT * FROM trials JOIN replies USING (request_id) WHERE instr(trial_id, ?) = 1 LIMIT 2",
        (trial_id.strip().lower(),),
    ).fetchall()
    if len(rows) != 1:
        problem = "more than one trial" if rows else "no trial"
        raise InputError(f"{run.path} has {problem} {trial_id!r}. `attnprobe export` lists each trial_id.")
    detail = json.loads(rows[0]["detail"])
    for message in detail["messages"]:
        message["content"] = chunks.get(run.database, message["content"]).decode()
    if "token_ids" in detail:
        detail["token_ids"] = np.frombuffer(chunks.get(run.database, detail["token_ids"]), "<i4").tolist()
    return {**_columns(dict(rows[0]), run.meta()), **detail}


def _columns(row: dict[str, Any], meta: dict[str, Any]) -> dict[str, Any]:
    values = {**row, **json.loads(row["attention"]), "run_id": meta["run_id"]}
    return {
        name: bool(value) if (value := values.get(name)) is not None and kind == FLAG else value
        for name, kind in COLUMNS.items()
    }


def _frame(rows: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(
        {name: pd.Series([row.get(name) for row in rows], dtype=kind) for name, kind in COLUMNS.items()}
    )
