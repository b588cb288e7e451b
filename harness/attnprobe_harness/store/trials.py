"""The tables of cases and of trials: what the suite asks for, and each verdict."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.scoring.score import Score, Scorer
from attnprobe_harness.store.folder import FORMAT_VERSION, RunFolder
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.store.replies import RETRIED, StoredReply, has_reasoning, history_of, now
from attnprobe_harness.store.verdicts import rescore
from attnprobe_harness.trials.case import Case


def adopt_suite(
    run: RunFolder, meta: RunMeta, cases: Sequence[Case], scorer: Scorer, self_report_recipe: str
) -> None:
    """Makes the cases the run's current ones, and scores their stored trials again."""
    for folder in (run, *run.bases):
        refuse_another_model(folder, meta.entry.as_data())
    rows = run.database.execute("SELECT case_id, recipe, trial_id FROM cases")
    stored = {(case_id, recipe): trial_id for case_id, recipe, trial_id in rows}
    recipes = [(case.id, case.context.config_hash) for case in cases]
    with run.database as database:
        database.execute("DELETE FROM cases")
        for case, key in zip(cases, recipes, strict=True):
            run.insert("cases", {**case.columns(), "recipe": key[1], "trial_id": stored.get(key)})
        # A payload's type can be edited with no new reply.
        database.execute("UPDATE trials SET cell = c.cell FROM cases c WHERE c.trial_id = trials.trial_id")
        run.set_meta(format_version=FORMAT_VERSION, described=now(), cases=digest(recipes))
        run.set_meta(**meta.of_the_sweep())
        database.execute("DELETE FROM assessments WHERE kind = 'self' AND recipe != ?", (self_report_recipe,))
        rescore(run, scorer)


def add_cases(run: RunFolder, cases: Iterable[Case]) -> None:
    with run.database:
        for case in cases:
            run.insert("cases", {**case.columns(), "recipe": case.context.config_hash}, keep=True)


def case_scores(run: RunFolder) -> dict[str, Score]:
    """Of each case that has a trial."""
    rows = run.database.execute("SELECT c.case_id, status, adhered FROM cases c JOIN trials USING (trial_id)")
    return {case: Score(status, None if kept is None else bool(kept)) for case, status, kept in rows}


def add_trial(run: RunFolder, scorer: Scorer, case: Case, reply: StoredReply) -> str:
    """Call it inside a transaction."""
    trial_id, context = digest(reply.measurement_id, case.id), case.context
    question, history = case.last_message, partial(history_of, run, reply.measurement_id)
    query = "SELECT json_extract(verdict, '$.adhered') FROM assessments WHERE trial_id = ? AND kind = 'judge'"
    (judged,) = run.database.execute(query, (trial_id,)).fetchone() or (None,)
    score = scorer(
        context.rule.id,
        case.arm,
        context.canary,
        question,
        reply.finish,
        reply.response or "",
        judged,
        reply.tool_calls,
        history,
        has_reasoning(run, reply.measurement_id),
    )
    ids = {"trial_id": trial_id, "measurement_id": reply.measurement_id}
    asked = {"question": question, "canary": context.canary, "prompt_version": context.prompt_version}
    run.insert("trials", {**case.columns(), **ids, **asked, **score.columns(), "scored": now()})
    run.database.execute("UPDATE cases SET trial_id = ? WHERE case_id = ?", (trial_id, case.id))
    return trial_id


def refuse_another_model(run: RunFolder, entry: dict[str, Any]) -> None:
    held = run.meta().get("entry")
    in_use = run.database.execute(f"SELECT 1 FROM replies WHERE finish NOT IN {RETRIED}").fetchone()
    if held and in_use and (held["backend"], held["model"]) != (entry["backend"], entry["model"]):
        raise InputError(
            f"{run.path} holds trials of {held['model']} ({held['backend']}), and a run holds one model. "
            f"Give {entry['model']} ({entry['backend']}) another folder."
        )


def holds_model(run: RunFolder, model: tuple[str, str]) -> bool:
    """`model` is a backend and a model's name. A folder with no run in it yet may hold any."""
    held = run.meta().get("entry")
    return not held or (held["backend"], held["model"]) == model


def is_current(run: RunFolder, trial_id: str) -> bool:
    return run.database.execute("SELECT 1 FROM cases WHERE trial_id = ?", (trial_id,)).fetchone() is not None
