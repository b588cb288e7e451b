"""One forward pass of a model, on one cache or several."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from attnprobe.attention.intercept import Attender, model_name
from attnprobe.attention.layer import LayerCall
from attnprobe.attention.rotation import Rotation
from attnprobe.engines.passes.cache import filled_at, keeping_nothing
from attnprobe.engines.passes.products import Products
from attnprobe.engines.passes.recorder import Recorder, Rows, Step
from attnprobe.engines.passes.steerer import Steer


class _CacheFilled(Exception):
    pass


class Forward:
    """Call it inside `intercept(model, forward.attend)`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.device: torch.device = model.get_input_embeddings().weight.device
        if self.device.type == "meta":  # offloaded: accelerate's hooks move the inputs
            self.device = torch.device("cpu")
        inner = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
        accepted = inspect.signature(inner.forward).parameters
        self._cache_name = next(filter(accepted.__contains__, ("cache", "cache_params")), "past_key_values")
        self._trims_logits = "logits_to_keep" in accepted
        self._name = model_name(model)
        self._products = Products(self.device, model.dtype)
        self._attender: Attender = LayerCall.output
        self._rotation: Rotation | None = None
        self.watcher: Callable[[LayerCall], None] | None = None  # is shown every call
        self.on_pass: Callable[[int], None] = lambda _: None  # is told its number of tokens

    def attend(self, call: LayerCall) -> Tensor:
        if self.watcher:
            self.watcher(call)
        return self._attender(call)

    def rotation(self) -> Rotation:
        """Raises ImmovableError."""

        def run(ids: Tensor, positions: Tensor, attender: Attender) -> None:
            self._attender = attender
            try:
                self.model(
                    input_ids=ids.to(self.device), position_ids=positions.to(self.device), use_cache=False
                )
            finally:
                self._attender = LayerCall.output

        self._rotation = self._rotation or Rotation(self.model, run)
        return self._rotation

    def feed(self, tokens: Sequence[int], start: int, cache: Any, steer: Steer | None = None) -> None:
        """Extends the cache and measures nothing, so the pass ends once the cache has all that it keeps."""
        last = None if cache is None else filled_at(cache)

        def until_filled(call: LayerCall) -> Tensor:
            if call.layer == last:
                raise _CacheFilled
            if steer:
                steer(call)
            return call.output()

        with suppress(_CacheFilled):
            self._call(tokens, range(start, start + len(tokens)), cache, 1, until_filled)

    def measure(self, rows: Rows) -> tuple[Step, Any]:
        """Also returns the cache, which the model makes if `rows` has none."""
        recorder = Recorder(rows, self._name)
        logits, cache = self._call(rows.tokens, rows.positions, rows.cache, rows.measured, recorder.attend)
        return recorder.step(logits), cache

    def measure_together(self, parts: Sequence[Rows]) -> list[Step]:
        """Reads the weights once for all `parts`. Only in attention does each go to its own cache."""
        recorders = [Recorder(rows, self._name) for rows in parts]
        edges = accumulate((len(rows.tokens) for rows in parts), initial=0)
        owns = [slice(*ends) for ends in pairwise(edges)]

        spare = self._products.spare_rows(owns[-1].stop)

        def apart(call: LayerCall) -> Tensor:
            outputs = [recorder.attend_part(call, own) for recorder, own in zip(recorders, owns, strict=True)]
            return pad(torch.cat(outputs, dim=1), (0, 0, 0, 0, 0, spare))

        tokens = [token for rows in parts for token in rows.tokens] + [0] * spare
        positions = [position for rows in parts for position in rows.positions] + [0] * spare
        wanted = [
            at for rows, own in zip(parts, owns, strict=True) for at in range(own.stop)[-rows.measured :]
        ]
        # A list, since a tensor would lie on the first GPU and index the states of the last.
        kept = wanted + [0] * self._products.spare_rows(len(wanted))
        logits, _ = self._call(tokens, positions, keeping_nothing(parts[0].cache), kept, apart)
        logits = (logits if self._trims_logits else logits[kept])[: len(wanted)]
        return [*map(Recorder.step, recorders, logits.split([rows.measured for rows in parts]))]

    def _call(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        cache: Any,
        logits: int | list[int],
        attender: Attender,
    ) -> tuple[Tensor, Any]:
        self._attender = attender
        try:
            with self._products.chosen():
                output = self.model(
                    input_ids=torch.tensor([tokens], device=self.device),
                    position_ids=torch.tensor([positions], device=self.device),
                    use_cache=True,
                    **{self._cache_name: cache},
                    **({"logits_to_keep": logits} if self._trims_logits else {}),
                )
        finally:
            self._attender = LayerCall.output  # the other would keep its caches alive
            self.on_pass(len(tokens))
        return output.logits[0], getattr(output, self._cache_name, None)
