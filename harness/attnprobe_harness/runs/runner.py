"""Runs what a planner asks for and the run still lacks, committing each trial as it ends."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from operator import attrgetter

from attnprobe_harness.backends.protocol import Reply
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.runs.assessing.self_reports import SelfReporter
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.dispatch import Dispatcher, Job
from attnprobe_harness.runs.early_stop import AnswerWatch
from attnprobe_harness.runs.planning.plan import Plan
from attnprobe_harness.runs.planning.planner import Planner
from attnprobe_harness.runs.planning.requests import build_requests
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.scoring.reading import Reader
from attnprobe_harness.scoring.score import Score, Scorer
from attnprobe_harness.store.export.outcomes import OutcomeReader
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import RETRIED, Stored
from attnprobe_harness.store.shards import WHOLE, Shard
from attnprobe_harness.store.trials import add_cases, add_trial, adopt_suite, case_scores
from attnprobe_harness.trials.case import Case, by_context, by_prompt
from attnprobe_harness.trials.filler_contexts import FillerContexts


def run_plan(
    plan: Plan,
    scorer: Scorer,
    run: RunFolder,
    progress: Progress,
    budget: Budget,
    shard: Shard = WHOLE,
    planner: Planner | None = None,
) -> None:
    suite, target, settings = plan.suite, plan.target, plan.settings
    target.backend.report_work(progress.compute)
    reporter = None
    if suite.reports and isinstance(plan.source, FillerContexts):
        reporter = SelfReporter(run, suite, target, plan.source, settings.self_report_tokens)
    ending = nullcontext() if planner else closing(target.backend)
    planner = planner or plan.planner()
    cases = planner.next_cases(dict)
    # An adaptive sweep keeps the whole grid, so that what it skips is known, and earlier trials still count.
    adopt_suite(
        run,
        plan.description(),
        plan.cases if plan.adaptive else cases,
        scorer,
        reporter.recipe if reporter else "",
    )
    # A logged reply costs nothing to read again, so those are committed together.
    dispatcher = Dispatcher(
        replace(run, grouped=target.entry.logged), target, budget, Reader(target.entry, suite)
    )
    scores, outcomes = case_scores(run), OutcomeReader(run)
    watch = AnswerWatch(settings.max_tokens, any(score.status == "ok" for score in scores.values()))
    follower = reporter if suite.reports == "followup" else None

    def record(case: Case, prompt: Prompt, work: float, reply: Stored) -> list[Job]:
        trial_id, done = add_trial(run, scorer, case, reply), partial(progress.advance, work)
        if stop := watch.reason_to_stop(reply):
            dispatcher.halt(stop)
        if follower and case.arm.assessed and reply.answered:
            return follower.follow_up(case.context, trial_id, prompt, reply, done)
        done()
        return []

    def batches(groups: Iterable[list[Case]], due: Mapping[str, float]) -> Iterator[list[Job]]:
        for alike in groups:
            by_reply = defaultdict(list)
            for case, request in build_requests(plan.source, settings, alike):
                then = partial(record, case, request.prompt, due.get(case.id, 0))
                by_reply[request.sent].append(Job(request, then, due=case.id in due, outcomes=_doubt))
            yield from by_reply.values()

    # A caller that brings its own planner may have more to ask, so it closes the backend itself.
    with ending, run.transaction() if target.entry.logged else nullcontext():
        while cases:
            own = own_cases(cases, shard, settings.max_tokens)
            due = _work_due(own, scores, follower.pending() if follower else (), settings.max_tokens)
            progress.begin("trials", len(own) - len(due), len(due), sum(due.values()))
            dispatcher.run(batches(_in_order(cases, due, scores), due))
            if reporter and not follower:
                dispatcher.run(reporter.inline_jobs(own, progress))
            scores, cases = case_scores(run), planner.next_cases(outcomes.read)
            add_cases(run, cases)
    if plan.adaptive:
        with run.transaction():
            run.set_meta(adaptive="finished")
    progress.generated = dispatcher.generated


def _doubt(reply: Reply) -> dict[str, object]:
    """Only a steered reply has one. It shows where steering has garbled the text."""
    return {} if reply.doubt is None else {"doubt": reply.doubt}


def own_cases(cases: list[Case], shard: Shard, max_tokens: int) -> list[Case]:
    contexts = by_context(cases)
    own = shard.share(
        [*contexts], attrgetter("prefix_group"), lambda c: c.fresh_tokens + len(contexts[c]) * max_tokens
    )
    return [case for context in own for case in contexts[context]]


def _work_due(
    cases: list[Case], scores: Mapping[str, Score], unreported: Collection[str], max_tokens: int
) -> dict[str, float]:
    """The tokens that each case will take, of those that lack a trial or its self-report."""
    due = by_context(
        c for c in cases if c.id not in scores or scores[c.id].status in RETRIED or c.id in unreported
    )
    return {case.id: c.fresh_tokens / len(own) + max_tokens for c, own in due.items() for case in own}


def _in_order(cases: list[Case], due: Collection[str], tried: Collection[str]) -> list[list[Case]]:
    """By prompt. What failed before goes last: if it fails again and stops the run, the rest is done by then."""
    groups = [alike for alike in by_prompt(cases) if any(case.id in due for case in alike)]
    return sorted(groups, key=lambda alike: all(case.id in tried for case in alike if case.id in due))
