"""Asks the swept model whether it followed the rule: in a second turn, or in a prompt of its own."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.self_report import DEFAULT_CONSTRAINTS, OUTPUT_SCHEMA, SelfAnswer
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.source import SelfReportSource
from attnprobe_harness.hashing import digest
from attnprobe_harness.prompts.prompt import Prompt, plain_prompt
from attnprobe_harness.runs.jobs import Job
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.runs.structured_query import StructuredQuery
from attnprobe_harness.scoring.assessment import excerpt_is_in, is_unsure
from attnprobe_harness.store.assessments import Assessment, with_assessments
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import StoredReply, has_answer
from attnprobe_harness.trials.arms import ASSESSED
from attnprobe_harness.trials.case import Case, Context, by_context

EMPTY_ANSWER = "(no answer)"  # some APIs refuse an empty turn


class SelfReporter:
    def __init__(
        self, run: RunFolder, suite: Suite, target: Target, source: SelfReportSource, max_tokens: int
    ) -> None:
        settings = suite.self_report
        assert settings is not None
        self._run, self._tokenizer, self._source = run, target.tokenizer, source
        self._inline = settings.mode == "inline"
        self._inquiry = StructuredQuery(
            target, SelfAnswer, max_tokens, settings.temperature, settings.attempts
        )
        wording = (suite.self_report_template, OUTPUT_SCHEMA, DEFAULT_CONSTRAINTS, settings.constraints)
        self.recipe = digest(self._inquiry.recipe, settings.mode, wording)

    def pending(self) -> dict[str, str]:
        """The trials that still lack one, by their case's id."""
        rows = (row for row in with_assessments(self._run, "self") if row["owed"] and row["arm"] in ASSESSED)
        due = (
            row
            for row in rows
            if self._inline or has_answer(row["finish"], row["response"] or row["tool_calls"])
        )
        return {row["case_id"]: row["trial_id"] for row in due}

    def follow_up(
        self, context: Context, trial_id: str, prompt: Prompt, reply: StoredReply, done: Callable[[], None]
    ) -> list[Job]:
        # As text, since an API wants a result for every real call.
        called = reply.tool_calls and f"(I called these tools: {reply.tool_calls})"
        said = "\n".join(filter(None, [reply.response, called]))
        messages = [
            *prompt.messages,
            {"role": "assistant", "content": self._tokenizer.escape_special_tokens(said or EMPTY_ANSWER)},
            {"role": "user", "content": self._source.follow_up(context, context.repeat)},
        ]
        record = partial(self._record, [trial_id], said, done)
        return self._inquiry.ask(plain_prompt(self._tokenizer, messages, after=prompt), record)

    def inline_jobs(self, cases: list[Case], progress: Progress) -> Iterator[list[Job]]:
        """One prompt a context, since it holds no question. All of that context's trials share its answer."""
        pending = self.pending()
        owed = by_context(case for case in cases if case.id in pending)
        progress.begin("self-reports", len(by_context(cases)) - len(owed), len(owed), len(owed))
        for context, own in owed.items():
            record = partial(self._record, [pending[case.id] for case in own], None, progress.advance)
            yield self._inquiry.ask(self._source.inline_self_report(context), record)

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
