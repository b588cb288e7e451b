"""The fast path: prefixes are computed once, and a context's questions decode together on one cache."""

from collections.abc import Sequence

import numpy as np
import torch

from attnprobe.attention.spans import SpanTable
from attnprobe.engines.passes.cache import PrefixCache
from attnprobe.engines.passes.forward import Forward
from attnprobe.engines.passes.recorder import Rows, Step
from attnprobe.engines.passes.steerer import Steerer
from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.prompts.prompt import Prompt, Spans, shared_length
from attnprobe_harness.prompts.tokenizer import TokenIds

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
        self._slots_are_positions = True

    def pack_size(self, requests: Sequence[Request]) -> int:
        return max(min(BRANCH_SLOTS // max(map(_slots, requests)), MAX_BRANCHES), 1)

    def holds_of(self, context: TokenIds) -> int:
        """How many of its tokens need not be computed again."""
        shared = shared_length(self._cached, context)
        return shared if self._cache.can_rewind(shared) else 0

    def forked(self) -> "PackedPass":
        """Another lane, which copies what it needs of this one's context when it starts."""
        fork = PackedPass(self._forward, self._cache.forked())
        fork._cached = self._cached
        return fork

    def emptied(self) -> "PackedPass":
        return PackedPass(self._forward, PrefixCache(self._cache))

    def start(self, requests: Sequence[Request], upcoming: TokenIds | None) -> Step:
        """`upcoming` is the context that will be asked for next."""
        return self._forward.measure(self.first_rows(requests, upcoming))[0]

    def first_rows(self, requests: Sequence[Request], upcoming: TokenIds | None) -> Rows:
        """Caches the context, and returns the questions."""
        prompts = [request.prompt for request in requests]
        context = prompts[0].context[: min(map(_shared_length, requests))]
        # Each prompt's last token goes at the end of the pack, so that the measured rows lie together.
        order = [
            (b, at) for b, request in enumerate(requests) for at in _own_positions(request, len(context))[:-1]
        ]
        order += [(b, len(prompt) - 1) for b, prompt in enumerate(prompts)]
        spans = _spans_in_slots(prompts, len(context), order)
        self._spans, self.steerer = SpanTable(spans), Steerer(requests, spans, self._forward.rotation)
        self._cache.reserve(slots_needed(requests))
        self._prefill(context, upcoming)
        self._cache.set_branching(True)
        self._positions = torch.arange(len(context), device=self._forward.device)
        self._owners = torch.full_like(self._positions, -1)
        self._prompt_ends, self._prompt_slots = [len(prompt) for prompt in prompts], len(context) + len(order)
        self._next_position = self._prompt_ends.copy()
        self._slots_are_positions = len(prompts) == 1 and not requests[0].hidden
        tokens = [_token_at(prompts[b], at) for b, at in order]
        return self._rows(tokens, [at for _, at in order], [b for b, _ in order], len(prompts))

    def advance(self, branches: Sequence[int], tokens: Sequence[int]) -> Step:
        return self._forward.measure(self.next_rows(branches, tokens))[0]

    def next_rows(self, branches: Sequence[int], tokens: Sequence[int]) -> Rows:
        """A branch is named once for each of its tokens."""
        positions = []
        for branch in branches:
            positions.append(self._next_position[branch])
            self._next_position[branch] += 1
        return self._rows(tokens, positions, branches, len(branches))

    def forget_replies(self) -> None:
        """Goes back to where `start` ended."""
        self._cache.rewind(slots := self._prompt_slots)
        self._positions, self._owners = self._positions[:slots], self._owners[:slots]
        self._next_position = self._prompt_ends.copy()

    def _rows(
        self, tokens: Sequence[int], positions: Sequence[int], owners: Sequence[int], last: int
    ) -> Rows:
        self._positions = torch.cat([self._positions, self._positions.new_tensor(positions)])
        self._owners = torch.cat([self._owners, self._owners.new_tensor(owners)])
        branches = None if self._slots_are_positions else (self._positions, self._owners)
        steer = self.steerer.for_pass(owners, positions)
        return Rows(tokens, positions, self._cache, self._spans, last, branches, steer)

    def _prefill(self, context: TokenIds, upcoming: TokenIds | None) -> None:
        self._cache.set_branching(False)
        self._cache.rewind(done := self.holds_of(context))
        fork = shared_length(context, upcoming) if upcoming is not None and self._cache.has_windows else 0
        chunk = prefill_chunk(self._forward.device)
        if fork >= done:
            self._feed(context, done, fork, chunk)
            self._cache.bookmark()
        self._feed(context, max(done, fork), len(context), chunk)
        self._cached = context

    def _feed(self, context: TokenIds, start: int, stop: int, chunk: int) -> None:
        for at in range(start, stop, chunk):
            self._forward.feed(context[at : min(at + chunk, stop)].tolist(), at, self._cache)


def prefill_chunk(device: torch.device) -> int:
    return PREFILL_CHUNK.get(device.type, DEFAULT_PREFILL_CHUNK)


def slots_needed(pack: Sequence[Request]) -> int:
    return min(map(_shared_length, pack)) + rows_needed(pack) + sum(map(reply_slots, pack))


def rows_needed(pack: Sequence[Request]) -> int:
    """Those that follow the shared context, and are computed in one pass."""
    shared = min(map(_shared_length, pack))
    return sum(len(_own_positions(request, shared)) for request in pack)


def _shared_length(request: Request) -> int:
    """Hiding a token changes every later key, so the shared context ends before the first one."""
    hidden = request.prompt.spans[request.hidden] if request.hidden else []
    return min([len(request.prompt.context), *(start for start, _ in hidden)])


def _own_positions(request: Request, shared: int) -> list[int]:
    """Those of its branch. A token that no row may see affects nothing, so it is not computed at all."""
    kept = np.ones(len(request.prompt) - shared, dtype=bool)
    for start, stop in request.prompt.spans[request.hidden] if request.hidden else ():
        kept[start - shared : stop - shared] = False
    kept[-1] = True  # it gives the first logits
    return (np.flatnonzero(kept) + shared).tolist()


def _token_at(prompt: Prompt, position: int) -> int:
    shared = len(prompt.context)
    return int(prompt.context[position] if position < shared else prompt.tail[position - shared])


def _slots(request: Request) -> int:
    return len(_own_positions(request, _shared_length(request))) + reply_slots(request)


def reply_slots(request: Request) -> int:
    return max(request.max_tokens, len(request.intervention.expect) if request.intervention else 0)


def _spans_in_slots(prompts: Sequence[Prompt], shared: int, order: Sequence[tuple[int, int]]) -> Spans:
    """One table serves every branch, since the mask hides the other branches' questions."""
    spans: Spans = {}
    for name, ranges in prompts[0].spans.items():
        spans[name] = [(start, min(stop, shared)) for start, stop in ranges if start < shared]
        for slot, (branch, at) in enumerate(order, shared):
            if any(start <= at < stop for start, stop in prompts[branch].spans[name]):
                spans[name].append((slot, slot + 1))
    return spans
