"""Gets each request answered once: from the store, or else from the backend, within a budget."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass

from harness.backends.protocol import Reply, Request, Target
from harness.errors import InputError, RunStopped
from harness.runs.budget import Budget
from harness.runs.folder import RunFolder
from harness.runs.replies import Stored, add_reply, find_reply


@dataclass(frozen=True, slots=True)
class Job:
    request: Request
    then: Callable[[Stored], list[Job]]  # records the reply, in its transaction, and says what to ask next


class Dispatcher:
    def __init__(self, run: RunFolder, target: Target, budget: Budget) -> None:
        self.generated = 0
        self._run, self._target, self._budget = run, target, budget
        self._waiting: dict[str, list[Job]] = {}
        self._follow_ups: deque[Request] = deque()
        self._unaffordable: deque[Request] = deque()

    def run(self, jobs: Iterable[Job]) -> None:
        requests = (request for job in jobs for request in self._to_send(job))
        while True:
            with closing(
                self._target.backend.generate(self._affordable(requests), self._follow_ups)
            ) as replies:
                for reply in replies:
                    self._receive(reply)
            # The requests in flight were reserved at their worst, so there may be room again now.
            if not self._unaffordable:
                return
            if not self._budget.allows(self._unaffordable[0], self._target):
                raise RunStopped(self._budget.exhausted())

    def _affordable(self, requests: Iterator[Request]) -> Iterator[Request]:
        while request := self._unaffordable.popleft() if self._unaffordable else next(requests, None):
            if not self._budget.reserve(request, self._target):
                self._unaffordable.appendleft(request)
                return
            yield request

    def _to_send(self, job: Job) -> list[Request]:
        if job.request.id in self._waiting:
            self._waiting[job.request.id].append(job)
            return []
        stored = find_reply(self._run, job.request.id)
        if stored is None:
            self._waiting[job.request.id] = [job]
            return [job.request]
        with self._run.database:
            following = job.then(stored)
        return [request for later in following for request in self._to_send(later)]

    def _receive(self, reply: Reply) -> None:
        self.generated += 1
        cost = self._budget.settle(reply, self._target)
        with self._run.database as database:
            stored = add_reply(self._run, reply, self._target, cost)
            try:
                following = [
                    later for job in self._waiting.pop(stored.request_id) for later in job.then(stored)
                ]
            except InputError:
                database.commit()  # a user's check failed, which is no reason to lose the reply
                raise
        for request in (request for later in following for request in self._to_send(later)):
            affordable = self._budget.reserve(request, self._target)
            (self._follow_ups if affordable else self._unaffordable).append(request)
