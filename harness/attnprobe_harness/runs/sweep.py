"""The planner of a sweep: it runs the selected cases that the run still lacks, and stores each trial as it ends.

A sweep runs a suite on one model. A case is one question on one context (a prompt up to its question), and a trial is a
case with its scored reply. A self-report asks the model whether it followed the rule. A shard is one process's share of
the cases.
"""

from collections import defaultdict
from collections.abc import Collection, Generator, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from operator import attrgetter

from attnprobe_harness.contexts.requests import build_requests
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.runs.case_selection import CaseSelector
from attnprobe_harness.runs.executor import Batch
from attnprobe_harness.runs.guarded_jobs import trial_job
from attnprobe_harness.runs.jobs import Job, JobBatch
from attnprobe_harness.runs.live_sweep import LiveSweep
from attnprobe_harness.runs.no_answer import NoAnswerGuard
from attnprobe_harness.runs.plan import Plan
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.runs.self_reports import SelfReporter
from attnprobe_harness.scoring.reading import ReplyReader
from attnprobe_harness.scoring.score import Score, Scorer
from attnprobe_harness.store.adaptive_rounds import end_adaptive_round
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import RETRIED_STATUSES, StoredReply
from attnprobe_harness.store.shards import WHOLE_RUN, Shard
from attnprobe_harness.store.tables import OutcomeReader
from attnprobe_harness.store.trials import add_cases, add_trial, case_scores, set_current_suite
from attnprobe_harness.trials.case import Case, by_context, by_prompt


class SweepPlanner:
    """Runs a plan's cases into a run folder, in the rounds that its selector chooses."""

    def __init__(
        self,
        plan: Plan,
        scorer: Scorer,
        run: RunFolder,
        shard: Shard = WHOLE_RUN,
        selector: CaseSelector | None = None,
    ) -> None:
        self._plan = plan
        self._scorer = scorer
        self._run = run
        self._shard = shard
        self._selector = selector or plan.selector()
        self._reader = ReplyReader(plan.target.entry, plan.suite)
        self._reporter: SelfReporter | None = None
        if plan.suite.self_report_mode and (source := plan.source.self_reports()):
            self._reporter = SelfReporter(
                run, plan.suite, plan.target, source, plan.settings.self_report_tokens
            )
        self._follow_up_reporter = self._reporter if plan.suite.self_report_mode == "followup" else None

    def batches(self, progress: Progress) -> Generator[Batch]:
        """Record the plan in the run folder, then yield each round's batches until the selector has no more cases."""
        plan = self._plan
        run = self._run
        cases = self._selector.next_cases(dict)  # The first round is chosen with no outcomes.
        # An adaptive sweep keeps the whole grid, so that what it skips is known, and earlier trials still count.
        known_cases = plan.cases if plan.adaptive else cases
        self_report_hash = self._reporter.config_hash if self._reporter else ""
        set_current_suite(run, plan.description(), known_cases, self._scorer, self_report_hash)
        scores = case_scores(run)
        outcomes = OutcomeReader(run)
        any_answered = any(score.status == "ok" for score in scores.values())
        guard = NoAnswerGuard(plan.settings.max_tokens, any_answered)
        # A logged reply costs nothing to read again, so those are committed together.
        in_one_commit = plan.target.entry.logged
        live = LiveSweep(plan, source, self._scorer, run, guard) if (source := plan.source.live()) else None
        if live and plan.adaptive:
            live.restore(plan.cases)
        with run.transaction() if in_one_commit else nullcontext():
            while cases:
                if live:
                    yield from live.batches(
                        cases_of_shard(cases, self._shard, plan.settings.max_tokens), progress
                    )
                    if plan.adaptive:
                        end_adaptive_round(run, cases)
                else:
                    yield from self._round(
                        replace(run, defers_commits=in_one_commit), cases, scores, guard, progress
                    )
                scores = case_scores(run)
                cases = self._selector.next_cases(outcomes.read)
                add_cases(run, cases)
        if plan.adaptive:
            with run.transaction():
                run.set_meta(adaptive="finished")

    def _round(
        self,
        run: RunFolder,
        cases: list[Case],
        scores: Mapping[str, Score],
        guard: NoAnswerGuard,
        progress: Progress,
    ) -> Iterator[Batch]:
        """Yield the batch of those cases' trials, and then that of any inline self-reports."""
        plan = self._plan
        follow_up_reporter = self._follow_up_reporter
        shard_cases = cases_of_shard(cases, self._shard, plan.settings.max_tokens)
        unreported = follow_up_reporter.pending() if follow_up_reporter else ()
        pending = _pending_work(shard_cases, scores, unreported, plan.settings.max_tokens)
        progress.begin("trials", len(shard_cases) - len(pending), len(pending), sum(pending.values()))

        def record(case: Case, prompt: Prompt, reply: StoredReply) -> list[Job]:
            """Store a case's trial, and return the job of its self-report if one should follow."""
            trial_id = add_trial(self._run, self._scorer, case, reply)
            if cause := guard.reason_to_stop(reply):
                trials.stop(cause)
            mark_done = partial(progress.advance, pending.get(case.id, 0))
            if follow_up_reporter and case.arm.assessed and reply.answered:
                return follow_up_reporter.follow_up(case.context, trial_id, prompt, reply, mark_done)
            mark_done()
            return []

        def job_groups() -> Iterator[list[Job]]:
            """Yield the jobs that share each reply. Prompts are built only as they are needed."""
            for same_context in _in_running_order(cases, pending, scores):
                by_reply = defaultdict(list)
                for case, request in build_requests(plan.source, plan.settings, same_context):
                    on_reply = partial(record, case, request.prompt)
                    job = trial_job(plan, case, request, on_reply)
                    by_reply[job.request.reply_key].append(replace(job, is_pending=case.id in pending))
                yield from by_reply.values()

        trials = JobBatch(run, plan.target, self._reader, job_groups())
        yield trials
        progress.generated += trials.generated
        if self._reporter and not follow_up_reporter:
            reports = JobBatch(
                run, plan.target, self._reader, self._reporter.inline_jobs(shard_cases, progress)
            )
            yield reports
            progress.generated += reports.generated


def cases_of_shard(cases: list[Case], shard: Shard, max_tokens: int) -> list[Case]:
    """Return the shard's share of the cases. Contexts that can share a cached prefix stay together."""
    contexts = by_context(cases)
    shard_contexts = shard.share(
        list(contexts),
        attrgetter("prefix_group"),
        lambda context: context.uncached_tokens + len(contexts[context]) * max_tokens,
    )
    return [case for context in shard_contexts for case in contexts[context]]


def _pending_work(
    cases: list[Case], scores: Mapping[str, Score], unreported: Collection[str], max_tokens: int
) -> dict[str, float]:
    """Return the tokens that each case will take, for those that lack a trial or its self-report."""

    def is_pending(case: Case) -> bool:
        return case.id not in scores or scores[case.id].status in RETRIED_STATUSES or case.id in unreported

    work: dict[str, float] = {}
    for context, pending in by_context(filter(is_pending, cases)).items():
        work |= {case.id: context.uncached_tokens / len(pending) + max_tokens for case in pending}
    return work


def _in_running_order(
    cases: list[Case], pending: Collection[str], tried: Collection[str]
) -> list[list[Case]]:
    """Return the cases of each prompt that has a pending one.

    What failed before goes last, so that the rest is done if it fails again and stops the run.
    """
    groups = [group for group in by_prompt(cases) if any(case.id in pending for case in group)]
    return sorted(groups, key=lambda group: all(case.id in tried for case in group if case.id in pending))
