"""Asks the swept model whether it followed the rule: in a second turn, or in a prompt of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from attnprobe_harness.hashing import digest
from attnprobe_harness.prompts.prompt import Prompt, plain_prompt
from attnprobe_harness.runs.assessing.inquiry import Assessment, Inquiry
from attnprobe_harness.runs.dispatch import Job
from attnprobe_harness.runs.planning.plan import Plan
from attnprobe_harness.runs.planning.requests import with_placers
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.scoring.assessment import excerpt_is_in, is_unsure
from attnprobe_harness.spec.self_report import DEFAULT_CONSTRAINTS, OUTPUT_SCHEMA, SelfAnswer, SelfReport
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import RETRIED, Stored, has_answer
from attnprobe_harness.trials.case import Case, Context

EMPTY_ANSWER = "(no answer)"  # some APIs refuse an empty turn


class SelfReporter:
    def __init__(self, run: RunFolder, plan: Plan, settings: SelfReport) -> None:
        self._run, self._plan, self.inline = run, plan, settings.mode == "inline"
        self._inquiry = Inquiry(
            plan.target, SelfAnswer, plan.self_report_tokens, settings.temperature, settings.attempts
        )
        wording = (plan.suite.self_report_template, OUTPUT_SCHEMA, DEFAULT_CONSTRAINTS, settings.constraints)
        self.recipe = digest(self._inquiry.recipe, settings.mode, wording)

    def pending(self) -> dict[str, str]:
        """The trials that still lack one, by their case's id."""
        rows = self._run.database.execute(
            "SELECT c.case_id, c.trial_id, finish, response FROM cases c JOIN trials USING (trial_id) "
            "JOIN replies USING (request_id) LEFT JOIN assessments a ON a.trial_id = c.trial_id AND kind = 'self' "
            f"WHERE c.arm != 'recall' AND coalesce(a.status, 'error') IN {RETRIED}"
        )
        return {case: trial for case, trial, *reply in rows if self.inline or has_answer(*reply)}

    def follow_up(
        self, case: Case, trial_id: str, prompt: Prompt, reply: Stored, done: Callable[[], None]
    ) -> list[Job]:
        tokenizer = self._plan.target.tokenizer
        messages = [
            *prompt.messages,
            {"role": "assistant", "content": tokenizer.defuse(reply.response or EMPTY_ANSWER)},
            {"role": "user", "content": self._plan.scene(case.cell, case.repeat).follow_up()},
        ]
        record = partial(self._record, [trial_id], reply.response, done)
        return self._inquiry.ask(plain_prompt(tokenizer, messages, after=prompt), record)

    def inline_jobs(self, planned: list[Context], progress: Progress) -> Iterator[Job]:
        """One prompt a context, since it holds no question. All of that context's trials share its answer."""
        plan, pending = self._plan, self.pending()
        contexts = [c for c in planned if any(case.id in pending for case in c.cases)]
        progress.begin("self-reports", len(planned) - len(contexts), len(contexts), len(contexts))
        for context, placer in with_placers(plan, contexts):
            cell, frame = context.cell, plan.frame(context.cell, context.repeat, inline=True)
            (prompt,) = (
                placer.place(frame, cell.length, cell.depth, [""])
                if cell.length
                else frame.without_filler([""])
            )
            trials = [pending[case.id] for case in context.cases if case.id in pending]
            yield from self._inquiry.ask(prompt, partial(self._record, trials, None, progress.advance))

    def _record(
        self, trial_ids: list[str], response: str | None, done: Callable[[], None], assessment: Assessment
    ) -> None:
        if (report := assessment.verdict) is not None:
            found = None if response is None else excerpt_is_in(report["evidence_from_response"], response)
            status = "unsure" if is_unsure(report) else "ok"
            assessment = replace(assessment, status=status, verdict={**report, "evidence_found": found})
        for trial_id in trial_ids:
            assessment.save(self._run, trial_id, "self", self.recipe)
        done()
