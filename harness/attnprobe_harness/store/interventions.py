"""Stores what `explain` has planned for each rule, and the trials that come of it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.meta import ExplainMeta
from attnprobe_harness.store.replies import StoredReply, has_reasoning, history_of, now
from attnprobe_harness.trials.arms.core import INTERVENTION
from attnprobe_harness.trials.cell import AXES

Row = Mapping[str, Any]  # a trial, with the export columns
PLACE = (*AXES, "repeat", "sample", "payload_type", "payload_hash", "conversation_id", "turn", "step")
UNFILLED = "baseline"  # the name of the trial that repeats one with no filler, and changes nothing


def adopt_design(run: RunFolder, rule_id: str, design: ExplainMeta, planned: Iterable[Row]) -> None:
    """Replaces the rule's earlier plan, whose trials stay stored. Call it inside a transaction."""
    run.database.execute("DELETE FROM interventions WHERE rule_id = ? AND experiment IS NULL", (rule_id,))
    add_planned(run, planned)
    run.set_meta(explain={**run.meta().get("explain", {}), rule_id: design})


def add_planned(run: RunFolder, planned: Iterable[Row]) -> None:
    for row in planned:
        run.insert("interventions", dict(row), keep=True)


def adopt_newer_designs(run: RunFolder, source: RunFolder) -> None:
    add_planned(
        run, source.database.execute("SELECT * FROM interventions WHERE experiment IS NOT NULL").fetchall()
    )
    ours = run.meta().get("explain", {})
    for rule_id, design in source.meta().get("explain", {}).items():
        if rule_id not in ours or design["described"] > ours[rule_id]["described"]:
            planned = source.database.execute(
                "SELECT * FROM interventions WHERE rule_id = ? AND experiment IS NULL ORDER BY rowid",
                (rule_id,),
            )
            adopt_design(run, rule_id, design, planned)


def finished_interventions(run: RunFolder) -> set[str]:
    query = "SELECT trial_id FROM trials WHERE arm = ?"
    return {row[0] for folder in (run, *run.bases) for row in folder.database.execute(query, (INTERVENTION,))}


def add_intervention(run: RunFolder, scorer: Scorer, columns: Row, prompted: Row, reply: StoredReply) -> None:
    """`prompted` is the sweep's trial whose prompt was used. `columns` has the ids, and says what was done."""
    ids = {name: columns[name] for name in ("trial_id", "case_id")}
    cell = {name: prompted[name] for name in PLACE} | {k: v for k, v in columns.items() if k not in ids}
    asked = {name: prompted[name] for name in ("rule_id", "question", "canary", "prompt_version")}
    replied = reply.finish, reply.response or "", None, reply.tool_calls
    stored = partial(history_of, run, reply.measurement_id), has_reasoning(run, reply.measurement_id)
    score = scorer(asked["rule_id"], INTERVENTION, asked["canary"], asked["question"], *replied, *stored)
    row = {**ids, **asked, **asdict(score), "measurement_id": reply.measurement_id, "arm": INTERVENTION}
    run.insert("trials", {**row, "cell": json.dumps(cell), "scored": now()})
