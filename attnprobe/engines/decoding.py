"""Takes sequences to the end of their replies: on tokens that the model chooses, or teacher-forced on given ones."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnprobe.engines.passes.forward import PassOutput
from attnprobe.engines.passes.runners import GroupRunner
from attnprobe.engines.passes.scheduler import BatchScheduler, DecodeBatch, NextTokens, PrefixGroup
from attnprobe.engines.reply_text import reply_text
from attnprobe.engines.token_choice import JsonConstraint, next_token
from attnprobe_harness.backends.attention import Attention, PerSpan
from attnprobe_harness.backends.protocol import Finish, Reply, Request
from attnprobe_harness.scoring.reasoning import ReasoningSplitter

RECENT_TOKENS = 24  # This many tokens can hold any marker that closes reasoning.


class ReplyBuilder:
    """One sequence's reply while it is being written, with the attention that was measured along it."""

    def __init__(
        self,
        request: Request,
        tokenizer: Any,
        end_tokens: Collection[int],
        constraint: JsonConstraint | None,
        splitter: ReasoningSplitter,
    ) -> None:
        self.request = request
        self.finish: Finish | None = None
        self.trace: NDArray[np.float32] | None = None
        self.expect_probability: float | None = None
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens
        self._constraint = constraint
        self._splitter = splitter
        self._random = Random(request.seed)
        # Stop strings and the end of reasoning are looked for in this many of the last tokens.
        self._lookback = RECENT_TOKENS + max((len(stop.encode()) for stop in request.stop), default=0)
        self._tokens: list[int] = []
        self._layers: list[int] = []
        # This is keyed by the fields of `Attention`. "reply" is a sum over the reply's rows until the end.
        self._measured: dict[str, Tensor] = {}
        self._min_entropy_sum: Tensor | float = 0.0

    def choose(self, logits: Tensor) -> Tensor:
        """Return the next token, still on the device, so that one read fetches a whole group's tokens."""
        if self.request.intervention:
            self._min_entropy_sum = self._min_entropy_sum - logits.log_softmax(-1).max()
        allowed = self._constraint.mask_logits(logits) if self._constraint else logits
        return next_token(allowed, self.request.sampling, self._random)

    def append(self, token: int, output: PassOutput, row: int) -> None:
        """Add a token, with the attention of the `row` of `output` that predicted it, and see if the reply ends."""
        mass = output.mass[row]
        if not self._tokens:
            self._measured = {"prompt": mass, "visible": output.visible[row]}
            self._layers = output.layers
        else:
            self._measured["reply"] = self._measured.get("reply", 0) + mass
        self._tokens.append(token)
        if token in self._end_tokens:
            self.finish = "stop"
            return
        if self._constraint:
            self._constraint.accept(token)
        recent = reply_text(self._tokenizer, self._tokens[-self._lookback :])
        if "answer" not in self._measured and self._splitter.answer_follows_reasoning(recent):
            self._measured["answer"] = mass
        if any(stop in recent for stop in self.request.stop):
            self.finish = "stop"
        elif len(self._tokens) >= self.request.max_tokens:
            self.finish = "length"

    def build(self, latency_s: float) -> Reply:
        """Return the finished reply."""
        request = self.request
        return Reply(
            request,
            text=reply_text(self._tokenizer, self._tokens, self._end_tokens, request.stop),
            finish=self.finish or "length",  # A teacher-forced reply may end with no end token.
            latency_s=latency_s,
            completion_tokens=len(self._tokens),
            token_ids=self._tokens,
            attention=self._attention() if request.prompt.spans else None,
            expect_probability=self.expect_probability,
            min_entropy=float(self._min_entropy_sum) / len(self._tokens) if request.intervention else None,
        )

    def _attention(self) -> Attention:
        return Attention(
            layers=self._layers,
            prompt=self._mean_by_span("prompt"),
            visible=self._mean_by_span("visible"),
            reply=self._mean_by_span("reply", rows=len(self._tokens) - 1),
            answer=self._mean_by_span("answer"),
            rows={} if self.trace is None else {"rule": self.trace},
        )

    def _mean_by_span(self, name: str, rows: int = 1) -> PerSpan:
        """Return by span the mean of a measurement that was summed over `rows`, or nothing if it was not made."""
        if name not in self._measured:
            return {}
        return dict(zip(self.request.prompt.spans, (self._measured[name] / rows).cpu().numpy(), strict=True))


NewBuilder = Callable[[Request], ReplyBuilder]


@dataclass(slots=True)
class _RunningGroup:
    """A prefix group while it decodes."""

    runner: GroupRunner
    builders: Sequence[ReplyBuilder]
    started_at: float
    running: list[int]  # These sequences have not ended.
    newest_tokens: list[int] = field(default_factory=list)  # There is one for each running sequence.

    def choose_tokens(self, output: PassOutput) -> Iterator[Reply]:
        """Extend each running sequence by one token, and yield the replies that end with it."""
        output.require_finite()
        chosen = [
            self.builders[sequence].choose(logits)
            for sequence, logits in zip(self.running, output.logits, strict=True)
        ]
        tokens = dict(zip(self.running, torch.stack(chosen).tolist(), strict=True))
        for row, (sequence, token) in enumerate(tokens.items()):
            builder = self.builders[sequence]
            builder.append(token, output, row)
            if builder.finish:
                yield builder.build(latency_s=time.perf_counter() - self.started_at)
        self.running = [sequence for sequence in tokens if not self.builders[sequence].finish]
        self.newest_tokens = [tokens[sequence] for sequence in self.running]


@torch.inference_mode()
def decode(scheduler: BatchScheduler, batch: DecodeBatch, new_builder: NewBuilder) -> Iterator[Reply]:
    """Generate the replies of a decode batch, and yield each as it ends."""
    started_at = time.perf_counter()
    groups = []
    for prefix_group, (runner, output) in zip(batch, scheduler.start(batch), strict=True):
        builders = [new_builder(request) for request in prefix_group.requests]
        _record_traces(runner, builders)
        _score_expected_tokens(runner, builders, output)
        group = _RunningGroup(runner, builders, started_at, running=list(range(len(builders))))
        groups.append(group)
        yield from group.choose_tokens(output)
    while groups := [group for group in groups if group.running]:
        outputs = scheduler.advance(
            [NextTokens(group.runner, group.running, group.newest_tokens) for group in groups]
        )
        for group, output in zip(groups, outputs, strict=True):
            yield from group.choose_tokens(output)


@torch.inference_mode()
def teacher_force(
    scheduler: BatchScheduler, group: PrefixGroup, builders: Sequence[ReplyBuilder]
) -> list[Reply]:
    """Measure the attention along each request's forced tokens, and count those that the model would choose too."""
    forced = {sequence: request.forced_tokens or () for sequence, request in enumerate(group.requests)}
    matches = [0] * len(builders)

    def record(rows: list[tuple[int, int]], output: PassOutput) -> None:
        output.require_finite()
        predictions = output.logits.argmax(-1).tolist()
        for row, ((sequence, index), predicted) in enumerate(zip(rows, predictions, strict=True)):
            token = forced[sequence][index] if forced[sequence] else None
            # Where the token is unknown, the row that predicts it is still measured.
            builders[sequence].append(predicted if token is None else token, output, row)
            matches[sequence] += token == predicted

    ((runner, prompt_output),) = scheduler.start([group])
    record([(sequence, 0) for sequence in forced], prompt_output)
    for rows, output in _feed_known_tokens(runner, forced):
        record(rows, output)
    return [
        replace(builder.build(latency_s=0), matching_tokens=count)
        for builder, count in zip(builders, matches, strict=True)
    ]


def _feed_known_tokens(
    runner: GroupRunner, continuations: Mapping[int, Sequence[int | None]]
) -> Iterator[tuple[list[tuple[int, int]], PassOutput]]:
    """Append each sequence's continuation but for its last token, in as few passes as the runner allows.

    Yield each pass's output, after the (sequence, index) of the continuation's token that each row predicts.
    """
    predicted = [
        (sequence, index) for sequence, tokens in continuations.items() for index in range(1, len(tokens))
    ]
    for start in range(0, len(predicted), runner.max_forced_tokens):
        rows = predicted[start : start + runner.max_forced_tokens]
        # Only a continuation's last token may be unknown, and that one is never fed.
        tokens = [cast(int, continuations[sequence][index - 1]) for sequence, index in rows]
        yield rows, runner.advance([sequence for sequence, _ in rows], tokens)


def _record_traces(runner: GroupRunner, builders: Sequence[ReplyBuilder]) -> None:
    for sequence, builder in enumerate(builders):
        if builder.request.intervention and builder.request.intervention.traced:
            builder.trace = runner.interventions.trace(sequence)


def _score_expected_tokens(
    runner: GroupRunner, builders: Sequence[ReplyBuilder], prompt_output: PassOutput
) -> None:
    """Record the probability that each reply starts with its intervention's `expect` tokens."""
    expected = {
        sequence: builder.request.intervention.expect
        for sequence, builder in enumerate(builders)
        if builder.request.intervention and builder.request.intervention.expect
    }
    log_probabilities = {
        sequence: prompt_output.logits[sequence].log_softmax(-1)[tokens[0]]
        for sequence, tokens in expected.items()
    }
    for rows, output in _feed_known_tokens(runner, expected):
        for (sequence, index), logits in zip(rows, output.logits, strict=True):
            of_token = logits.log_softmax(-1)[expected[sequence][index]]
            log_probabilities[sequence] = log_probabilities[sequence] + of_token
    if any(len(tokens) > 1 for tokens in expected.values()):
        runner.rewind_to_prompts()
    for sequence, log_probability in log_probabilities.items():
        builders[sequence].expect_probability = log_probability.double().exp().item()
