"""One forward pass of a model, with the attention of its last rows recorded."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from attnprobe.attention.intercept import Observer, model_name, refusal
from attnprobe.attention.layer import LayerCall
from attnprobe.attention.mask import LazyMask
from attnprobe.attention.spans import SpanTable
from harness.errors import InputError


@dataclass(frozen=True, slots=True)
class Step:
    """For each sequence that is still running, what its newest position gave."""

    logits: Tensor  # [sequences, vocabulary]
    mass: Tensor  # [sequences, spans, layers, heads]
    visible: Tensor  # [sequences, spans, layers]
    layers: list[int]

    def require_finite(self) -> None:
        if not self.logits.amax(dim=-1).isfinite().all():
            raise InputError(
                "The model's logits are not finite, which float16 often causes. "
                "Set load: {dtype: bfloat16} or {dtype: float32} in its entry."
            )


class Forward:
    """Call it inside `intercept(model, forward.observe)`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.device: torch.device = model.get_input_embeddings().weight.device
        if self.device.type == "meta":  # offloaded: accelerate's hooks move the inputs
            self.device = torch.device("cpu")
        inner = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
        accepted = inspect.signature(inner.forward).parameters
        self._cache_name = next(
            (name for name in ("cache", "cache_params") if name in accepted), "past_key_values"
        )
        self._trims_logits = "logits_to_keep" in accepted
        self._rows = 0
        self._spans = SpanTable({})
        self._branches: tuple[Tensor, Tensor] | None = None
        self._steer: Observer | None = None
        self._masks: dict[LazyMask, LazyMask] = {}
        self._recorded: dict[int, tuple[Tensor, Tensor]] = {}

    def feed(self, tokens: Sequence[int], start: int, cache: Any) -> Any:
        """Extends the cache and measures nothing."""
        self._rows, self._branches, self._steer = 0, None, None
        return self._call(tokens, range(start, start + len(tokens)), cache)[1]

    def measure(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        cache: Any,
        spans: SpanTable,
        rows: int = 1,
        branches: tuple[Tensor, Tensor] | None = None,
        steer: Observer | None = None,
    ) -> tuple[Step, Any]:
        """`branches` gives each slot's position and owner, where several sequences share the cache."""
        self._rows, self._spans, self._branches, self._steer = rows, spans, branches, steer
        logits, cache = self._call(tokens, positions, cache)
        if not self._recorded:
            raise refusal(model_name(self.model), "it has no softmax attention layer")
        layers = sorted(self._recorded)
        mass, visible = ([self._recorded[layer][part].to(self.device) for layer in layers] for part in (0, 1))
        if len({layer.shape for layer in mass}) > 1:
            raise refusal(model_name(self.model), "its layers differ in their number of heads")
        step = Step(
            logits[0, -rows:].float(),
            torch.cat(mass).permute(2, 3, 0, 1),
            torch.cat(visible).permute(1, 2, 0),
            layers,
        )
        return step, cache

    def observe(self, call: LayerCall) -> None:
        if self._branches is not None:
            if call.mask not in self._masks:
                self._masks[call.mask] = call.mask.branched(
                    *(part.to(call.mask.device) for part in self._branches)
                )
            call.mask = self._masks[call.mask]
        if self._steer:
            self._steer(call)
        if self._rows:
            if call.layer in self._recorded:
                raise refusal(model_name(self.model), f"layer {call.layer} attends twice in one pass")
            queries = len(call.mask.queries)
            members = self._spans.members(call.mask.keys, call.key.device)
            self._recorded[call.layer] = call.span_mass(slice(queries - self._rows, queries), members)

    def _call(self, tokens: Sequence[int], positions: Sequence[int], cache: Any) -> tuple[Tensor, Any]:
        self._masks, self._recorded = {}, {}
        output = self.model(
            input_ids=torch.tensor([tokens], device=self.device),
            position_ids=torch.tensor([positions], device=self.device),
            use_cache=True,
            **{self._cache_name: cache},
            **({"logits_to_keep": max(self._rows, 1)} if self._trims_logits else {}),
        )
        return output.logits, getattr(output, self._cache_name, None)
