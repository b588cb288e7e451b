"""Groups requests by their context, and lets several short contexts decode in the same forward passes.

A context is the long prefix that several prompts share. A *runner* computes one group of such prompts on its own KV
cache, whose size is counted in *slots* of one token. A *decode batch* is the groups that share passes.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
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
    def conversation(self) -> str | None:
        """Return the name of the live conversation that goes on from the group's reply, if one does."""
        return self.requests[0].conversation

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
        self.batch_slots = batch_slots
        # These runners hold live conversations, by name. The one that was used last comes last.
        self._conversations: dict[str, PackedRunner] = {}

    def batches(self, requests: Iterable[Request], next_context: TokenIds | None) -> Iterator[DecodeBatch]:
        """Split the requests into decode batches, in order. `next_context` will be asked for after them all."""
        batch: DecodeBatch = []
        slots = rows = sequences = 0
        for group in self._groups(requests, next_context):
            group_slots = packed_slots(group.requests)
            group_rows = packed_question_rows(group.requests)
            fits = (
                slots + group_slots <= self.batch_slots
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

        Each group goes on from the cache that holds the most of its context. The other caches are freed, but for
        those of live conversations, which wait for their next turn while there is room.
        """
        for runner in self._runners:
            runner.keep_reply()
        self._forget_conversations(batch)
        useful = [*map(self._best_runner, batch), *self._conversations.values()]
        self._runners = [runner for runner in self._runners if runner in useful]
        if not self._has_room_for(batch):
            return [(useful[0], useful[0].start(batch[0].requests, batch[0].next_context))]

        # A fork shares its parent's cache until it first writes, so every parent must be rewound before it is forked.
        order = sorted(
            range(len(batch)), key=lambda index: batch[index].conversation not in self._conversations
        )
        runners: dict[int, PackedRunner] = {}
        inputs: dict[int, PassInput] = {}
        for index in order:
            group = batch[index]
            runners[index] = self._claim_runner(group, taken=runners.values())
            inputs[index] = runners[index].prepare_start(group.requests, group.next_context)
        if len(batch) == 1:
            return [(runners[0], self._model.measure(inputs[0])[0])]
        outputs = self._model.measure_together([inputs[index] for index in range(len(batch))])
        return [(runners[index], output) for index, output in enumerate(outputs)]

    def _has_room_for(self, batch: DecodeBatch) -> bool:
        """Return whether the batch is small enough for other caches to be kept beside it. Several groups always are."""
        return len(batch) > 1 or packed_slots(batch[0].requests) <= self.batch_slots

    def _forget_conversations(self, batch: DecodeBatch) -> None:
        """Let go of the waiting conversations that there is no room for, those that have waited longest first."""
        if not self._has_room_for(batch):
            self._conversations = {}
        in_batch = {group.conversation for group in batch}
        room = self.batch_slots
        for conversation, runner in reversed(list(self._conversations.items())):
            if conversation not in in_batch:
                room -= runner.slots
                if room < 0:
                    del self._conversations[conversation]

    def _claim_runner(self, group: PrefixGroup, taken: Collection[PackedRunner]) -> PackedRunner:
        """Return a runner that the group may overwrite: its conversation's own, the best one, or a fork of that."""
        own = self._conversations.pop(group.conversation, None) if group.conversation else None
        runner = own or _as_packed(self._best_runner(group))
        if runner in taken or runner in self._conversations.values():
            runner = runner.fork()
            self._runners.append(runner)
        if group.conversation:
            self._conversations[group.conversation] = runner
        return runner

    def advance(self, steps: Sequence[NextTokens]) -> list[PassOutput]:
        """Append the tokens of every runner in one forward pass, and return each runner's output."""
        if len(steps) == 1:
            return [steps[0].runner.advance(steps[0].sequences, steps[0].tokens)]
        parts = [_as_packed(step.runner).prepare_advance(step.sequences, step.tokens) for step in steps]
        return self._model.measure_together(parts)

    def stop_batching(self) -> None:
        """Free every cache and run one group at a time from now on, because a batch ran out of memory."""
        self._runners = [_as_packed(self._runners[0]).with_empty_cache()]
        self._conversations = {}
        self.batch_slots = 0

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
