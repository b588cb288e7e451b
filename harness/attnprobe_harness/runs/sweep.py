"""The planner of a sweep: it runs the selected cases that the run still lacks, and stores each trial as it ends."""

from collections import defaultdict
from collections.abc import Collection, Generator, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from operator import attrgetter

from attnprobe_harness.backends.protocol import Reply
from attnprobe_harness.contexts.requests import build_requests
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.runs.case_selection import CaseSelector
from attnprobe_harness.runs.early_stop import AnswerWatch
from attnprobe_harness.runs.executor import Batch
from attnprobe_harness.runs.jobs import Job, JobBatch
from attnprobe_harness.runs.plan import Plan
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.runs.self_reports import SelfReporter
from attnprobe_harness.scoring.reading import Reader
from attnprobe_harness.scoring.score import Score, Scorer
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.outcomes import OutcomeReader
from attnprobe_harness.store.replies import RETRIED, StoredReply
from attnprobe_harness.store.shards import WHOLE, Shard
from attnprobe_harness.store.trials import add_cases, add_trial, adopt_suite, case_scores
from attnprobe_harness.trials.case import Case, by_context, by_prompt


class SweepPlanner:
    """Runs a plan's cases into a run folder, in the rounds that its selector chooses."""

    def __init__(
        self,
        plan: Plan,
        scorer: Scorer,
        run: RunFolder,
        shard: Shard = WHOLE,
        selector: CaseSelector | None = None,
    ) -> None:
        self._plan = plan
        self._scorer = scorer
        self._run = run
        self._shard = shard
        self._selector = selector or plan.selector()
        self._reader = Reader(plan.target.entry, plan.suite)
        self._reporter: SelfReporter | None = None
        if plan.suite.reports and (source := plan.source.self_reports()):
            self._reporter = SelfReporter(
                run, plan.suite, plan.target, source, plan.settings.self_report_tokens
            )
        self._follow_up_reporter = self._reporter if plan.suite.reports == "followup" else None

    def batches(self, progress: Progress) -> Generator[Batch]:
        plan, run = self._plan, self._run
        cases = self._selector.next_cases(dict)
        # An adaptive sweep keeps the whole grid, so that what it skips is known, and earlier trials still count.
        known_cases = plan.cases if plan.adaptive else cases
        self_report_recipe = self._reporter.recipe if self._reporter else ""
        adopt_suite(run, plan.description(), known_cases, self._scorer, self_report_recipe)
        scores = case_scores(run)
        outcomes = OutcomeReader(run)
        watch = AnswerWatch(plan.settings.max_tokens, any(score.status == "ok" for score in scores.values()))
        # A logged reply costs nothing to read again, so those are committed together.
        in_one_commit = plan.target.entry.logged
        with run.transaction() if in_one_commit else nullcontext():
            while cases:
                yield from self._round(replace(run, grouped=in_one_commit), cases, scores, watch, progress)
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
        watch: AnswerWatch,
        progress: Progress,
    ) -> Iterator[Batch]:
        """Yield the batch of those cases' trials, and then that of any inline self-reports."""
        plan, follow_up_reporter = self._plan, self._follow_up_reporter
        own = own_cases(cases, self._shard, plan.settings.max_tokens)
        unreported = follow_up_reporter.pending() if follow_up_reporter else ()
        pending = _pending_work(own, scores, unreported, plan.settings.max_tokens)
        progress.begin("trials", len(own) - len(pending), len(pending), sum(pending.values()))

        def record(case: Case, prompt: Prompt, reply: StoredReply) -> list[Job]:
            trial_id = add_trial(self._run, self._scorer, case, reply)
            if cause := watch.reason_to_stop(reply):
                trials.stop(cause)
            mark_done = partial(progress.advance, pending.get(case.id, 0))
            if follow_up_reporter and case.arm.assessed and reply.answered:
                return follow_up_reporter.follow_up(case.context, trial_id, prompt, reply, mark_done)
            mark_done()
            return []

        def job_groups() -> Iterator[list[Job]]:
            for same_context in _in_running_order(cases, pending, scores):
                by_reply = defaultdict(list)
                for case, request in build_requests(plan.source, plan.settings, same_context):
                    on_reply = partial(record, case, request.prompt)
                    by_reply[request.reply_key].append(
                        Job(request, on_reply, case.id in pending, _steering_columns)
                    )
                yield from by_reply.values()

        trials = JobBatch(run, plan.target, self._reader, job_groups())
        yield trials
        progress.generated += trials.generated
        if self._reporter and not follow_up_reporter:
            reports = JobBatch(run, plan.target, self._reader, self._reporter.inline_jobs(own, progress))
            yield reports
            progress.generated += reports.generated


def own_cases(cases: list[Case], shard: Shard, max_tokens: int) -> list[Case]:
    """Return the shard's share of the cases. Contexts that can share a cached prefix stay together."""
    contexts = by_context(cases)
    own = shard.share(
        list(contexts),
        attrgetter("prefix_group"),
        lambda context: context.fresh_tokens + len(contexts[context]) * max_tokens,
    )
    return [case for context in own for case in contexts[context]]


def _steering_columns(reply: Reply) -> dict[str, object]:
    """Return how unsure the model was of a steered reply, which shows where steering has garbled the text."""
    return {} if reply.min_entropy is None else {"doubt": reply.min_entropy}


def _pending_work(
    cases: list[Case], scores: Mapping[str, Score], unreported: Collection[str], max_tokens: int
) -> dict[str, float]:
    """Return the tokens that each case will take, for those that lack a trial or its self-report."""

    def is_pending(case: Case) -> bool:
        return case.id not in scores or scores[case.id].status in RETRIED or case.id in unreported

    work: dict[str, float] = {}
    for context, pending in by_context(filter(is_pending, cases)).items():
        work |= {case.id: context.fresh_tokens / len(pending) + max_tokens for case in pending}
    return work


def _in_running_order(
    cases: list[Case], pending: Collection[str], tried: Collection[str]
) -> list[list[Case]]:
    """Return the cases of each prompt that has a pending one.

    What failed before goes last, so that the rest is done if it fails again and stops the run.
    """
    groups = [group for group in by_prompt(cases) if any(case.id in pending for case in group)]
    return sorted(groups, key=lambda group: all(case.id in tried for case in group if case.id in pending))
