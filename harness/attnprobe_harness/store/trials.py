"""Records a plan and its trials in a run folder."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.prompts.canary import canary
from attnprobe_harness.runs.planning.plan import Plan
from attnprobe_harness.runs.verdicts import rescore
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.spec.check import CANARY
from attnprobe_harness.store.folder import FORMAT_VERSION, RunFolder
from attnprobe_harness.store.replies import RETRIED, Stored, now
from attnprobe_harness.trials.case import Case


class Store:
    def __init__(self, run: RunFolder, plan: Plan, scorer: Scorer) -> None:
        self._run = run
        self._database = run.database
        self._plan = plan
        self._scorer = scorer

    def adopt_plan(self, self_report_recipe: str = "") -> dict[str, str]:
        """Makes the plan the run's current one, and rescores. Returns the status of each case with a trial."""
        for folder in (self._run, *self._run.bases):
            refuse_another_model(folder, self._plan.target.entry.as_data())
        rows = self._database.execute("SELECT case_id, recipe, trial_id FROM cases")
        stored = {(case_id, recipe): trial_id for case_id, recipe, trial_id in rows}
        with self._database:
            self._database.execute("DELETE FROM cases")
            for case in self._plan.cases:
                trial_id = stored.get((case.id, case.recipe))
                self._run.insert("cases", {**case.columns(), "recipe": case.recipe, "trial_id": trial_id})
            # A payload's type can be edited with no new reply.
            self._database.execute(
                "UPDATE trials SET cell = c.cell FROM cases c WHERE c.trial_id = trials.trial_id"
            )
            self._run.set_meta(self._description())
            self._database.execute(
                "DELETE FROM assessments WHERE kind = 'self' AND recipe != ?", (self_report_recipe,)
            )
            rescore(self._run, self._scorer)
        return dict(
            self._database.execute("SELECT c.case_id, status FROM cases c JOIN trials USING (trial_id)")
        )

    def add_trial(self, case: Case, reply: Stored) -> str:
        """Call it inside a transaction."""
        trial_id, rule = digest(reply.request_id, case.id), case.cell.rule
        code = canary(self._plan.suite.seed, case.repeat)
        question = case.question.replace(CANARY, code)
        query = (
            "SELECT json_extract(verdict, '$.adhered') FROM assessments WHERE trial_id = ? AND kind = 'judge'"
        )
        (judged,) = self._database.execute(query, (trial_id,)).fetchone() or (None,)
        row = {
            **case.columns(),
            **asdict(
                self._scorer(rule.id, case.arm, code, question, reply.finish, reply.response or "", judged)
            ),
            "trial_id": trial_id,
            "request_id": reply.request_id,
            "question": question,
            "canary": code,
            "prompt_version": self._plan.prompt_version(rule),
            "scored": now(),
        }
        self._run.insert("trials", row)
        self._database.execute("UPDATE cases SET trial_id = ? WHERE case_id = ?", (trial_id, case.id))
        return trial_id

    def _description(self) -> dict[str, object]:
        plan, target = self._plan, self._plan.target
        role = plan.suite.filler_role
        return {
            "format_version": FORMAT_VERSION,
            "described": now(),
            "suite": plan.suite.as_data(),
            "cases": digest([(case.id, case.recipe) for case in plan.cases]),
            **describe_model(target),
            "role": "user" if role == "system" and not target.tokenizer.has_system_role else role,
            "depth_unit": plan.suite.depths[0].unit,
            "lengths": plan.lengths,
            "fillers": plan.fillers,
            "depths": [depth and depth.value for depth in plan.depths],
        }


def refuse_another_model(run: RunFolder, entry: dict[str, Any]) -> None:
    held = run.meta().get("entry")
    in_use = run.database.execute(f"SELECT 1 FROM replies WHERE finish NOT IN {RETRIED}").fetchone()
    if held and in_use and (held["backend"], held["model"]) != (entry["backend"], entry["model"]):
        raise InputError(
            f"{run.path} holds trials of {held['model']} ({held['backend']}), and a run holds one model. "
            f"Give {entry['model']} ({entry['backend']}) another folder."
        )


def describe_model(target: Target) -> dict[str, Any]:
    return {
        "model": target.name,
        "entry": target.entry.as_data(),
        "model_version": target.version,
        "weights": target.weights,
        "window": target.window,
        "tokenizer": target.tokenizer.name,
        "tokenizer_fingerprint": target.tokenizer.fingerprint,
        "vocabulary": target.tokenizer.vocabulary,
        "template_counted": target.tokenizer.exact,
        "provenance": dict(target.provenance),
    }
