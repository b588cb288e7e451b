"""Has another model judge a run's stored replies. It never sees the filler or the self-report."""

import json
from collections.abc import Iterator
from contextlib import closing
from functools import partial

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.checks.kind import CANARY
from attnprobe_harness.errors import InputError, RunStopped
from attnprobe_harness.hashing import digest
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.prompts.prompt import plain_prompt
from attnprobe_harness.runs.assessing.inquiry import Inquiry
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.dispatch import Dispatcher, Job
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.scoring.assessment import JUDGE_INSTRUCTIONS, JudgeAnswer, judge_messages
from attnprobe_harness.scoring.reading import Reader
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.spec.suite import Rule, Suite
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
        recipe = judge_recipe(fingerprint, rules[trial["rule_id"]], scorer.suite)
        assessment.save(run, trial["trial_id"], "judge", recipe)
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
                more=_beside_the_reply(run, trial, scorer.suite),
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


def fixed_judge_tokens(suite: Suite, rule: Rule, judge: Target) -> int:
    """Count the tokens of a judge's prompt for the rule, without the reply and any conversation."""
    system = {"system_prompt": suite.system_prompt} if suite.system_prompt else {}
    question = max(rule.questions, key=len, default="")
    messages = judge_messages(judge.tokenizer, rule.wording, rule.rubric, None, question, "", False, system)
    return len(plain_prompt(judge.tokenizer, messages))


def require_room_to_judge(suite: Suite, judge: Target) -> None:
    """Refuse a judge whose window no trial of some rule could fit, before any reply is paid for."""
    for rule in suite.rules:
        needed = fixed_judge_tokens(suite, rule, judge) + (judge.entry.max_tokens or JUDGE_TOKENS)
        if needed > judge.window:
            raise InputError(
                f"To judge {rule.id} takes over {needed:,} tokens with the system prompt, and {judge.name} has a "
                f"window of {judge.window:,}. Use a judge with a larger window."
            )


def _beside_the_reply(run: RunFolder, trial: Row, suite: Suite) -> dict[str, object]:
    if suite.conversations:
        system, history = _split_system(history_of(run, trial["measurement_id"]), trial["question"])
    else:
        # The stored system message may hold the filler too.
        system, history = suite.system_prompt.replace(CANARY, trial["canary"]), None
    calls = json.loads(trial["tool_calls"]) if trial["tool_calls"] else None
    shown = {"system_prompt": system or None, "history": history, "tool_calls": calls}
    return {name: value for name, value in shown.items() if value is not None}


def _split_system(messages: list[Message], question: str) -> tuple[str, list[Message]]:
    """Return a prompt's system prompt, and the messages between that and the question."""
    if messages and messages[0]["role"] == "system":
        return messages[0]["content"], messages[1:-1]
    # A template with no system role puts it in the first message, which the history holds after turn 1.
    if len(messages) == 1 and messages[0]["content"].endswith(question):
        return messages[0]["content"].removesuffix(question).strip(), []
    return "", messages[:-1]
