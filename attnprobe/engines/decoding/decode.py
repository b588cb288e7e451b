"""Takes packs of branches to their ends: on tokens that they choose, or on tokens that are given."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import torch

from attnprobe.engines.decoding.branch import Branch
from attnprobe.engines.passes.lanes import Lane, Lanes, Pack, Wave
from attnprobe.engines.passes.recorder import Step
from attnprobe_harness.backends.protocol import Reply, Request


@dataclass(slots=True)
class _Running:
    lane: Lane
    pack: Sequence[Branch]
    began: float
    indices: list[int]  # of the branches that have not ended
    tokens: list[int] = field(default_factory=list)  # the newest of each

    def take(self, step: Step) -> Iterator[Reply]:
        step.require_finite()
        chosen = [self.pack[at].choose(logits) for at, logits in zip(self.indices, step.logits, strict=True)]
        newest = dict(zip(self.indices, torch.stack(chosen).tolist(), strict=True))
        for row, (index, token) in enumerate(newest.items()):
            self.pack[index].append(token, step, row)
            if self.pack[index].finish:
                yield self.pack[index].reply(time.perf_counter() - self.began)
        self.indices = [index for index in newest if not self.pack[index].finish]
        self.tokens = [newest[index] for index in self.indices]


@torch.inference_mode()
def decode(lanes: Lanes, wave: Wave, branch: Callable[[Request], Branch]) -> Iterator[Reply]:
    began, started = time.perf_counter(), []
    for pack, (lane, step) in zip(wave, lanes.start(wave), strict=True):
        branches = [*map(branch, pack.requests)]
        started.append(_Running(lane, branches, began, [*range(len(branches))]))
        _measure_prompts(lane, branches, step)
        yield from started[-1].take(step)
    while started := [running for running in started if running.indices]:
        steps = lanes.advance([(running.lane, running.indices, running.tokens) for running in started])
        for running, step in zip(started, steps, strict=True):
            yield from running.take(step)


def _measure_prompts(lane: Lane, pack: Sequence[Branch], first: Step) -> None:
    """What an intervention asks for beside the reply."""
    plans = {index: plan for index, branch in enumerate(pack) if (plan := branch.request.intervention)}
    for index, plan in plans.items():
        if plan.traced:
            pack[index].trace = lane.steerer.trace(index)
    expected = {index: plan.expect for index, plan in plans.items() if plan.expect}
    totals = {index: first.logits[index].log_softmax(-1)[tokens[0]] for index, tokens in expected.items()}
    later = [(index, at) for index, tokens in expected.items() for at in range(1, len(tokens))]
    for fed in range(0, len(later), lane.stride):
        rows = later[fed : fed + lane.stride]
        step = lane.advance([index for index, _ in rows], [expected[index][at - 1] for index, at in rows])
        for (index, at), logits in zip(rows, step.logits, strict=True):
            totals[index] = totals[index] + logits.log_softmax(-1)[expected[index][at]]
    if later:
        lane.forget_replies()
    for index, total in totals.items():
        pack[index].expect_probability = total.double().exp().item()


@torch.inference_mode()
def follow(lanes: Lanes, pack: Pack, branches: Sequence[Branch]) -> list[Reply]:
    """Gives each branch its reply, and counts the tokens of it that were the model's own first choice."""
    replies = [request.forced_tokens or () for request in pack.requests]
    later = [(index, at) for index, reply in enumerate(replies) for at in range(1, len(reply))]
    rows, fed, same = [(index, 0) for index in range(len(branches))], 0, [0] * len(branches)
    ((lane, step),) = lanes.start([pack])
    while True:
        step.require_finite()
        for row, ((index, at), first) in enumerate(zip(rows, step.logits.argmax(-1).tolist(), strict=True)):
            token = replies[index][at] if replies[index] else None
            # Its row is measured either way.
            branches[index].append(first if token is None else token, step, row)
            same[index] += token == first
        rows, fed = later[fed : fed + lane.stride], fed + lane.stride
        if not rows:
            return [
                replace(branch.reply(0), matching_tokens=n) for branch, n in zip(branches, same, strict=True)
            ]
        tokens = [cast(int, replies[index][at - 1]) for index, at in rows]
        step = lane.advance([index for index, _ in rows], tokens)
