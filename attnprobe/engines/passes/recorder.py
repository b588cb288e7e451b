"""What one cache is given in a forward pass, and the attention that is recorded on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnprobe.attention.intercept import refusal
from attnprobe.attention.layer import LayerCall
from attnprobe.attention.mask import LazyMask
from attnprobe.attention.spans import SpanTable
from attnprobe.engines.passes.steerer import Steer
from attnprobe_harness.errors import InputError


@dataclass(frozen=True, slots=True)
class Rows:
    tokens: Sequence[int]
    positions: Sequence[int]
    cache: Any
    spans: SpanTable
    measured: int = 1  # how many of the last rows
    branches: tuple[Tensor, Tensor] | None = None  # each slot's position and owner, in a shared cache
    steer: Steer | None = None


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


@dataclass(frozen=True, slots=True)
class _Written:
    """A layer's new keys and values, and all that its cache then held."""

    new_key: Tensor
    new_value: Tensor
    key: Tensor
    value: Tensor
    end: int


class Recorder:
    def __init__(self, rows: Rows, model_name: str) -> None:
        self._rows, self._model_name = rows, model_name
        self._masks: dict[LazyMask, LazyMask] = {}
        self._visible: dict[LazyMask, Tensor] = {}
        self._recorded: dict[int, tuple[Tensor, Tensor]] = {}
        self._written: list[_Written] = []

    def attend(self, call: LayerCall) -> Tensor:
        """The layer's output, where the model has read and written the rows' cache itself."""
        return self._attend(call, call.mask.queries, call.mask.keys)

    def attend_part(self, call: LayerCall, own: slice) -> Tensor:
        """The output of its `own` rows in a pass that several caches share, and that the model saw none of."""
        held = self._write(call, own)
        part, end = replace(call, query=call.query[:, :, own], key=held.key, value=held.value), held.end
        return self._attend(
            part, range(end - len(self._rows.tokens), end), range(end - held.key.shape[2], end)
        )

    def step(self, logits: Tensor) -> Step:
        if not self._recorded:
            raise refusal(self._model_name, "it has no softmax attention layer")
        layers = sorted(self._recorded)
        mass, visible = ([self._recorded[at][part].to(logits.device) for at in layers] for part in (0, 1))
        if len({layer.shape for layer in mass}) > 1:
            raise refusal(self._model_name, "its layers differ in their number of heads")
        masses, counts = torch.cat(mass).permute(2, 3, 0, 1), torch.cat(visible).permute(1, 2, 0)
        return Step(logits[-self._rows.measured :].float(), masses, counts, layers)

    def _write(self, call: LayerCall, own: slice) -> _Written:
        """A layer that is handed an earlier layer's keys has no cache of its own, and reads that layer's."""
        for earlier in self._written:
            if earlier.new_key is call.key and earlier.new_value is call.value:
                return earlier
        cache = self._rows.cache
        key, value = cache.update(call.key[:, :, own], call.value[:, :, own], call.layer)
        self._written.append(_Written(call.key, call.value, key, value, cache.get_seq_length(call.layer)))
        return self._written[-1]

    def _attend(self, call: LayerCall, queries: range, keys: range) -> Tensor:
        rows = self._rows
        if call.layer in self._recorded:
            raise refusal(self._model_name, f"layer {call.layer} attends twice in one pass")
        if call.mask not in self._masks:
            mask = replace(call.mask, queries=queries, keys=keys)
            if rows.branches is not None:
                mask = mask.branched(*(part.to(mask.device) for part in rows.branches))
            self._masks[call.mask] = mask
        call.mask = self._masks[call.mask]
        if rows.steer:
            rows.steer(call)
        members = rows.spans.members(keys, call.key.device)
        measured = slice(len(queries) - rows.measured, len(queries))
        if call.mask not in self._visible:
            self._visible[call.mask] = call.visible(measured, members)
        if measured.start or call.value.dtype == torch.float16:  # in which a long context's weights underflow
            output, mass = call.output(), call.span_mass(measured, members)
        else:
            output, mass = call.output_and_mass(members)
        self._recorded[call.layer] = mass, self._visible[call.mask]
        return output
