"""A batch whose replies are kept in a run folder, so that none is ever asked for twice.

A span is a named range of prompt tokens, such as the rule. A measurement is one job's spans on a stored reply, with any
attention on them. Jobs that send the same prompt share one reply, and each has its own measurement.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from attnprobe_harness.backends.protocol import Reply, Request, Target
from attnprobe_harness.errors import InputError
from attnprobe_harness.prompts.prompt import Prompt, Spans
from attnprobe_harness.prompts.tokenizer import Tokenizer
from attnprobe_harness.runs.executor import Batch
from attnprobe_harness.scoring.reading import ReplyReader
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import StoredReply, add_measurement, add_reply, find_measured, find_reply
from attnprobe_harness.store.requests import reply_tokens


@dataclass(frozen=True, slots=True)
class Job:
    """One request, and what to do once its reply is in the store."""

    request: Request
    # This scores the reply, and returns the jobs that follow from it.
    on_reply: "Callable[[StoredReply], list[Job]]"
    # A job that is already done is listed only because its stored reply may serve the others of its group.
    is_pending: bool = True
    # This returns further columns to store with the reply's attention.
    extra_columns: Callable[[Reply], Mapping[str, object]] = lambda _: {}


class JobBatch(Batch):
    """Answers each job from the store if it can, and otherwise has the model answer it."""

    def __init__(
        self, run: RunFolder, target: Target, reader: ReplyReader, groups: Iterable[list[Job]]
    ) -> None:
        """Take the jobs in groups. Those of one group send the same prompt, and may measure different spans."""
        super().__init__(target)
        self.generated = 0  # This counts the replies that the model wrote.
        self._run = run
        self._reader = reader
        self._groups = groups
        self._in_flight: dict[str, list[Job]] = {}

    def requests(self) -> Iterator[Request]:
        for jobs in self._groups:
            if self.stop_cause:
                return
            yield from self._requests_for(jobs)

    def receive(self, reply: Reply, cost: float | None) -> list[Request]:
        reply = _with_parsed_calls(reply, self.target.tokenizer)
        jobs = self._in_flight.pop(reply.request.reply_key or reply.request.id)
        stored = self._store(reply, cost, jobs)
        follow_ups = self._finish([(job, stored[job.request.id]) for job in jobs if job.request.id in stored])
        # A job that came while the request was in flight may have spans that were not measured.
        return follow_ups + self._requests_for([job for job in jobs if job.request.id not in stored])

    def _requests_for(self, jobs: list[Job]) -> list[Request]:
        """Finish those of a group's jobs that the store can answer, and return what must still be sent."""
        looked_up = [(job, find_measured(self._run, job.request.id)) for job in jobs if job.is_pending]
        follow_ups = self._finish([(job, stored) for job, stored in looked_up if stored])
        unmeasured = [job for job, stored in looked_up if not stored]
        if not unmeasured:
            return follow_ups

        first = jobs[0].request
        reply_id = find_reply(self._run, first.reply_key, [job.request.id for job in jobs])
        if reply_id and "measure" not in self.target.backend.abilities:
            with self._run.transaction():
                answered = [(job, add_measurement(self._run, job.request, reply_id)) for job in unmeasured]
            return follow_ups + self._finish(answered)

        waiting = self._in_flight.setdefault(first.reply_key or first.id, [])
        is_already_sent = bool(waiting)
        waiting += unmeasured
        if is_already_sent:
            return follow_ups
        # A stored reply is teacher-forced, and not generated again, to measure the spans that it lacks.
        forced_tokens = reply_tokens(self._run, reply_id, self.target.tokenizer) if reply_id else None
        prompt = _with_all_spans([job.request.prompt for job in unmeasured])
        return [
            *follow_ups,
            replace(first, id=reply_id or first.id, prompt=prompt, forced_tokens=forced_tokens),
        ]

    def _store(self, reply: Reply, cost: float | None, jobs: list[Job]) -> dict[str, StoredReply]:
        """Store the reply, and a measurement for each job whose spans it covers. Return those by request id."""
        request = reply.request
        stored = {}
        # This is committed before any check runs, so that a check which hangs cannot lose a reply.
        with self._run.transaction():
            if request.forced_tokens is None:
                self.generated += 1
                add_reply(self._run, reply, self._reader.read(reply), self.target, cost)
            for job_id, job in {job.request.id: job for job in jobs}.items():
                names = _merged_span_names(request.prompt.spans, job.request.prompt.spans)
                if reply.attention is None or request.prompt.spans.keys() >= set(names.values()):
                    attention = reply.attention and reply.attention.only(names)
                    stored[job_id] = add_measurement(
                        self._run, job.request, request.id, attention, job.extra_columns(reply)
                    )
        return stored

    def _finish(self, answered: list[tuple[Job, StoredReply]]) -> list[Request]:
        """Hand each job its stored reply, and return the requests of the jobs that follow."""
        try:
            with self._run.transaction():
                next_groups = [job.on_reply(stored) for job, stored in answered]
        except InputError as error:  # A user's own check has failed.
            self.stop(error)
            return []
        if self.stop_cause:
            return []
        return [request for jobs in next_groups for request in self._requests_for(jobs)]


def steering_columns(reply: Reply) -> dict[str, object]:
    """Return how unsure the model was of a steered reply, which shows where steering has garbled the text."""
    # Stored runs have the mean min-entropy under the key "doubt".
    return {} if reply.min_entropy is None else {"doubt": reply.min_entropy}


def _with_parsed_calls(reply: Reply, tokenizer: Tokenizer) -> Reply:
    """Return a local engine's reply with its tool calls set apart, if the tokenizer knows how they are written."""
    prompt = reply.request.prompt
    if reply.exchange or not prompt.tools or reply.finish != "stop":
        return reply
    parsed = tokenizer.with_tools(prompt.tools).parse_reply(reply.text, prompt.ending)
    if not parsed:
        return reply
    text, calls = parsed
    return replace(reply, text_without_calls=text, calls=calls)


def _with_all_spans(prompts: list[Prompt]) -> Prompt:
    """Return one prompt that has the spans of all of these, which have the same tokens."""
    spans = dict(prompts[0].spans)
    for prompt in prompts[1:]:
        for name, merged_name in _merged_span_names(spans, prompt.spans).items():
            spans[merged_name] = prompt.spans[name]
    return replace(prompts[0], spans=spans)


def _merged_span_names(merged: Spans, job_spans: Spans) -> dict[str, str]:
    """Return the name that each of one job's spans has among the merged ones.

    Two rules may both have a span called "rule". If `merged` does not have a name with the same token ranges, the span
    is named after its ranges instead, such as "[(5, 20)]".
    """
    return {name: name if merged.get(name) == ranges else str(ranges) for name, ranges in job_spans.items()}
