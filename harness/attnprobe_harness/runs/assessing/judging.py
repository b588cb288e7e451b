"""Has another model judge a run's stored replies. It never sees the prompt or the self-report."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from functools import partial

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.errors import RunStopped
from attnprobe_harness.hashing import digest
from attnprobe_harness.prompts.prompt import plain_prompt
from attnprobe_harness.runs.assessing.inquiry import Assessment, Inquiry
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.dispatch import Dispatcher, Job
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.runs.reading import Reader
from attnprobe_harness.runs.verdicts import judge_recipe, rescore
from attnprobe_harness.scoring.assessment import JUDGE_INSTRUCTIONS, JudgeAnswer, judge_messages
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.spec.check import CANARY
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.interventions import ARM
from attnprobe_harness.store.replies import RETRIED, has_answer

JUDGE_TOKENS = 256
ATTEMPTS = 3  # all greedy, so that a verdict never depends on a draw


def judge_run(run: RunFolder, scorer: Scorer, judge: Target, budget: Budget, progress: Progress) -> None:
    # A local engine would only repeat itself.
    attempts = ATTEMPTS if judge.entry.served else 1
    inquiry = Inquiry(judge, JudgeAnswer, judge.entry.max_tokens or JUDGE_TOKENS, 0, attempts)
    fingerprint = digest(inquiry.recipe, judge.tokenizer.fingerprint, JUDGE_INSTRUCTIONS)
    described = {"name": judge.name, "model_version": judge.version, "entry": judge.entry.as_data()}
    # An earlier judge's verdicts stand until this one gives a verdict of its own.
    waiting: list[tuple[sqlite3.Row, Assessment]] | None = []

    def take_over() -> None:
        nonlocal waiting
        run.set_meta({"judge": {**described, "fingerprint": fingerprint}})
        rescore(run, scorer)
        for trial, assessment in waiting or ():
            save(trial, assessment)
        waiting = None

    if run.meta().get("judge", {}).get("fingerprint", fingerprint) == fingerprint:
        with run.database:
            take_over()
    rows = run.database.execute(
        "SELECT t.*, finish, response, a.status AS judged FROM current_trials c JOIN trials t USING (trial_id) "
        "JOIN replies USING (request_id) LEFT JOIN assessments a ON a.trial_id = c.trial_id AND kind = 'judge' "
        "WHERE t.arm != 'recall' ORDER BY t.rule_id, t.canary"
    )
    rules = {rule.id: rule for rule in scorer.suite.rules}
    # An intervention is judged only where its check needs it.
    due = (row for row in rows if row["arm"] != ARM or rules[row["rule_id"]].rubric)
    answered = [row for row in due if has_answer(row["finish"], row["response"])]
    pending = [row for row in answered if waiting is not None or row["judged"] in (None, *RETRIED)]
    progress.begin("judged", len(answered) - len(pending), len(pending), len(pending))

    def save(trial: sqlite3.Row, assessment: Assessment) -> None:
        assessment.save(run, trial["trial_id"], "judge", judge_recipe(fingerprint, rules[trial["rule_id"]]))
        rescore(run, scorer, trial["trial_id"])

    def record(trial: sqlite3.Row, assessment: Assessment) -> None:
        if waiting is None:
            save(trial, assessment)
        else:
            waiting.append((trial, assessment))
            if assessment.status == "ok":
                take_over()
        progress.advance()

    def jobs() -> Iterator[Job]:
        for trial in pending:
            rule, canary = rules[trial["rule_id"]], trial["canary"]
            messages = judge_messages(
                judge.tokenizer,
                rule.wording.replace(CANARY, canary),
                rule.rubric and rule.rubric.replace(CANARY, canary),
                canary if CANARY in rule.wording + scorer.suite.system_prompt else None,
                trial["question"],
                trial["response"],
                cut=trial["finish"] == "length",
            )
            with run.database:
                asked = inquiry.ask(plain_prompt(judge.tokenizer, messages), partial(record, trial))
            yield from asked

    Dispatcher(run, judge, budget, Reader(judge.entry)).run(jobs())
    if waiting:
        raise RunStopped(
            f"{judge.name} gave no verdict ({waiting[0][1].status}), so the earlier judge's stand."
        )
