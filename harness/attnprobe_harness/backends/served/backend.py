"""The backend for servers: bounded concurrency, in an order that lets prompt caches hit."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from queue import SimpleQueue
from threading import Thread
from typing import Any

from attnprobe_harness.backends.protocol import Backend, Reply, Request
from attnprobe_harness.backends.served.server import Attempt, Server
from attnprobe_harness.errors import RunStopped

FAILURES_IN_A_ROW = 10
SMALLEST_CACHED_PROMPT = 1024


class ServedBackend(Backend):
    """Threads, so that it also works inside a running event loop."""

    def __init__(
        self, server: Server, concurrency: int, greet: Callable[[Any, Request], None] | None
    ) -> None:
        """`greet` is given the client and the first request, before anything is generated."""
        self._server = server
        self._greet = greet
        self._concurrency = concurrency
        self._width = 1  # the first request goes alone, so that a wrong key costs one request
        self._failures = 0  # in a row, across calls, since a planner may ask in rounds of a few requests

    def generate(self, requests: Iterable[Request], follow_ups: deque[Request]) -> Generator[Reply]:
        line = _Line(iter(requests), follow_ups)
        outcomes: SimpleQueue[Attempt | Exception] = SimpleQueue()
        in_flight = 0
        stop: Exception | None = None
        with self._server.connect() as client:
            while True:
                try:
                    # Storing what has arrived comes before building more.
                    while (
                        not stop
                        and self._has_room(in_flight)
                        and outcomes.empty()
                        and (request := line.take())
                    ):
                        if self._greet:
                            self._greet(client, request)
                            self._greet = None
                        # A daemon, so that Ctrl-C does not wait for a hung request.
                        Thread(target=self._ask, args=(client, request, outcomes), daemon=True).start()
                        in_flight += 1
                except Exception as error:  # the replies on their way are paid for
                    stop = error
                if not in_flight:
                    break
                outcome = outcomes.get()
                in_flight, self._width = in_flight - 1, self._concurrency
                if isinstance(outcome, Exception):
                    stop = stop or outcome
                    continue
                line.release(outcome.reply.request)
                self._failures = self._failures + 1 if outcome.failed else 0
                stop = stop or outcome.stop
                if self._failures >= FAILURES_IN_A_ROW:
                    stop = stop or RunStopped(
                        f"{self._failures} requests in a row failed. {outcome.reply.error}"
                    )
                yield outcome.reply
        if stop:
            raise stop

    def _has_room(self, in_flight: int) -> bool:
        """While requests fail, no more are sent than would bring the count to its limit."""
        left = max(FAILURES_IN_A_ROW - self._failures, 1) if self._failures else self._width
        return in_flight < min(self._width, left)

    def _ask(self, client: Any, request: Request, outcomes: SimpleQueue[Attempt | Exception]) -> None:
        try:
            outcomes.put(self._server.ask(client, request))
        except Exception as error:
            outcomes.put(error)


class _Line:
    """A context's first request goes ahead of the others, which then find that context cached."""

    def __init__(self, requests: Iterator[Request], follow_ups: deque[Request]) -> None:
        self._requests = requests
        self._follow_ups = follow_ups
        self._ready: deque[Request] = deque()
        self._behind: dict[str, list[Request]] = {}
        self._leader: Request | None = None

    def take(self) -> Request | None:
        while not self._follow_ups and not self._ready:
            request, leader = next(self._requests, None), self._leader
            if request is None or len(request.prompt) < SMALLEST_CACHED_PROMPT:
                return request
            if leader is None or leader.prompt.context is not request.prompt.context:
                self._leader, self._behind[request.id] = request, []
                return request
            if leader.id not in self._behind:
                return request
            self._behind[leader.id].append(request)
        return (self._follow_ups or self._ready).popleft()

    def release(self, request: Request) -> None:
        self._ready += self._behind.pop(request.id, ())
