"""Gets each request answered once: from the store, or else from the backend, within a budget."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import takewhile

from attnprobe_harness.backends.protocol import Reply, Request, Target
from attnprobe_harness.errors import InputError, RunStopped
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.reading import Reader
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import Stored, add_reply, find_reply


@dataclass(frozen=True, slots=True)
class Job:
    request: Request
    then: Callable[[Stored], list[Job]]  # scores the stored reply, and says what to ask next


class Dispatcher:
    def __init__(self, run: RunFolder, target: Target, budget: Budget, reader: Reader) -> None:
        self.generated = 0
        self._run, self._target, self._budget, self._reader = run, target, budget, reader
        self._halt: Exception | None = None
        self._waiting: dict[str, list[Job]] = {}
        self._follow_ups: deque[Request] = deque()
        self._unaffordable: deque[Request] = deque()

    def run(self, jobs: Iterable[Job]) -> None:
        wanted = takewhile(lambda _: not self._halt, jobs)
        requests = (request for job in wanted for request in self._to_send(job))
        while True:
            with closing(
                self._target.backend.generate(self._affordable(requests), self._follow_ups)
            ) as replies:
                for reply in replies:
                    self._receive(reply)
            if self._halt:
                raise self._halt
            # The requests in flight were reserved at their worst, so there may be room again now.
            if not self._unaffordable:
                return
            if not self._budget.allows(self._unaffordable[0], self._target):
                raise RunStopped(self._budget.exhausted())

    def halt(self, cause: Exception) -> None:
        """Sends no more. `run` raises the cause once the replies on their way, which are paid for, are stored."""
        self._halt = self._halt or cause

    def _affordable(self, requests: Iterator[Request]) -> Iterator[Request]:
        while request := self._unaffordable.popleft() if self._unaffordable else next(requests, None):
            if self._halt:
                return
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
        return self._follow([job], stored)

    def _follow(self, jobs: list[Job], stored: Stored) -> list[Request]:
        try:
            with self._run.database:
                following = [later for job in jobs for later in job.then(stored)]
        except InputError as error:  # a user's check failed
            self.halt(error)
            return []
        return [] if self._halt else [request for later in following for request in self._to_send(later)]

    def _receive(self, reply: Reply) -> None:
        self.generated += 1
        cost = self._budget.settle(reply, self._target)
        with self._run.database:  # on its own, so that no check can lose a reply by hanging
            stored = add_reply(self._run, reply, self._reader.read(reply), self._target, cost)
        for request in self._follow(self._waiting.pop(stored.request_id), stored):
            affordable = self._budget.reserve(request, self._target)
            (self._follow_ups if affordable else self._unaffordable).append(request)
