"""Gets each request answered once: from the store, or else from the backend, within a budget."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import takewhile

from attnprobe_harness.backends.protocol import Reply, Request, Target
from attnprobe_harness.errors import InputError, RunStopped
from attnprobe_harness.prompts.prompt import Prompt, Spans
from attnprobe_harness.prompts.tokenizer import Tokenizer
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.scoring.reading import Reader
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import Stored, add_measurement, add_reply, find_measured, find_reply
from attnprobe_harness.store.requests import reply_tokens


@dataclass(frozen=True, slots=True)
class Job:
    request: Request
    then: "Callable[[Stored], list[Job]]"  # scores the stored reply, and says what to ask next
    due: bool = True  # or else it is there only because its reply, if that is stored, serves the others
    outcomes: Callable[[Reply], Mapping[str, object]] = lambda _: {}  # more to store with its attention


class Dispatcher:
    def __init__(self, run: RunFolder, target: Target, budget: Budget, reader: Reader) -> None:
        self.generated = 0
        self._run, self._target, self._budget, self._reader = run, target, budget, reader
        self._halt: Exception | None = None
        self._waiting: dict[str, list[Job]] = {}
        self._follow_ups: deque[Request] = deque()
        self._unaffordable: deque[Request] = deque()

    def run(self, batches: Iterable[list[Job]]) -> None:
        """The jobs of a batch send the same, and may differ in the spans that are measured."""
        wanted = takewhile(lambda _: not self._halt, batches)
        requests = (request for jobs in wanted for request in self._to_send(jobs))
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

    def _to_send(self, jobs: list[Job]) -> list[Request]:
        found = [(job, find_measured(self._run, job.request.id)) for job in jobs if job.due]
        later = self._follow([(job, stored) for job, stored in found if stored])
        if not (lacking := [job for job, stored in found if not stored]):
            return later
        first = jobs[0].request
        held = find_reply(self._run, first.sent, [job.request.id for job in jobs])
        if held and "measure" not in self._target.backend.abilities:
            with self._run.transaction():
                ready = [(job, add_measurement(self._run, job.request, held)) for job in lacking]
            return later + self._follow(ready)
        waiting = self._waiting.setdefault(first.sent or first.id, [])
        waiting += lacking
        if len(waiting) > len(lacking):  # it is on its way
            return later
        # A reply that is stored is followed, not written again, to measure the spans that it lacks.
        given = reply_tokens(self._run, held, self._target.tokenizer) if held else None
        prompt = _with_all_spans([job.request.prompt for job in lacking])
        return [*later, replace(first, id=held or first.id, prompt=prompt, given=given)]

    def _follow(self, ready: list[tuple[Job, Stored]]) -> list[Request]:
        try:
            with self._run.transaction():
                following = [job.then(stored) for job, stored in ready]
        except InputError as error:  # a user's check failed
            self.halt(error)
            return []
        return [] if self._halt else [request for jobs in following for request in self._to_send(jobs)]

    def _receive(self, reply: Reply) -> None:
        reply = _with_own_parsing(reply, self._target.tokenizer)
        request, stored, cost = reply.request, dict[str, Stored](), self._budget.settle(reply, self._target)
        jobs = self._waiting.pop(request.sent or request.id)
        with self._run.transaction():  # on its own, so that no check can lose a reply by hanging
            if request.given is None:
                self.generated += 1
                add_reply(self._run, reply, self._reader.read(reply), self._target, cost)
            for own_id, job in {job.request.id: job for job in jobs}.items():
                names = _names_among(request.prompt.spans, job.request.prompt.spans)
                if reply.attention is None or request.prompt.spans.keys() >= set(names.values()):
                    attention = reply.attention and reply.attention.only(names)
                    stored[own_id] = add_measurement(
                        self._run, job.request, request.id, attention, job.outcomes(reply)
                    )
        later = self._follow([(job, stored[job.request.id]) for job in jobs if job.request.id in stored])
        # A job that came while the request was on its way may have spans that were not measured.
        for more in later + self._to_send([job for job in jobs if job.request.id not in stored]):
            affordable = self._budget.reserve(more, self._target)
            (self._follow_ups if affordable else self._unaffordable).append(more)


def _with_own_parsing(reply: Reply, tokenizer: Tokenizer) -> Reply:
    """A local engine gives bare text. Some tokenizers know how their model writes a tool call in it."""
    prompt = reply.request.prompt
    if reply.exchange or not prompt.tools or reply.finish != "stop":
        return reply
    parsed = tokenizer.with_tools(prompt.tools).parse_reply(reply.text, prompt.ending)
    return replace(reply, beside_calls=parsed[0], calls=parsed[1]) if parsed else reply


def _with_all_spans(prompts: list[Prompt]) -> Prompt:
    spans = dict(prompts[0].spans)
    for prompt in prompts[1:]:
        spans |= {among: prompt.spans[name] for name, among in _names_among(spans, prompt.spans).items()}
    return replace(prompts[0], spans=spans)


def _names_among(spans: Spans, own: Spans) -> dict[str, str]:
    """A span whose name is taken there by other tokens goes by its ranges."""
    return {name: name if spans.get(name) == ranges else str(ranges) for name, ranges in own.items()}
