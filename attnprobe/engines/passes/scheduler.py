"""Groups requests by their context, and lets several short contexts decode in the same forward passes.

A context is the long prefix that several prompts share. A *runner* computes one group of such prompts on its own KV
cache, whose size is counted in *slots* of one token. A *decode batch* is the groups that share passes.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from typing import NamedTuple

from attnprobe.engines.passes.forward import InstrumentedModel, PassInput, PassOutput
from attnprobe.engines.passes.runners import GroupRunner, PackedRunner, packed_question_rows, packed_slots
from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.prompts.tokenizer import TokenIds

# The groups of a decode batch may hold this much between them. A larger group runs alone, on one cache.
MAX_BATCH_SLOTS = 16_384
MAX_BATCH_CACHE_BYTES = 1 << 30
MAX_BATCH_QUESTION_ROWS = 2048
MAX_BATCH_SEQUENCES = 128


@dataclass(frozen=True, slots=True)
class PrefixGroup:
    """Requests that share one context, and that measure and mask the same spans (named parts) of the prompt."""

    requests: list[Request]
    next_context: TokenIds | None  # This context will be asked for after the group's own.

    @property
    def is_teacher_forced(self) -> bool:
        return self.requests[0].forced_tokens is not None


DecodeBatch = list[PrefixGroup]


class NextTokens(NamedTuple):
    """The sequences that are still running on one runner, and the token to append to each."""

    runner: GroupRunner
    sequences: Sequence[int]
    tokens: Sequence[int]


class BatchScheduler:
    """Forms decode batches, and gives each of their groups a runner with a KV cache of its own."""

    def __init__(self, model: InstrumentedModel, runner: GroupRunner, batch_slots: int = 0) -> None:
        """Start with one runner. A batch may hold `batch_slots` cache slots, and with 0 each group runs alone.

        Only a `PackedRunner` can share its passes, so any other needs 0.
        """
        self._model = model
        self._runners = [runner]
        self._batch_slots = batch_slots

    def batches(self, requests: Iterable[Request], next_context: TokenIds | None) -> Iterator[DecodeBatch]:
        """Split the requests into decode batches, in order. `next_context` will be asked for after them all."""
        batch: DecodeBatch = []
        slots = rows = sequences = 0
        for group in self._groups(requests, next_context):
            group_slots = packed_slots(group.requests)
            group_rows = packed_question_rows(group.requests)
            fits = (
                slots + group_slots <= self._batch_slots
                and rows + group_rows <= MAX_BATCH_QUESTION_ROWS
                and sequences + len(group.requests) <= MAX_BATCH_SEQUENCES
            )
            if batch and not fits:
                yield batch
                batch = []
                slots = rows = sequences = 0
            batch.append(group)
            slots += group_slots
            rows += group_rows
            sequences += len(group.requests)
        if batch:
            yield batch

    def start(self, batch: DecodeBatch) -> list[tuple[GroupRunner, PassOutput]]:
        """Run the batch's prompts, and return each group's runner with the output of its prompts' last rows.

        Each group goes on from the cache that holds the most of its context. The other caches are freed.
        """
        useful = [self._best_runner(group) for group in batch]
        self._runners = [runner for runner in self._runners if runner in useful]
        if len(batch) == 1:
            return [(useful[0], useful[0].start(batch[0].requests, batch[0].next_context))]
        questions: dict[PackedRunner, PassInput] = {}
        for group in batch:
            runner = _as_packed(self._best_runner(group))
            if runner in questions:
                runner = runner.fork()
                self._runners.append(runner)
            questions[runner] = runner.prepare_start(group.requests, group.next_context)
        return list(zip(questions, self._model.measure_together(list(questions.values())), strict=True))

    def advance(self, steps: Sequence[NextTokens]) -> list[PassOutput]:
        """Append the tokens of every runner in one forward pass, and return each runner's output."""
        if len(steps) == 1:
            return [steps[0].runner.advance(steps[0].sequences, steps[0].tokens)]
        parts = [_as_packed(step.runner).prepare_advance(step.sequences, step.tokens) for step in steps]
        return self._model.measure_together(parts)

    def stop_batching(self) -> None:
        """Free every cache and run one group at a time from now on, because a batch ran out of memory."""
        self._runners = [_as_packed(self._runners[0]).with_empty_cache()]
        self._batch_slots = 0

    def _best_runner(self, group: PrefixGroup) -> GroupRunner:
        """Return the runner whose cache already holds the most of the group's context."""
        context = group.requests[0].prompt.context
        return max(self._runners, key=lambda runner: runner.cached_length(context))

    def _groups(self, requests: Iterable[Request], final_context: TokenIds | None) -> Iterator[PrefixGroup]:
        """Group neighbouring requests that can share a cache, and split the groups that are too large."""
        runs = (list(run) for _, run in groupby(requests, _group_key))
        for run, next_run in pairwise(chain(runs, [[]])):
            next_context = next_run[0].prompt.context if next_run else final_context
            size = self._runners[0].max_group_size(run)
            for start in range(0, len(run), size):
                yield PrefixGroup(run[start : start + size], next_context)


def _group_key(request: Request) -> tuple[object, ...]:
    prompt = request.prompt
    return id(prompt.context), tuple(prompt.spans), request.hidden_span, request.forced_tokens is None


def _as_packed(runner: GroupRunner) -> PackedRunner:
    """Narrow the type of a runner in a batch of several groups, which only packed runners form."""
    assert isinstance(runner, PackedRunner)
    return runner
