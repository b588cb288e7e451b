"""Turns `AttentionProbe`'s `near` into each layer's moved keys."""

from collections.abc import Mapping
from numbers import Integral

import torch
from torch import Tensor, nn

from attnprobe.attention.intercept import Attender, intercept, text_decoder
from attnprobe.attention.layer import LayerCall
from attnprobe.attention.rotation import Rotation
from attnprobe.attention.spans import SpanTable


class Nearing:
    def __init__(self, spans: SpanTable, shifts: Mapping[str, int], start: int) -> None:
        for name, shift in shifts.items():
            if name not in spans.ranges:
                raise ValueError(f"There is no span {name!r} to move. Add it to spans.")
            if isinstance(shift, bool) or not isinstance(shift, Integral):
                raise ValueError(
                    f"near gives span {name!r} {shift!r}. Give the number of positions to move it by."
                )
        self._spans, self._shifts = (
            spans,
            {name: int(shift) for name, shift in shifts.items() if spans.ranges[name]},
        )
        # A row before the span's new place would read it as lying in the future.
        ends = {name: max(stop for _, stop in spans.ranges[name]) for name in self._shifts}
        self.first_rows = {name: max(start, end + max(self._shifts[name], 0)) for name, end in ends.items()}
        self._rotation: Rotation | None = None

    def learn(self, model: nn.Module) -> None:
        def run(ids: Tensor, positions: Tensor, attender: Attender) -> None:
            device = text_decoder(model).get_input_embeddings().weight.device
            with intercept(model, attender):
                model(input_ids=ids.to(device), position_ids=positions.to(device), use_cache=False)

        if self._shifts and self._rotation is None:
            self._rotation = Rotation(model, run)

    def require_room(self, prompt_length: int) -> None:
        for name, shift in self._shifts.items():
            if (most := prompt_length - 1 - max(stop for _, stop in self._spans.ranges[name])) < shift:
                raise ValueError(
                    f"near moves span {name!r} past the prompt's last token. It can move by {most} at most."
                )

    def apply(self, call: LayerCall) -> None:
        queries = call.mask.queries
        for name, shift in self._shifts.items():
            if self._rotation and (first := max(self.first_rows[name] - queries.start, 0)) < len(queries):
                readers = torch.arange(len(queries), device=call.key.device)[None] >= first
                call.moves = [
                    *call.moves,
                    *self._rotation.moves(call, self._spans.ranges[name], shift, readers, first),
                ]
