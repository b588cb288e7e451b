"""Lets several short contexts decode in the same passes, each on a cache of its own."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, pairwise

import numpy as np

from attnprobe.engines.passes.forward import Forward
from attnprobe.engines.passes.hybrid import HybridPass
from attnprobe.engines.passes.packed import PackedPass, rows_needed, slots_needed
from attnprobe.engines.passes.recorder import Rows, Step
from attnprobe.engines.passes.whole import WholePass
from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.prompts.tokenizer import TokenIds

# What the packs of a wave may hold between them. A longer context runs alone, so it needs only one cache.
WAVE_SLOTS = 16_384
WAVE_BYTES = 1 << 30
WAVE_ROWS = 2048
WAVE_BRANCHES = 128

Lane = PackedPass | HybridPass | WholePass
Move = tuple[Lane, Sequence[int], Sequence[int]]  # a lane's running branches, and their next tokens


@dataclass(frozen=True, slots=True)
class Pack:
    requests: list[Request]  # on one context, with the same spans measured and hidden
    upcoming: TokenIds | None  # the context that will be asked for after that one


Wave = list[Pack]


class Lanes:
    """`slots` is the room for a wave. With none, the packs take turns in the `first` lane."""

    def __init__(self, forward: Forward, first: Lane, slots: int = 0) -> None:
        self._forward, self._lanes, self._slots = forward, [first], slots

    def waves(self, requests: Iterable[Request], upcoming: TokenIds | None) -> Iterator[Wave]:
        """`upcoming` is the context that will be asked for after them all."""
        wave: Wave = []
        taken = np.zeros(3)
        for pack in self._packs(requests, upcoming):
            needed = slots_needed(pack.requests), rows_needed(pack.requests), len(pack.requests)
            if wave and (taken + needed > (self._slots, WAVE_ROWS, WAVE_BRANCHES)).any():
                yield wave
                wave, taken = [], np.zeros(3)
            taken += needed
            wave.append(pack)
        if wave:
            yield wave

    def start(self, wave: Wave) -> list[tuple[Lane, Step]]:
        """Each pack goes on from the cache that holds the most of its context."""
        useful = [self._nearest(pack) for pack in wave]
        self._lanes = [lane for lane in self._lanes if lane in useful]
        if len(wave) == 1:
            return [(useful[0], useful[0].start(wave[0].requests, wave[0].upcoming))]
        questions: dict[PackedPass, Rows] = {}
        for pack in wave:
            lane = self._nearest(pack)
            assert isinstance(lane, PackedPass)
            if lane in questions:
                self._lanes.append(lane := lane.forked())
            questions[lane] = lane.first_rows(pack.requests, pack.upcoming)
        return list(zip(questions, self._forward.measure_together([*questions.values()]), strict=True))

    def advance(self, moves: Sequence[Move]) -> list[Step]:
        if len(moves) == 1:
            return [lane.advance(branches, tokens) for lane, branches, tokens in moves]
        return self._forward.measure_together(
            [lane.next_rows(*rest) for lane, *rest in moves if isinstance(lane, PackedPass)]
        )

    def narrow(self) -> None:
        """Starts afresh with one cache for all, after a wave has run out of memory."""
        first = self._lanes[0]
        assert isinstance(first, PackedPass)
        self._lanes, self._slots = [first.emptied()], 0

    def _nearest(self, pack: Pack) -> Lane:
        context = pack.requests[0].prompt.context
        return max(self._lanes, key=lambda lane: isinstance(lane, PackedPass) and lane.holds_of(context))

    def _packs(self, requests: Iterable[Request], upcoming: TokenIds | None) -> Iterator[Pack]:
        groups = groupby(
            requests,
            lambda r: (id(r.prompt.context), tuple(r.prompt.spans), r.hidden, r.forced_tokens is None),
        )
        for alike, after in pairwise(chain((list(group) for _, group in groups), [[]])):
            size, following = self._lanes[0].pack_size(alike), after[0].prompt.context if after else upcoming
            yield from (Pack(alike[start : start + size], following) for start in range(0, len(alike), size))
