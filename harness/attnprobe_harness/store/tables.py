"""Reads a run folder: one row a trial, or one trial whole."""

import json
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from attnprobe_harness.checks.refusal import refuses
from attnprobe_harness.errors import InputError
from attnprobe_harness.fixes.result import FixResult, read_fix
from attnprobe_harness.hashing import digest
from attnprobe_harness.scoring.degenerate import defect
from attnprobe_harness.scoring.outcome import NOT_APPLICABLE, obeyed, usual_defects
from attnprobe_harness.stats.counts import FEWEST_REPEATS
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.interventions import UNFILLED
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.store.probes import attention_reader, drawn_slots, followable
from attnprobe_harness.store.replies import has_answer, read_detail
from attnprobe_harness.store.shards import unmerged_shards
from attnprobe_harness.trials.arms import ASSESSED
from attnprobe_harness.trials.arms.core import BASELINE, COUNTER, INTERVENTION, ORDINARY, SWEEP
from attnprobe_harness.trials.cell import AXES

SHEET_PREFIX = "t-"  # on a review sheet, or a spreadsheet would read an id such as 12e45678 as a number
NEARLY_EVERY = 0.9
ROWS_AT_ONCE = 5000  # a row takes many times the memory as a dict that it takes in a table
TEXT, INTEGER, REAL, FLAG = "string", "Int64", "Float64", "boolean"

# The export columns, in order. Users' programs rely on these names.
COLUMNS = {
    **dict.fromkeys(["run_id", "trial_id", "case_id", "request_id", "timestamp"], TEXT),
    **dict.fromkeys(["model_version", "prompt_version", "rule_id", "arm"], TEXT),
    "length": INTEGER,
    "depth": REAL,
    **dict.fromkeys(["position", "repeat", "sample"], INTEGER),
    **dict.fromkeys(["question", "canary", "payload_id", "payload_type", "payload_hash"], TEXT),
    "noise_density": REAL,
    **dict.fromkeys(["status", "finish", "response", "reasoning", "error"], TEXT),
    **dict.fromkeys(["adhered", "recited", "label_adhered", "self_adhered"], FLAG),
    **dict.fromkeys(["self_status", "failure_mode", "self_evidence", "self_request_id"], TEXT),
    "self_confidence": REAL,
    **dict.fromkeys(["self_detected", "self_relevant", "self_evidence_found"], FLAG),
    **dict.fromkeys(["judge_adhered", "judge_leaked"], FLAG),
    **dict.fromkeys(["judge_status", "judge_rationale", "judge_model"], TEXT),
    **dict.fromkeys(["prompt_tokens", "completion_tokens", "server_prompt_tokens", "cached_tokens"], INTEGER),
    **dict.fromkeys(["served_model", "refused_parameters"], TEXT),
    **dict.fromkeys(["latency_s", "cost"], REAL),
    **dict.fromkeys(
        ["attention_mass", "attention_lift", "attention_mass_reply", "attention_mass_answer"], REAL
    ),
    "rule_visible": REAL,
    **dict.fromkeys(["payload_mass", "placebo_mass", "question_mass", "filler_mass", "sink_mass"], REAL),
    "probe_tokens": INTEGER,
    **dict.fromkeys(["probe_agreement", "probe_weight"], REAL),
    **dict.fromkeys(["quoted", "passes_without_markdown"], FLAG),
    **dict.fromkeys(["measurement_id", "conversation_id"], TEXT),
    **dict.fromkeys(["turn", "step", "grid_turn"], INTEGER),
    "tool_calls": TEXT,
    "degenerate": TEXT,
    **dict.fromkeys(["refused", "obeyed"], FLAG),
}

INTERVENTION_COLUMNS = {
    **COLUMNS,
    **dict.fromkeys(["source_trial_id", "intervention"], TEXT),
    **dict.fromkeys(["bias", "expect_probability"], REAL),
    "experiment": TEXT,
}

# A key of each assessment's answer, and its column.
VERDICT_COLUMNS = {
    "self": {
        "instruction_followed": "self_adhered",
        "instruction_detected": "self_detected",
        "adherence_confidence": "self_confidence",
        "response_relevant_to_instruction": "self_relevant",
        "evidence_from_response": "self_evidence",
        "evidence_found": "self_evidence_found",
        "failure_mode": "failure_mode",
    },
    "judge": {"adhered": "judge_adhered", "leaked": "judge_leaked", "rationale": "judge_rationale"},
}

_TRIALS = """
SELECT t.*, request_id, r.timestamp, model_version, finish, response, reasoning, error, position, prompt_tokens,
    completion_tokens, latency_s, tool_calls, r.measures, measured, p.measures AS probe_measures,
    (SELECT adhered FROM labels WHERE trial_id = t.trial_id) AS label_adhered,
    s.status AS self_status, s.verdict AS self_verdict, json_extract(s.attempts, '$[0]') AS self_request_id,
    j.status AS judge_status, j.verdict AS judge_verdict
FROM trials t JOIN measured_replies r USING (measurement_id)
LEFT JOIN probes p ON p.measurement_id = t.measurement_id
    AND p.recipe = (SELECT json_extract(value, '$.recipe') FROM meta WHERE key = 'probe')
LEFT JOIN assessments s ON s.trial_id = t.trial_id AND s.kind = 'self'
LEFT JOIN assessments j ON j.trial_id = t.trial_id AND j.kind = 'judge'
"""


@dataclass(frozen=True, slots=True)
class RunTables:
    meta: RunMeta
    trials: pd.DataFrame  # of the suite as it was last run
    missing: pd.DataFrame  # its cases that have no trial yet
    interventions: pd.DataFrame  # that have run: those of each rule's last `explain`, and the user's own
    superseded: int  # trials kept from earlier edits of the suite
    strata: dict[str, str] = field(default_factory=dict)  # by trial, as of the last draw for review
    unprobed: int = 0  # replies that the last probe's sample holds and that it has not reached
    unmerged: int = 0  # shards with work that is not in these tables
    undrawn: int = 0  # probed replies that are left out, since the last probe's sample does not hold them
    tensors: Callable[[str], dict[str, NDArray[np.generic]]] | None = (
        None  # reads a measurement's, by layer and head
    )

    skipped: pd.DataFrame = field(
        default_factory=lambda: _frame([])
    )  # the cases that an adaptive sweep has not asked for
    fix: FixResult | None = None  # of the last `attnprobe fix`

    stock_replies: frozenset[str] = frozenset()  # the trials whose reply is what the model says to anything
    usual_defects: frozenset[tuple[str, str]] = frozenset()  # each a rule's id, and a defect that is ignored

    @property
    def complete(self) -> bool:
        unassessed = self.trials[["self_status", "judge_status"]].isin(["missing", "error"]).to_numpy().any()
        finished = self.missing.empty and self.meta.adaptive != "unfinished"
        trials = self.trials
        needs_a_verdict = (trials["status"] != NOT_APPLICABLE) & (
            (trials["arm"] != ORDINARY) | (trials["status"] == "error")
        )
        return finished and not (needs_a_verdict & trials["adhered"].isna()).any() and not unassessed


def by_filler(table: pd.DataFrame, meta: RunMeta) -> pd.DataFrame:
    """The trials, with one `repeat` for all the repeats that read the same filler: they are one draw."""
    if not meta.shared_fillers:
        return table
    first = table["repeat"].map(dict(enumerate(meta.fillers)))
    return table.assign(repeat=first.astype(table["repeat"].dtype))


def read_tables(run: RunFolder) -> RunTables:
    with run.database as database:
        database.execute("BEGIN")  # one snapshot, though a sweep may be writing
        meta = run.description()
        # Probes left from another sample or an earlier suite had another chance of being drawn.
        drawn = _drawn(run, meta.probe["sample"]) if meta.probe else {}
        rows = database.execute(f"{_TRIALS} JOIN cases c ON c.trial_id = t.trial_id ORDER BY c.rowid")
        frames, probed = [], set[str]()
        while part := rows.fetchmany(ROWS_AT_ONCE):
            frames.append(_frame([_columns(row, meta, with_probe=row["case_id"] in drawn) for row in part]))
            probed |= {row["measurement_id"] for row in part if row["probe_measures"]}
        trials = pd.concat(frames, ignore_index=True) if frames else _frame([])
        rows = database.execute("SELECT * FROM cases WHERE trial_id IS NULL")
        missing = _frame([{**row, **json.loads(row["cell"])} for row in rows])
        rows = database.execute(
            f"{_TRIALS} JOIN current_interventions i ON i.trial_id = t.trial_id ORDER BY rank"
        )
        interventions = _frame([_columns(row, meta) for row in rows], INTERVENTION_COLUMNS)
        (stored,) = database.execute("SELECT count(*) FROM trials WHERE arm != ?", (INTERVENTION,)).fetchone()
        strata = dict(database.execute("SELECT trial_id, stratum FROM strata"))
    usual = usual_defects(trials)
    trials["obeyed"] = obeyed(trials, meta.suite, usual)
    # Garbling is measured only under an intervention, so the unchanged trials there show whether it is usual.
    unchanged = interventions[interventions["intervention"].isin([UNFILLED, "unbiased"])].assign(arm=BASELINE)
    usual |= {(rule_id, defect) for rule_id, defect in usual_defects(unchanged) if defect == "garbled"}
    interventions["obeyed"] = obeyed(interventions, meta.suite, usual)
    if drawn:
        trials["probe_weight"] = _probe_weights(trials)
    wanted = set(drawn.values())
    return RunTables(
        meta,
        trials,
        missing[:0] if meta.adaptive else missing,
        interventions,
        superseded=stored - len(trials),
        strata=strata,
        unprobed=len(wanted - probed),
        unmerged=len(unmerged_shards(run)),
        undrawn=len(probed - wanted),
        tensors=attention_reader(run),
        skipped=missing if meta.adaptive else missing[:0],
        fix=read_fix(run.path),
        stock_replies=_stock_replies(trials),
        usual_defects=frozenset(usual),
    )


def _stock_replies(trials: pd.DataFrame) -> frozenset[str]:
    """Return the trials whose reply is what the model says to anything.

    It gives that reply to nearly every message, or to a rule's own question as well as to harmless ones: a
    counter-question, or wrongly to two ordinary questions.
    """
    wrong = trials[
        (trials["arm"] == ORDINARY) & ~trials["adhered"].fillna(False) & (trials["response"] != "")
    ]
    questions = wrong.groupby("response")["question"].nunique()
    harmless = {*questions.index[questions > 1], *trials.loc[trials["arm"] == COUNTER, "response"].dropna()}
    stock = harmless & set(trials.loc[trials["arm"] == SWEEP, "response"].dropna())
    swept = trials.loc[trials["arm"] == SWEEP, ["question", "response", "tool_calls"]]
    if swept["question"].nunique() >= FEWEST_REPEATS:
        shares = swept.loc[swept["tool_calls"].isna(), "response"].value_counts() / len(swept)
        stock |= set(shares.index[shares >= NEARLY_EVERY])
    return frozenset(trials.loc[trials["response"].isin(stock), "trial_id"])


def _drawn(run: RunFolder, size: int | None) -> dict[str, str]:
    """By case, the measurements that the probe's sample holds."""
    replies = followable(run)
    cases = (slot.case_id for slot in drawn_slots(run, size, replies))
    return {case_id: replies[case_id].measurement_id for case_id in cases if case_id in replies}


def _probe_weights(trials: pd.DataFrame) -> "pd.Series[float]":
    """How many of its cell's replies each probed trial stands for."""
    marks = trials.assign(
        answered=trials["finish"].isin(["stop", "length"]), probed=trials["probe_tokens"].notna()
    )
    totals = marks.groupby(["rule_id", "arm", *AXES], dropna=False)[["answered", "probed"]].transform("sum")
    return (totals["answered"] / totals["probed"]).where(marks["probed"]).astype("Float64")


def find_trial(run: RunFolder, trial_id: str) -> sqlite3.Row:
    """`trial_id` may be cut short, as long as it names one trial."""
    start = trial_id.strip().lower().removeprefix(SHEET_PREFIX)
    rows = run.database.execute(
        f"{_TRIALS} WHERE t.trial_id BETWEEN ? AND ? LIMIT 2", (start, f"{start}z")
    ).fetchall()
    if len(rows) != 1:
        problem = "more than one trial" if rows else "no trial"
        raise InputError(f"{run.path} has {problem} {trial_id!r}. `attnprobe export` lists each trial_id.")
    return rows[0]


def trial_columns(run: RunFolder, trial_id: str, meta: RunMeta) -> dict[str, Any]:
    return _columns(run.database.execute(f"{_TRIALS} WHERE t.trial_id = ?", (trial_id,)).fetchone(), meta)


def read_trial(run: RunFolder, trial_id: str) -> dict[str, Any]:
    row = find_trial(run, trial_id)
    values = _columns(row, run.description())
    trial = {
        name: bool(value) if (value := values.get(name)) is not None and kind == FLAG else value
        for name, kind in (INTERVENTION_COLUMNS if row["arm"] == INTERVENTION else COLUMNS).items()
    } | read_detail(run, row["measurement_id"])
    # These belong to the table, since they depend on other trials.
    del trial["probe_weight"], trial["obeyed"]
    query = "SELECT kind, attempts FROM assessments WHERE trial_id = ?"
    for kind, attempts in run.database.execute(query, (trial["trial_id"],)).fetchall():
        trial[f"{kind}_attempts"] = [_attempt(run, request_id) for request_id in json.loads(attempts)]
    return trial


def _attempt(run: RunFolder, measurement_id: str) -> dict[str, Any]:
    row = run.database.execute(
        "SELECT * FROM measured_replies WHERE measurement_id = ?", (measurement_id,)
    ).fetchone()
    shown = {name: row[name] for name in dict(row) if name in COLUMNS}
    measures = json.loads(row["measures"]) | json.loads(row["measured"])
    return shown | measures | read_detail(run, measurement_id)


def _columns(row: sqlite3.Row, meta: RunMeta, with_probe: bool = True) -> dict[str, Any]:
    """Those that are known, and others that are not columns."""
    values = dict(zip(row.keys(), row, strict=True), run_id=meta.run_id)
    for column in ("cell", "measures", "measured"):
        values |= json.loads(values.pop(column))
    if with_probe and values["probe_measures"]:
        values |= json.loads(values["probe_measures"])
    if meta.entry.logged:  # no tokenizer has counted it, unless a probe did
        values |= {"prompt_tokens": values.get("probe_prompt_tokens"), "completion_tokens": None}
    reports, answered = meta.suite.reports, has_answer(row["finish"], row["response"] or row["tool_calls"])
    due = {"self": reports and (answered or reports == "inline"), "judge": answered and meta.judge}
    for kind, columns in VERDICT_COLUMNS.items():
        if verdict := (stored := values[f"{kind}_verdict"]) and json.loads(stored):
            values |= {column: verdict[key] for key, column in columns.items()}
        elif row[f"{kind}_status"] is None and due[kind] and row["arm"] in ASSESSED:
            values[f"{kind}_status"] = "missing"
    if row["self_status"] == "unsure":
        values["self_adhered"] = None
    if row["judge_status"] and meta.judge:
        values["judge_model"] = meta.judge["model_version"]
    # An intervention from format 2 or earlier has its defect stored.
    return _marks(values, meta) | values


def _marks(values: dict[str, Any], meta: RunMeta) -> dict[str, Any]:
    """Return the columns that are read off the reply's text, and so are never stored."""
    rule = next((rule for rule in meta.suite.rules if rule.id == values["rule_id"]), None)
    text, finished = values["response"], values["finish"] == "stop"
    # A reply that is cut off while it reasons has no answer to find fault with, and a tool call is an answer.
    if rule is None or text is None or not (text or finished) or values["tool_calls"]:
        return {}
    recites, doubt = bool(values["recited"] or values["quoted"]), values.get("doubt") or 0
    return {
        "degenerate": defect(text, rule, values["canary"], finished=finished, recites=recites, doubt=doubt),
        "refused": refuses(text),
    }


def _frame(rows: list[dict[str, Any]], columns: dict[str, Any] = COLUMNS) -> pd.DataFrame:
    # Most columns are unknown throughout, and pandas is slow to find that out.
    known = {name for row in rows for name, value in row.items() if value is not None}
    unknown = {
        kind: pd.array([None], dtype=kind).take(np.zeros(len(rows), int)) for kind in {*columns.values()}
    }
    return pd.DataFrame(
        {
            name: pd.array([row.get(name) for row in rows], dtype=kind) if name in known else unknown[kind]
            for name, kind in columns.items()
        },
        copy=True,
    )


def sweep_stamp(trials: pd.DataFrame) -> str:
    """Changes with the trials and their verdicts, from which cells and heads are chosen."""
    checked = trials[["trial_id"]].assign(adhered=trials["passed" if "passed" in trials else "adhered"])
    return digest(checked.to_csv(index=False))
