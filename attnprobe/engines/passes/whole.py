"""The slow path, for models whose answer would change with prefix reuse: one whole pass a trial."""

from collections.abc import Sequence
from typing import Any

from attnprobe.attention.rope import rope_settings
from attnprobe.attention.spans import SpanTable
from attnprobe.engines.passes.forward import Forward
from attnprobe.engines.passes.recorder import Rows, Step
from attnprobe.engines.passes.steerer import Steerer
from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.prompts.tokenizer import TokenIds


class WholePass:
    stride = 1  # a longer step would change dynamic RoPE's frequencies
    steerer: Steerer
    _request: Request

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        ropes = rope_settings(forward.model.config.get_text_config(decoder=True))
        self._dynamic = any("dynamic" in rope["rope_type"] for rope in ropes)
        self._switches = {
            rope["original_max_position_embeddings"] for rope in ropes if rope["rope_type"] == "longrope"
        }
        self._tokens: list[int] = []
        self._spans = SpanTable({})
        self.cache: Any = None

    def pack_size(self, requests: Sequence[Request]) -> int:
        return 1

    def start(self, requests: Sequence[Request], upcoming: TokenIds | None) -> Step:
        (request,) = requests
        self._tokens, self._spans = request.prompt.token_ids.tolist(), SpanTable(request.prompt.spans)
        self._request, self.steerer = request, Steerer(requests, request.prompt.spans, self._forward.rotation)
        if self._dynamic:
            # Dynamic RoPE keeps the frequencies of the longest prompt so far, until a short one resets it.
            self._forward.feed(self._tokens[:1], 0, None)
        return self._run(0)

    def advance(self, branches: Sequence[int], tokens: Sequence[int]) -> Step:
        cached = len(self._tokens)
        self._tokens += tokens
        # Past this length longrope changes its frequencies, and the cached keys no longer match them.
        return self._run(0 if cached in self._switches else cached)

    def forget_replies(self) -> None:
        """Goes back to where `start` ended."""
        self.start([self._request], None)

    def _run(self, start: int) -> Step:
        if start == 0:
            self.cache = None
        elif self.cache is None:  # the model keeps none
            start = 0
        positions = range(start, len(self._tokens))
        steer = self.steerer.for_pass([0] * len(positions), positions)
        step, self.cache = self._forward.measure(
            Rows(self._tokens[start:], positions, self.cache, self._spans, steer=steer)
        )
        return step
