"""One reply while it is being written."""

from collections.abc import Collection
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from attnprobe.engines.decoding.json_guide import JsonGuide
from attnprobe.engines.decoding.sampler import next_token
from attnprobe.engines.passes.recorder import Step
from attnprobe.engines.reply_text import reply_text
from attnprobe_harness.backends.attention import Attention, PerSpan
from attnprobe_harness.backends.protocol import Finish, Reply, Request
from attnprobe_harness.scoring.reasoning import Splitter

RECENT_TOKENS = 24  # enough to hold any marker that closes reasoning


class Branch:
    def __init__(
        self,
        request: Request,
        tokenizer: Any,
        end_tokens: Collection[int],
        guide: JsonGuide | None,
        splitter: Splitter,
    ) -> None:
        self.request = request
        self._random = Random(request.seed)
        self._guide = guide
        self._splitter = splitter
        self.finish: Finish | None = None
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens
        self._recent = RECENT_TOKENS + max((len(stop.encode()) for stop in request.stop), default=0)
        self._tokens: list[int] = []
        self._layers: list[int] = []
        self._mass: dict[str, Tensor] = {}
        self._doubt: Tensor | float = 0.0
        self.trace: NDArray[np.float32] | None = None
        self.expect_probability: float | None = None

    def choose(self, logits: Tensor) -> Tensor:
        if self.request.intervention:
            self._doubt = self._doubt - logits.log_softmax(-1).max()
        allowed = self._guide.constrain(logits) if self._guide else logits
        return next_token(allowed, self.request.sampling, self._random)

    def append(self, token: int, step: Step, row: int) -> None:
        """`row` of `step` is the position that chose `token`."""
        mass = step.mass[row]
        if not self._tokens:
            self._mass, self._layers = {"prompt": mass, "visible": step.visible[row]}, step.layers
        else:
            self._mass["reply"] = self._mass.get("reply", 0) + mass
        self._tokens.append(token)
        if token in self._end_tokens:
            self.finish = "stop"
            return
        if self._guide:
            self._guide.advance(token)
        recent = reply_text(self._tokenizer, self._tokens[-self._recent :], (), ())
        if "answer" not in self._mass and self._splitter.answer_follows_reasoning(recent):
            self._mass["answer"] = mass
        if any(stop in recent for stop in self.request.stop):
            self.finish = "stop"
        elif len(self._tokens) >= self.request.max_tokens:
            self.finish = "length"

    def reply(self, latency_s: float) -> Reply:
        text = reply_text(self._tokenizer, self._tokens, self._end_tokens, self.request.stop)
        measured = self.attention() if self.request.prompt.spans else None
        doubt = float(self._doubt) / len(self._tokens) if self.request.intervention else None
        finish = self.finish or "length"  # a given reply may just end
        reply = Reply(self.request, text, finish, latency_s, len(self._tokens), self._tokens, measured)
        return replace(reply, expect_probability=self.expect_probability, min_entropy=doubt)

    def attention(self) -> Attention:
        return Attention(
            layers=self._layers,
            prompt=self._per_span("prompt"),
            visible=self._per_span("visible"),
            reply=self._per_span("reply", rows=len(self._tokens) - 1),
            answer=self._per_span("answer"),
            rows={} if self.trace is None else {"rule": self.trace},
        )

    def _per_span(self, group: str, rows: int = 1) -> PerSpan:
        if group not in self._mass:
            return {}
        return dict(zip(self.request.prompt.spans, (self._mass[group] / rows).cpu().numpy(), strict=True))
