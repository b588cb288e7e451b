"""Writes to a run folder. Each call is one transaction, so a kill at any moment leaves it whole."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from datetime import UTC, datetime

from safetensors.numpy import save

from harness.backends.protocol import Reply
from harness.errors import InputError
from harness.hashing import digest
from harness.prompts.canary import canary
from harness.runs import chunks
from harness.runs.cases import Case
from harness.runs.folder import FORMAT_VERSION, RunFolder
from harness.runs.plan import Plan
from harness.scoring.reasoning import split_reasoning
from harness.scoring.score import Scorer
from harness.spec.check import CANARY


def insert(database: sqlite3.Connection, table: str, row: Mapping[str, object]) -> None:
    names, marks = ", ".join(row), ", ".join("?" * len(row))
    database.execute(f"INSERT OR REPLACE INTO {table} ({names}) VALUES ({marks})", tuple(row.values()))


def rescore(database: sqlite3.Connection, scorer: Scorer) -> None:
    rows = database.execute(
        "SELECT t.trial_id, t.rule_id, t.arm, t.canary, t.question, r.finish, r.response "
        "FROM cases JOIN trials t USING (trial_id) JOIN replies r USING (request_id)"
    ).fetchall()
    database.executemany(
        "UPDATE trials SET status = :status, adhered = :adhered, recited = :recited WHERE trial_id = :trial_id",
        [{**asdict(scorer(*row[1:])), "trial_id": row[0]} for row in rows],
    )


class Store:
    def __init__(self, run: RunFolder, plan: Plan, scorer: Scorer) -> None:
        self._run = run
        self._database = run.database
        self._plan = plan
        self._scorer = scorer

    def adopt_plan(self) -> set[str]:
        """Makes the plan the run's current one and rescores what still answers it. Returns those cases' ids."""
        self._refuse_another_model()
        rows = self._database.execute(
            "SELECT c.case_id, c.recipe, trial_id FROM cases c JOIN trials USING (trial_id) WHERE status != 'error'"
        )
        answered = {(case_id, recipe): trial_id for case_id, recipe, trial_id in rows}
        done = set()
        with self._database:
            self._database.execute("DELETE FROM cases")
            for case in self._plan.cases:
                trial_id = answered.get((case.id, case.recipe))
                insert(
                    self._database, "cases", {**case.columns(), "recipe": case.recipe, "trial_id": trial_id}
                )
                if trial_id:
                    done.add(case.id)
            for key, value in self._description().items():
                insert(self._database, "meta", {"key": key, "value": json.dumps(value)})
            rescore(self._database, self._scorer)
        return done

    def has_reply(self, request_id: str) -> bool:
        query = "SELECT 1 FROM replies WHERE request_id = ? AND finish != 'error'"
        return self._database.execute(query, (request_id,)).fetchone() is not None

    def add_reply(self, reply: Reply, cases: Iterable[Case]) -> None:
        if reply.attention is not None:
            # On disk before the row that vouches for it.
            file = self._run.attention_file(reply.request.id)
            file.parent.mkdir(exist_ok=True)
            with file.open("wb") as output:
                output.write(save(reply.attention.tensors()))
                output.flush()
                os.fsync(output.fileno())
        with self._database:
            insert(self._database, "replies", self._reply_row(reply))
            try:
                self._insert_trials(reply.request.id, cases)
            except InputError:
                self._database.commit()  # a user's check failed, which is no reason to lose the reply
                raise

    def reuse_reply(self, request_id: str, case: Case) -> None:
        with self._database:
            self._insert_trials(request_id, [case])

    def _insert_trials(self, request_id: str, cases: Iterable[Case]) -> None:
        query = "SELECT finish, response FROM replies WHERE request_id = ?"
        finish, response = self._database.execute(query, (request_id,)).fetchone()
        for case in cases:
            trial_id, rule = digest(request_id, case.id), case.cell.rule
            code = canary(self._plan.suite.seed, case.repeat)
            question = case.question.replace(CANARY, code)
            row = {
                **case.columns(),
                **asdict(self._scorer(rule.id, case.arm, code, question, finish, response)),
                "trial_id": trial_id,
                "request_id": request_id,
                "question": question,
                "canary": code,
                "prompt_version": self._plan.prompt_version(rule),
            }
            insert(self._database, "trials", row)
            self._database.execute("UPDATE cases SET trial_id = ? WHERE case_id = ?", (trial_id, case.id))

    def _reply_row(self, reply: Reply) -> dict[str, object]:
        request, prompt = reply.request, reply.request.prompt
        reasoning, response = split_reasoning(reply.text, prompt.ending)
        detail = {
            "messages": [
                {**message, "content": chunks.put(self._database, message["content"].encode())}
                for message in prompt.messages
            ],
            "spans": prompt.spans,
            "max_tokens": request.max_tokens,
            "sampling": request.sampling.as_data(),
            "stop": request.stop,
            "seed": request.seed,
            "raw_reply": reply.text,
        }
        if reply.token_ids is not None:
            parts = (ids.astype("<i4").tobytes() for ids in (prompt.context, prompt.tail))
            detail["token_ids"] = [chunk for part in parts for chunk in chunks.put(self._database, part)]
            detail["reply_token_ids"] = reply.token_ids
        return {
            "request_id": request.id,
            "timestamp": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "model_version": self._plan.target.version,
            "finish": reply.finish,
            "response": None if reply.error else response,
            "reasoning": reasoning or None,
            "error": reply.error,
            "position": prompt.position,
            "prompt_tokens": len(prompt),
            "completion_tokens": reply.completion_tokens,
            "latency_s": reply.latency_s,
            "attention": json.dumps(reply.attention.summary() if reply.attention else {}),
            "detail": json.dumps(detail, separators=(",", ":")),
        }

    def _refuse_another_model(self) -> None:
        held, entry = self._run.meta().get("entry"), self._plan.target.entry
        in_use = self._database.execute("SELECT 1 FROM replies").fetchone()
        if held and in_use and (held["backend"], held["model"]) != (entry.backend, entry.model):
            raise InputError(
                f"{self._run.path} holds trials of {held['model']} ({held['backend']}), and a run holds one "
                "model. Use another --out folder."
            )

    def _description(self) -> dict[str, object]:
        plan, target = self._plan, self._plan.target
        return {
            "format_version": FORMAT_VERSION,
            "suite": plan.suite.as_data(),
            "model": target.name,
            "entry": target.entry.as_data(),
            "model_version": target.version,
            "window": target.window,
            "tokenizer": target.tokenizer.name,
            "tokenizer_fingerprint": target.tokenizer.fingerprint,
            "role": "system" if target.tokenizer.has_system_role else "user",
            "depth_unit": plan.suite.depths[0].unit,
            "lengths": plan.lengths,
            "depths": [depth.value for depth in plan.suite.depths],
            "provenance": dict(target.provenance),
        }
