"""Takes a pack of branches to their ends: on tokens that they choose, or on tokens that are given."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import cast

import torch

from attnprobe.engines.branch import Branch
from attnprobe.engines.choose_pass import Passes
from attnprobe.engines.forward import Step
from harness.backends.protocol import Reply
from harness.prompts.tokenizer import TokenIds


@torch.inference_mode()
def decode(passes: Passes, pack: Sequence[Branch], upcoming: TokenIds | None) -> Iterator[Reply]:
    began = time.perf_counter()
    running = list(range(len(pack)))
    step = passes.start([branch.request for branch in pack], upcoming)
    _measure_prompts(passes, pack, step)
    while True:
        step.require_finite()
        chosen = [pack[index].choose(logits) for index, logits in zip(running, step.logits, strict=True)]
        tokens = torch.stack(chosen).tolist()
        for row, index in enumerate(running):
            pack[index].append(tokens[row], step, row)
            if pack[index].finish:
                yield pack[index].reply(time.perf_counter() - began)
        tokens = [token for index, token in zip(running, tokens, strict=True) if not pack[index].finish]
        running = [index for index in running if not pack[index].finish]
        if not running:
            return
        step = passes.advance(running, tokens)


def _measure_prompts(passes: Passes, pack: Sequence[Branch], first: Step) -> None:
    """What an intervention asks for beside the reply."""
    plans = {index: plan for index, branch in enumerate(pack) if (plan := branch.request.intervention)}
    for index, plan in plans.items():
        if plan.traced:
            pack[index].trace = passes.steerer.trace(index)
    expected = {index: plan.expect for index, plan in plans.items() if plan.expect}
    totals = {index: first.logits[index].log_softmax(-1)[tokens[0]] for index, tokens in expected.items()}
    later = [(index, at) for index, tokens in expected.items() for at in range(1, len(tokens))]
    for fed in range(0, len(later), passes.stride):
        rows = later[fed : fed + passes.stride]
        step = passes.advance([index for index, _ in rows], [expected[index][at - 1] for index, at in rows])
        for (index, at), logits in zip(rows, step.logits, strict=True):
            totals[index] = totals[index] + logits.log_softmax(-1)[expected[index][at]]
    if later:
        passes.forget_replies()
    for index, total in totals.items():
        pack[index].expect_probability = total.double().exp().item()


@torch.inference_mode()
def follow(
    passes: Passes, pack: Sequence[Branch], replies: Sequence[Sequence[int | None]], upcoming: TokenIds | None
) -> list[int]:
    """Gives each branch its reply, and counts the tokens of it that were the model's own first choice."""
    later = [(index, at) for index, reply in enumerate(replies) for at in range(1, len(reply))]
    rows, fed, same = [(index, 0) for index in range(len(pack))], 0, [0] * len(pack)
    step = passes.start([branch.request for branch in pack], upcoming)
    while True:
        step.require_finite()
        for row, ((index, at), first) in enumerate(zip(rows, step.logits.argmax(-1).tolist(), strict=True)):
            token = replies[index][at] if replies[index] else None
            pack[index].append(first if token is None else token, step, row)  # its row is measured either way
            same[index] += token == first
        rows, fed = later[fed : fed + passes.stride], fed + passes.stride
        if not rows:
            return same
        tokens = [cast(int, replies[index][at - 1]) for index, at in rows]
        step = passes.advance([index for index, _ in rows], tokens)
