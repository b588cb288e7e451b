"""`AttentionProbe`: the attention that a prompt's last positions pay to named spans."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import Literal, Self

import torch
from torch import Tensor, nn

from attnprobe.attention.intercept import intercept, model_name, refusal
from attnprobe.attention.layer import LayerCall
from attnprobe.attention.nearing import Nearing
from attnprobe.attention.spans import Span, SpanTable
from attnprobe.attention.steering import Amounts, Steering


class AttentionProbe:
    """Measures attention on `spans` while the model runs one prompt, in memory linear in its length.

    A span is a half-open range of indices into `input_ids`, or a list of them. The probe measures the last
    `rows` positions of the prompt, then every position decoded after it. The prompt ends where the first
    forward pass ends, unless `prompt_length` says otherwise.

    `bias` is added to a span's attention logits at every position from `bias_from` on: a number, or a tensor
    [layers, heads]; -inf knocks the span out. `target` instead gives the mass to reach, in the same forms or
    by row like `mass`; NaN leaves a head alone. Decoded positions keep the last prompt position's bias.

    `near` moves a span's keys so many positions later, and so nearer the end. The rows from `bias_from` on that lie
    past the span's new place read them there. `weighted="value"` weighs each token's attention by its value's norm.
    """

    def __init__(
        self,
        model: nn.Module,
        spans: Mapping[str, Span],
        rows: int = 1,
        *,
        prompt_length: int | None = None,
        bias: Amounts | None = None,
        target: Amounts | None = None,
        bias_from: int = 0,
        near: Mapping[str, int] | None = None,
        weighted: Literal["value"] | None = None,
    ) -> None:
        if not spans:
            raise ValueError("AttentionProbe needs at least one span, such as {'rule': (812, 826)}.")
        if rows < 1 or (prompt_length is not None and prompt_length < 1):
            raise ValueError("rows and prompt_length must be at least 1.")
        if weighted not in (None, "value"):
            raise ValueError(f'weighted is {weighted!r}. Give "value", or leave it out.')
        self._model, self._by_value = model, weighted == "value"
        self._spans = SpanTable(spans)
        self._steering = Steering(self._spans, bias or {}, target or {}, bias_from)
        self._nearing = Nearing(self._spans, near or {}, bias_from)
        self._rows = rows
        self._declared_length = prompt_length
        self._exit = ExitStack()
        self._forget()

    def __enter__(self) -> Self:
        self._nearing.learn(self._model)
        self._exit.enter_context(intercept(self._model, self._attend))
        self._forget()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        self._exit.close()
        if kind is None and not self._next_slot:
            raise refusal(
                model_name(self._model),
                "no softmax attention layer ran in the block. The model has none, or it was never called",
            )
        if kind is None:
            self._steering.require_layers(len(self._next_slot))

    @property
    def layers(self) -> list[int]:
        """The model's indices of the measured layers. A hybrid's recurrent layers are not among them."""
        return sorted(self._mass)

    @property
    def mass(self) -> dict[str, Tensor]:
        """Per span, the share of attention on it: float32 [batch, layers, heads, rows], on the CPU."""
        return self._by_span(self._mass)

    @property
    def visible(self) -> dict[str, Tensor]:
        """Per span, how many of its tokens a row can see: [batch, layers, rows]. 0 is out of the window."""
        return {name: counts.long() for name, counts in self._by_span(self._visible).items()}

    def _forget(self) -> None:
        self._prompt_length = self._declared_length
        self._next_slot: dict[int, int] = {}
        self._mass: dict[int, list[Tensor]] = defaultdict(list)
        self._visible: dict[int, list[Tensor]] = defaultdict(list)

    def _attend(self, call: LayerCall) -> Tensor:
        queries = call.mask.queries
        if self._prompt_length is None:
            self._prompt_length = queries.stop
        first_row = max(self._prompt_length - self._rows, 0)
        if not self._next_slot:
            self._check_first_pass(call, self._prompt_length, first_row)
        if self._next_slot.get(call.layer, queries.start) != queries.start:
            raise ValueError(
                f"Layer {call.layer} of {model_name(self._model)} ran from position {queries.start} after "
                f"reaching {self._next_slot[call.layer]}. A probe follows one prompt forwards, with the "
                "cache on: open a new block for each prompt."
            )
        self._next_slot[call.layer] = queries.stop
        self._nearing.apply(call)
        self._steering.apply(call, list(self._next_slot).index(call.layer), self._prompt_length)
        if queries.stop > first_row:
            rows = slice(max(first_row - queries.start, 0), len(queries))
            members = self._spans.members(call.mask.keys, call.key.device)
            self._mass[call.layer].append(call.span_mass(rows, members, self._by_value))
            self._visible[call.layer].append(call.visible(rows, members))
        return call.output()

    def _check_first_pass(self, call: LayerCall, prompt_length: int, first_row: int) -> None:
        if self._spans.end > prompt_length:
            raise ValueError(
                f"A span ends at token {self._spans.end}, and the prompt has {prompt_length}. "
                "If the prompt is fed in chunks, pass prompt_length=."
            )
        if call.mask.queries.start > first_row:
            raise ValueError(
                f"rows={self._rows} starts at position {first_row}, and the positions before "
                f"{call.mask.queries.start} were cached before the block. Lower rows, or cache less."
            )
        self._nearing.require_room(prompt_length)
        if (
            min([self._steering.first_row(prompt_length), *self._nearing.first_rows.values()])
            < call.mask.queries.start
        ):
            raise ValueError(
                f"The positions before {call.mask.queries.start} were cached before the block, so they cannot "
                "be biased. Raise bias_from, or cache less."
            )
        padding = call.mask.padding
        if padding is not None and not padding[:, prompt_length - 1 : prompt_length].all():
            raise ValueError("A prompt in the batch ends in padding. Pad on the left: padding_side='left'.")

    def _by_span(self, recorded: dict[int, list[Tensor]]) -> dict[str, Tensor]:
        if not recorded:
            raise ValueError("Nothing was measured: the model has not reached the end of the prompt.")
        layers = [torch.cat(recorded[layer], dim=-2).cpu() for layer in self.layers]
        if len({layer.shape for layer in layers}) > 1:
            raise refusal(model_name(self._model), "its layers differ in their number of heads or rows")
        return dict(zip(self._spans.ranges, torch.stack(layers, dim=1).unbind(-1), strict=True))
