"""The path for models with recurrent layers: a context is computed once, and its questions take turns on it."""

from collections.abc import Sequence

import numpy as np

from attnprobe.attention.spans import SpanTable
from attnprobe.engines.passes import cache
from attnprobe.engines.passes.forward import Forward
from attnprobe.engines.passes.hybrid_cache import HybridCache
from attnprobe.engines.passes.packed import prefill_chunk, reply_slots
from attnprobe.engines.passes.recorder import Rows, Step
from attnprobe.engines.passes.steerer import Steerer
from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.prompts.prompt import shared_length
from attnprobe_harness.prompts.tokenizer import TokenIds

SPARE_SLOTS = 1024  # so that a longer question than the first does not have the keys moved to a larger buffer


class HybridPass:
    """No mask keeps a recurrent layer from reading another question, so they cannot be packed."""

    stride = 256  # known tokens that one pass may take
    steerer: Steerer
    _request: Request

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._cache = HybridCache(forward.model.config)
        self._cached: TokenIds = np.empty(0, dtype=np.int32)
        self._spans = SpanTable({})
        self._length = 0

    def pack_size(self, requests: Sequence[Request]) -> int:
        return 1

    def start(self, requests: Sequence[Request], upcoming: TokenIds | None) -> Step:
        """`upcoming` is the context that will be asked for after this one's questions."""
        (request,) = requests
        prompt = request.prompt
        self._request, self._spans = request, SpanTable(prompt.spans)
        self.steerer = Steerer(requests, prompt.spans, self._forward.rotation)
        self._cache.reserve(len(prompt) + reply_slots(request) + SPARE_SLOTS)
        context = _marked_context(request)
        self._length = self._cache.rewind(shared_length(self._cached, context))
        self._cached = context
        for stop in _worth_saving(request, upcoming):
            if stop > self._length:
                self._feed(stop)
                self._cache.save(stop)
        return self._run(prompt.tail.tolist(), measured=1)

    def advance(self, branches: Sequence[int], tokens: Sequence[int]) -> Step:
        return self._run(tokens, measured=len(tokens))

    def forget_replies(self) -> None:
        """Goes back to where `start` ended, for the price of the question alone."""
        self.start([self._request], None)

    def _feed(self, stop: int) -> None:
        chunk = prefill_chunk(self._forward.device)
        for at in range(self._length, stop, chunk):
            tokens = self._request.prompt.context[at : min(at + chunk, stop)].tolist()
            self._forward.feed(tokens, at, self._cache, self.steerer.for_context())
        self._length = stop

    def _run(self, tokens: Sequence[int], measured: int) -> Step:
        positions = range(self._length, self._length + len(tokens))
        self._length = positions.stop
        steer = self.steerer.for_pass([0] * len(tokens), positions)
        rows = Rows(tokens, positions, self._cache, self._spans, measured, steer=steer)
        return self._forward.measure(rows)[0]


def _marked_context(request: Request) -> TokenIds:
    """Hiding a token from attention changes all that follows it, so it counts as another token."""
    marked = request.prompt.context.astype(np.int32)
    for start, stop in request.prompt.spans[request.hidden] if request.hidden else ():
        marked[start:stop] = ~request.prompt.context[start:stop]
    return marked


def _worth_saving(request: Request, upcoming: TokenIds | None) -> list[int]:
    """The context's end, the place where the next one leaves it, and a little before for those after that."""
    prompt = request.prompt
    if upcoming is None:
        return [len(prompt.context)]
    fork = shared_length(prompt.context, upcoming)
    if fork == len(prompt.context):
        # The same context comes again. It may hide the rule, and the first one that differs will have moved it.
        fork = min(prompt.position or 0, fork)
    return [fork - cache.REWIND_SLACK, fork, len(prompt.context)]
