"""Runs what a plan still lacks, committing each trial as it ends."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace

from harness.backends.protocol import Request
from harness.runs.cases import Case
from harness.runs.folder import RunFolder
from harness.runs.plan import Plan
from harness.runs.requests import build_requests
from harness.runs.store import Store
from harness.scoring.score import Scorer


@dataclass(slots=True)
class Progress:
    total: int = 0
    done: int = 0
    generated: int = 0  # replies that the model wrote in this call
    work_left: float = 0  # in tokens, since one trial may cost a thousand times another
    work_done: float = 0
    listener: Callable[[Progress], None] = field(default=lambda _: None)


def run_plan(plan: Plan, scorer: Scorer, run: RunFolder, progress: Progress) -> None:
    store = Store(run, plan, scorer)
    done = store.adopt_plan()
    contexts = []
    work: dict[str, float] = {}
    for context in plan.contexts:
        if cases := [case for case in context.cases if case.id not in done]:
            contexts.append(replace(context, cases=cases))
            work |= {case.id: context.fresh_tokens / len(cases) + plan.max_tokens for case in cases}
    progress.total, progress.done, progress.work_left = len(done) + len(work), len(done), sum(work.values())
    progress.listener(progress)
    waiting: dict[str, list[Case]] = {}

    def advance(cases: list[Case]) -> None:
        progress.done += len(cases)
        progress.work_left -= sum(work[case.id] for case in cases)
        progress.listener(progress)

    def unanswered() -> Iterator[Request]:
        for case, request in build_requests(plan, contexts):
            if request.id in waiting:
                waiting[request.id].append(case)
            elif store.has_reply(request.id):
                store.reuse_reply(request.id, case)
                advance([case])
            else:
                waiting[request.id] = [case]
                yield request

    with closing(plan.target.backend.generate(unanswered())) as replies:
        for reply in replies:
            cases = waiting.pop(reply.request.id)
            store.add_reply(reply, cases)
            progress.generated += 1
            progress.work_done += work[cases[0].id]
            advance(cases)
