"""The fast path: prefixes are computed once, and a context's questions decode together on one cache."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from attnprobe.attention.spans import SpanTable
from attnprobe.engines.cache import PrefixCache
from attnprobe.engines.forward import Forward, Step
from attnprobe.engines.steerer import CONTEXT, Steerer
from harness.backends.protocol import Request
from harness.prompts.prompt import Prompt, Spans, shared_length
from harness.prompts.tokenizer import TokenIds

PREFILL_CHUNK = {"cpu": 1024}
DEFAULT_PREFILL_CHUNK = 8192
MAX_BRANCHES = 64
BRANCH_SLOTS = 8192  # every branch attends over all of a pack's slots, masked or not


class PackedPass:
    """Each question is a branch behind the context. A mask keeps the branches from seeing each other."""

    stride = 256  # known tokens that one pass may take
    steerer: Steerer

    def __init__(self, forward: Forward, cache: PrefixCache) -> None:
        self._forward = forward
        self._cache = cache
        self._cached: TokenIds = np.empty(0, dtype=np.int32)
        self._spans = SpanTable({})
        self._positions = self._owners = torch.empty(0, dtype=torch.long)
        self._next_position: list[int] = []
        self._prompt_ends: list[int] = []
        self._prompt_slots = 0

    def pack_size(self, requests: Sequence[Request]) -> int:
        return max(min(BRANCH_SLOTS // max(map(_slots, requests)), MAX_BRANCHES), 1)

    def start(self, requests: Sequence[Request], upcoming: TokenIds | None) -> Step:
        """`upcoming` is the context that will be asked for next."""
        context, prompts = requests[0].prompt.context, [request.prompt for request in requests]
        # Each prompt's last token goes at the end of the pack, so that the measured rows lie together.
        order = [(b, at) for b, prompt in enumerate(prompts) for at in range(len(context), len(prompt) - 1)]
        order += [(b, len(prompt) - 1) for b, prompt in enumerate(prompts)]
        spans = _spans_in_slots(prompts, order)
        self._spans, self.steerer = SpanTable(spans), Steerer(requests, spans)
        self._cache.reserve(len(context) + sum(map(_slots, requests)))
        self._prefill(context, _as_cached(requests[0]), upcoming)
        self._cache.set_branching(True)
        self._positions = torch.arange(len(context), device=self._forward.device)
        self._owners = torch.full_like(self._positions, CONTEXT)
        self._prompt_ends, self._prompt_slots = [len(prompt) for prompt in prompts], len(context) + len(order)
        self._next_position = self._prompt_ends.copy()
        tokens = [int(prompts[b].tail[at - len(context)]) for b, at in order]
        return self._run(tokens, [at for _, at in order], [b for b, _ in order], len(prompts))

    def advance(self, branches: Sequence[int], tokens: Sequence[int]) -> Step:
        """A branch is named once for each of its tokens."""
        positions = []
        for branch in branches:
            positions.append(self._next_position[branch])
            self._next_position[branch] += 1
        return self._run(tokens, positions, branches, len(branches))

    def forget_replies(self) -> None:
        """Goes back to where `start` ended."""
        slots = self._cache.rewind(self._prompt_slots)
        assert slots == self._prompt_slots
        self._positions, self._owners = self._positions[:slots], self._owners[:slots]
        self._next_position = self._prompt_ends.copy()

    def _run(self, tokens: Sequence[int], positions: Sequence[int], owners: Sequence[int], rows: int) -> Step:
        self._positions = torch.cat([self._positions, self._positions.new_tensor(positions)])
        self._owners = torch.cat([self._owners, self._owners.new_tensor(owners)])
        branches = (self._positions, self._owners) if len(self._next_position) > 1 else None
        steer = self.steerer.observer(owners, positions)
        return self._forward.measure(tokens, positions, self._cache, self._spans, rows, branches, steer)[0]

    def _prefill(self, context: TokenIds, as_cached: TokenIds, upcoming: TokenIds | None) -> None:
        self._cache.set_branching(False)
        done = self._cache.rewind(shared_length(self._cached, as_cached))
        fork = shared_length(context, upcoming) if upcoming is not None and self._cache.has_windows else 0
        chunk = PREFILL_CHUNK.get(self._forward.device.type, DEFAULT_PREFILL_CHUNK)
        if fork >= done:
            self._feed(context, done, fork, chunk)
            self._cache.bookmark()
        self._feed(context, max(done, fork), len(context), chunk)
        self._cached = as_cached

    def _feed(self, context: TokenIds, start: int, stop: int, chunk: int) -> None:
        for at in range(start, stop, chunk):
            tokens = context[at : min(at + chunk, stop)].tolist()
            steer = self.steerer.observer([CONTEXT] * len(tokens), range(at, at + len(tokens)))
            self._forward.feed(tokens, at, self._cache, steer)


def _as_cached(request: Request) -> TokenIds:
    """Hiding a token changes every later key, so it counts as another token when prefixes are compared."""
    tokens = request.prompt.context.copy()
    for start, stop in request.prompt.spans[request.hidden] if request.hidden else ():
        tokens[start:stop] = ~request.prompt.context[start:stop]
    return tokens


def _slots(request: Request) -> int:
    expected = len(request.intervention.expect) if request.intervention else 0
    return len(request.prompt.tail) + max(request.max_tokens, expected)


def _spans_in_slots(prompts: Sequence[Prompt], order: Sequence[tuple[int, int]]) -> Spans:
    """One table serves every branch, since the mask hides the other branches' questions."""
    shared = len(prompts[0].context)
    spans: Spans = {}
    for name, ranges in prompts[0].spans.items():
        spans[name] = [(start, min(stop, shared)) for start, stop in ranges if start < shared]
        for slot, (branch, at) in enumerate(order, shared):
            if any(start <= at < stop for start, stop in prompts[branch].spans[name]):
                spans[name].append((slot, slot + 1))
    return spans
