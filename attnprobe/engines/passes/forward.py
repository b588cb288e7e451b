"""Runs one forward pass of a model, on one KV cache or on several, and records the attention in it."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from attnprobe.attention.errors import cannot_measure
from attnprobe.attention.intercept import Attender, input_device, model_name
from attnprobe.attention.layer import LayerCall
from attnprobe.attention.mask import LazyMask
from attnprobe.attention.rope import KeyRotation
from attnprobe.attention.spans import SpanTable
from attnprobe.attention.steering import LayerEdit
from attnprobe.engines.passes.cpu_matmul import CpuMatmul
from attnprobe.engines.passes.kv_cache import last_cached_layer, passthrough_cache
from attnprobe_harness.errors import InputError


@dataclass(frozen=True, slots=True)
class PassInput:
    """The rows that one forward pass adds to one KV cache."""

    tokens: Sequence[int]
    positions: Sequence[int]
    cache: Any
    spans: SpanTable  # They index the cache's slots.
    measured_rows: int = 1  # Logits and attention are recorded for this many of the last rows.
    # Where sequences are packed into the cache, this is each slot's position and each slot's sequence.
    packing: tuple[Tensor, Tensor] | None = None
    edit: LayerEdit | None = None


@dataclass(frozen=True, slots=True)
class PassOutput:
    """The logits and the attention of each row that a pass measured."""

    logits: Tensor  # [rows, vocabulary]
    mass: Tensor  # [rows, spans, layers, heads]
    visible: Tensor  # [rows, spans, layers]
    layers: list[int]

    def require_finite(self) -> None:
        if not self.logits.amax(dim=-1).isfinite().all():
            raise InputError(
                "The model's logits are not finite, which float16 often causes. "
                "Set load: {dtype: bfloat16} or {dtype: float32} in its entry."
            )


class _CacheFilled(Exception):
    """Ends a prefill pass early, once every layer has written to the cache."""


class InstrumentedModel:
    """A loaded model whose passes can be measured and steered. Use it inside `intercept(model, self.attend)`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.device = input_device(model)
        self.observer: Callable[[LayerCall], None] | None = None  # It is shown every layer's call.
        self.on_pass: Callable[[int], None] = lambda _: None  # It is told each pass's number of tokens.
        inner = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
        parameters = inspect.signature(inner.forward).parameters
        self._cache_argument = next(
            (name for name in ("cache", "cache_params") if name in parameters), "past_key_values"
        )
        self._takes_logits_to_keep = "logits_to_keep" in parameters
        self._name = model_name(model)
        self._matmul = CpuMatmul(self.device, model.dtype)
        self._attender: Attender = LayerCall.output
        self._rotation: KeyRotation | None = None

    @property
    def text_config(self) -> Any:
        return self.model.config.get_text_config(decoder=True)

    def attend(self, call: LayerCall) -> Tensor:
        """Return a layer's output, computed as the pass in progress wants it."""
        if self.observer:
            self.observer(call)
        return self._attender(call)

    def key_rotation(self) -> KeyRotation:
        """Return the model's key rotation, which is measured on first use, or raise ImmovableError."""
        if self._rotation is None:
            self._rotation = KeyRotation(self.model, interceptor=self._attending_with)
        return self._rotation

    def prefill(self, tokens: Sequence[int], start: int, cache: Any, edit: LayerEdit | None = None) -> None:
        """Add tokens to the cache from position `start`. Nothing is measured, so the pass ends once it is full."""
        last_layer = None if cache is None else last_cached_layer(cache)

        def attend_until_filled(call: LayerCall) -> Tensor:
            if call.layer == last_layer:
                raise _CacheFilled
            if edit:
                edit(call)
            return call.output()

        positions = range(start, start + len(tokens))
        with suppress(_CacheFilled):
            self._forward(tokens, positions, cache, logits_to_keep=1, attender=attend_until_filled)

    def measure(self, rows: PassInput) -> tuple[PassOutput, Any]:
        """Run a pass on one cache. Return its output, and the cache, which the model makes if `rows` has none."""
        recorder = _AttentionRecorder(rows, self._name)
        logits, cache = self._forward(
            rows.tokens,
            rows.positions,
            rows.cache,
            logits_to_keep=rows.measured_rows,
            attender=recorder.attend,
        )
        return recorder.output(logits), cache

    def measure_together(self, parts: Sequence[PassInput]) -> list[PassOutput]:
        """Run one pass for several caches, so that the weights are read once, and return each part's output.

        The parts' rows are concatenated. Only in attention does each part go to its own cache.
        """
        recorders = [_AttentionRecorder(part, self._name) for part in parts]
        boundaries = list(accumulate((len(part.tokens) for part in parts), initial=0))
        part_rows = [slice(start, stop) for start, stop in pairwise(boundaries)]
        padding = self._matmul.padding_rows(boundaries[-1])

        def attend_separately(call: LayerCall) -> Tensor:
            outputs = [
                recorder.attend_part(call, rows) for recorder, rows in zip(recorders, part_rows, strict=True)
            ]
            return pad(torch.cat(outputs, dim=1), (0, 0, 0, 0, 0, padding))

        tokens: list[int] = []
        positions: list[int] = []
        measured: list[int] = []
        for part in parts:
            tokens += part.tokens
            positions += part.positions
            measured += range(len(tokens) - part.measured_rows, len(tokens))
        # This is a list, since a tensor would lie on the first GPU and index the states of the last.
        logits_to_keep = measured + [0] * self._matmul.padding_rows(len(measured))
        logits, _ = self._forward(
            tokens + [0] * padding,
            positions + [0] * padding,
            passthrough_cache(like=parts[0].cache),
            logits_to_keep=logits_to_keep,
            attender=attend_separately,
        )
        if not self._takes_logits_to_keep:
            logits = logits[logits_to_keep]
        by_part = logits[: len(measured)].split([part.measured_rows for part in parts])
        return [recorder.output(part) for recorder, part in zip(recorders, by_part, strict=True)]

    @contextmanager
    def _attending_with(self, attender: Attender) -> Iterator[None]:
        self._attender = attender
        try:
            yield
        finally:
            self._attender = LayerCall.output  # The pass's attender would keep its caches alive.

    def _forward(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        cache: Any,
        *,
        logits_to_keep: int | list[int],
        attender: Attender,
    ) -> tuple[Tensor, Any]:
        """Call the model on a batch of one, and return its logits and its cache."""
        arguments = {self._cache_argument: cache}
        if self._takes_logits_to_keep:
            arguments["logits_to_keep"] = logits_to_keep
        try:
            with self._attending_with(attender), self._matmul.activate():
                output = self.model(
                    input_ids=torch.tensor([tokens], device=self.device),
                    position_ids=torch.tensor([positions], device=self.device),
                    use_cache=True,
                    **arguments,
                )
        finally:
            self.on_pass(len(tokens))
        return output.logits[0], getattr(output, self._cache_argument, None)


@dataclass(frozen=True, slots=True)
class _CacheWrite:
    """A layer's new keys and values, and all that its cache held once they were added."""

    new_key: Tensor
    new_value: Tensor
    key: Tensor
    value: Tensor
    end_slot: int


class _AttentionRecorder:
    """Computes each layer's attention for one `PassInput`, and records the mass of its measured rows."""

    def __init__(self, rows: PassInput, model_name: str) -> None:
        self._rows = rows
        self._model_name = model_name
        self._masks: dict[LazyMask, LazyMask] = {}  # For each mask of the model's, the one for this cache.
        self._visible_by_mask: dict[LazyMask, Tensor] = {}
        self._mass: dict[int, Tensor] = {}
        self._visible: dict[int, Tensor] = {}
        self._writes: list[_CacheWrite] = []

    def attend(self, call: LayerCall) -> Tensor:
        """Return the layer's output, in a pass where the model reads and writes this cache itself."""
        return self._attend(call, call.mask.queries, call.mask.keys)

    def attend_part(self, call: LayerCall, rows: slice) -> Tensor:
        """Return the output of `rows` in a pass that several caches share, none of which the model was given."""
        written = self._write_to_cache(call, rows)
        part = replace(call, query=call.query[:, :, rows], key=written.key, value=written.value)
        end = written.end_slot
        return self._attend(
            part,
            queries=range(end - len(self._rows.tokens), end),
            keys=range(end - written.key.shape[2], end),
        )

    def output(self, logits: Tensor) -> PassOutput:
        """Return the pass's output, once every layer has run."""
        if not self._mass:
            raise cannot_measure(self._model_name, "it has no softmax attention layer")
        layers = sorted(self._mass)
        mass = [self._mass[layer].to(logits.device) for layer in layers]
        visible = [self._visible[layer].to(logits.device) for layer in layers]
        if len({layer_mass.shape for layer_mass in mass}) > 1:
            raise cannot_measure(self._model_name, "its layers differ in their number of heads")
        return PassOutput(
            logits=logits[-self._rows.measured_rows :].float(),
            mass=torch.cat(mass).permute(2, 3, 0, 1),
            visible=torch.cat(visible).permute(1, 2, 0),
            layers=layers,
        )

    def _write_to_cache(self, call: LayerCall, rows: slice) -> _CacheWrite:
        # A layer that is handed an earlier layer's keys has no cache of its own, and reads that layer's.
        for earlier in self._writes:
            if earlier.new_key is call.key and earlier.new_value is call.value:
                return earlier
        cache = self._rows.cache
        key, value = cache.update(call.key[:, :, rows], call.value[:, :, rows], call.layer)
        self._writes.append(_CacheWrite(call.key, call.value, key, value, cache.get_seq_length(call.layer)))
        return self._writes[-1]

    def _mask_for_cache(self, model_mask: LazyMask, queries: range, keys: range) -> LazyMask:
        """Return the model's mask, set to this cache's slots and keeping its packed sequences apart."""
        if model_mask not in self._masks:
            mask = replace(model_mask, queries=queries, keys=keys)
            if self._rows.packing is not None:
                positions, sequences = self._rows.packing
                mask = mask.for_packed_sequences(positions.to(mask.device), sequences.to(mask.device))
            self._masks[model_mask] = mask
        return self._masks[model_mask]

    def _attend(self, call: LayerCall, queries: range, keys: range) -> Tensor:
        if call.layer in self._mass:
            raise cannot_measure(self._model_name, f"layer {call.layer} attends twice in one pass")
        call.mask = self._mask_for_cache(call.mask, queries, keys)
        if self._rows.edit:
            self._rows.edit(call)
        members = self._rows.spans.members(keys, call.key.device)
        measured = slice(len(queries) - self._rows.measured_rows, len(queries))
        if call.mask not in self._visible_by_mask:
            self._visible_by_mask[call.mask] = call.visible(measured, members)
        # Where every row is measured, its weights give the output too, except in float16: they would underflow.
        if measured.start == 0 and call.value.dtype != torch.float16:
            output, mass = call.output_and_mass(members)
        else:
            output = call.output()
            mass = call.span_mass(measured, members)
        self._mass[call.layer] = mass
        self._visible[call.layer] = self._visible_by_mask[call.mask]
        return output
