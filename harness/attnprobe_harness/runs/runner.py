"""Runs what a plan still lacks, committing each trial as it ends."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from operator import attrgetter

from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.runs.assessing.self_reports import SelfReporter
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.dispatch import Dispatcher, Job
from attnprobe_harness.runs.early_stop import AnswerWatch
from attnprobe_harness.runs.planning.plan import Plan
from attnprobe_harness.runs.planning.requests import build_requests
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.runs.reading import Reader
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import RETRIED, Stored
from attnprobe_harness.store.shards import WHOLE, Shard
from attnprobe_harness.store.trials import Store
from attnprobe_harness.trials.case import Case, Context


def own_contexts(plan: Plan, shard: Shard) -> list[Context]:
    return shard.share(
        plan.contexts, attrgetter("prefix_group"), lambda c: c.fresh_tokens + len(c.cases) * plan.max_tokens
    )


def run_plan(
    plan: Plan, scorer: Scorer, run: RunFolder, progress: Progress, budget: Budget, shard: Shard = WHOLE
) -> None:
    store, settings = Store(run, plan, scorer), plan.suite.self_report
    reporter = SelfReporter(run, plan, settings) if settings else None
    statuses = store.adopt_plan(reporter.recipe if reporter else "")
    own = own_contexts(plan, shard)
    contexts = _unfinished(own, statuses, reporter.pending() if reporter and not reporter.inline else ())
    work = {case.id: c.fresh_tokens / len(c.cases) + plan.max_tokens for c in contexts for case in c.cases}
    progress.begin("trials", sum(len(c.cases) for c in own) - len(work), len(work), sum(work.values()))
    dispatcher = Dispatcher(run, plan.target, budget, Reader(plan.target.entry, plan.suite))
    watch = AnswerWatch(plan.max_tokens, any_answered="ok" in statuses.values())

    def record(case: Case, prompt: Prompt, reply: Stored) -> list[Job]:
        trial_id, done = store.add_trial(case, reply), partial(progress.advance, work[case.id])
        if stop := watch.reason_to_stop(reply):
            dispatcher.halt(stop)
        if reporter and not reporter.inline and case.arm != "recall" and reply.answered:
            return reporter.follow_up(case, trial_id, prompt, reply, done)
        done()
        return []

    def jobs() -> Iterator[Job]:
        for case, request in build_requests(plan, contexts):
            yield Job(request, partial(record, case, request.prompt))

    dispatcher.run(jobs())
    if reporter and reporter.inline:
        dispatcher.run(reporter.inline_jobs(own, progress))
    progress.generated = dispatcher.generated


def _unfinished(
    planned: list[Context], statuses: Mapping[str, str], unreported: Collection[str]
) -> list[Context]:
    contexts = []
    for context in planned:
        cases = [c for c in context.cases if statuses.get(c.id, "error") in RETRIED or c.id in unreported]
        if cases:
            contexts.append(replace(context, cases=cases))
    # What failed before goes last: if it fails again and stops the run, the rest is done by then.
    return sorted(contexts, key=lambda context: all(case.id in statuses for case in context.cases))
