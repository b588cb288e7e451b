"""Has another model judge a run's stored replies. It never sees the prompt or the self-report."""

import json
from collections.abc import Iterator
from contextlib import closing
from functools import partial

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.checks.kind import CANARY
from attnprobe_harness.errors import RunStopped
from attnprobe_harness.hashing import digest
from attnprobe_harness.prompts.prompt import plain_prompt
from attnprobe_harness.runs.assessing.inquiry import Inquiry
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.dispatch import Dispatcher, Job
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.scoring.assessment import JUDGE_INSTRUCTIONS, JudgeAnswer, judge_messages
from attnprobe_harness.scoring.reading import Reader
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.store.assessments import Assessment, with_assessments
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.interventions import Row
from attnprobe_harness.store.meta import JudgeMeta
from attnprobe_harness.store.replies import has_answer, history_of
from attnprobe_harness.store.verdicts import judge_recipe, rescore
from attnprobe_harness.trials.arms import ASSESSED
from attnprobe_harness.trials.arms.core import INTERVENTION

JUDGE_TOKENS = 256
ATTEMPTS = 3  # all greedy, so that a verdict never depends on a draw


def judge_run(run: RunFolder, scorer: Scorer, judge: Target, budget: Budget, progress: Progress) -> None:
    # A local engine would only repeat itself.
    attempts = ATTEMPTS if judge.entry.served else 1
    inquiry = Inquiry(judge, JudgeAnswer, judge.entry.max_tokens or JUDGE_TOKENS, 0, attempts)
    fingerprint = digest(inquiry.recipe, judge.tokenizer.fingerprint, JUDGE_INSTRUCTIONS)
    described = JudgeMeta(
        name=judge.name, model_version=judge.version, entry=judge.entry.as_data(), fingerprint=fingerprint
    )
    # An earlier judge's verdicts stand until this one gives a verdict of its own.
    waiting: list[tuple[Row, Assessment]] | None = []

    def take_over() -> None:
        nonlocal waiting
        run.set_meta(judge=described)
        rescore(run, scorer)
        for trial, assessment in waiting or ():
            save(trial, assessment)
        waiting = None

    if (run.description().judge or described)["fingerprint"] == fingerprint:
        with run.transaction():
            take_over()
    rules = {rule.id: rule for rule in scorer.suite.rules}
    # An intervention is judged only where its check needs it.
    arms = {name: [*ASSESSED, INTERVENTION] if rule.rubric else ASSESSED for name, rule in rules.items()}
    due = (row for row in with_assessments(run, "judge") if row["arm"] in arms[row["rule_id"]])
    answered = [row for row in due if has_answer(row["finish"], row["response"] or row["tool_calls"])]
    pending = [row for row in answered if waiting is not None or row["owed"]]
    progress.begin("judged", len(answered) - len(pending), len(pending), len(pending))

    def save(trial: Row, assessment: Assessment) -> None:
        assessment.save(run, trial["trial_id"], "judge", judge_recipe(fingerprint, rules[trial["rule_id"]]))
        rescore(run, scorer, trial["trial_id"])

    def record(trial: Row, assessment: Assessment) -> None:
        if waiting is None:
            save(trial, assessment)
        else:
            waiting.append((trial, assessment))
            if assessment.status == "ok":
                take_over()
        progress.advance()

    def jobs() -> Iterator[list[Job]]:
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
                more=_beside_the_reply(run, trial, bool(scorer.suite.conversations)),
            )
            with run.transaction():
                asked = inquiry.ask(plain_prompt(judge.tokenizer, messages), partial(record, trial))
            yield asked

    with closing(judge.backend):
        Dispatcher(run, judge, budget, Reader(judge.entry)).run(jobs())
    if waiting:
        raise RunStopped(
            f"{judge.name} gave no verdict ({waiting[0][1].status}), so the earlier judge's stand."
        )


def _beside_the_reply(run: RunFolder, trial: Row, with_history: bool) -> dict[str, object]:
    """The judge is told the rule, so the history is without the system prompt."""
    more: dict[str, object] = {}
    if with_history:
        messages = history_of(run, trial["measurement_id"])[:-1]
        more["history"] = [
            message for at, message in enumerate(messages) if at or message["role"] != "system"
        ]
    return more | ({"tool_calls": json.loads(trial["tool_calls"])} if trial["tool_calls"] else {})
