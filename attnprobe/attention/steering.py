"""Turns `AttentionProbe`'s `bias` and `target` into each layer's bias."""

from collections.abc import Mapping
from itertools import combinations, product

import torch
from torch import Tensor

from attnprobe.attention.bias import LIMIT, KeyBias
from attnprobe.attention.layer import LayerCall
from attnprobe.attention.spans import SpanTable

Amounts = Mapping[str, float | Tensor]


class Steering:
    """Holds each setting as [batch, layers, heads, rows], with 1 where it is the same along that axis."""

    def __init__(self, spans: SpanTable, bias: Amounts, target: Amounts, start: int) -> None:
        if unknown := {*bias, *target} - spans.ranges.keys():
            raise ValueError(f"There is no span {min(unknown)!r} to bias. Add it to spans.")
        if both := bias.keys() & target.keys():
            raise ValueError(f"Span {min(both)!r} has both a bias and a target. Give it one.")
        if start < 0:
            raise ValueError("bias_from is an index into input_ids, so it must be 0 or more.")
        self._start = start
        self._given = {
            name: torch.as_tensor(value).detach().float() for name, value in {**bias, **target}.items()
        }
        self._biases = {name: _as_bias(name, self._given[name]) for name in bias}
        self._biases = {name: amounts for name, amounts in self._biases.items() if amounts.any()}
        self._targets = {name: _as_target(name, self._given[name]) for name in target}
        _require_compatible(self._targets, spans)
        self._spans = SpanTable({name: spans.ranges[name] for name in (*self._biases, *self._targets)})
        self._held: dict[int, Tensor] = {}

    def apply(self, call: LayerCall, index: int, prompt_length: int) -> None:
        """`index` counts the attention layers."""
        queries, (batch, heads) = call.mask.queries, call.query.shape[:2]
        self._check_call(index, batch, heads, prompt_length)
        if not self._spans.ranges or queries.stop <= self._start:
            return
        members, fixed = self._spans.members(call.mask.keys, call.key.device), len(self._biases)
        amounts = members.new_zeros(batch, heads, len(queries), members.shape[1])
        first = max(self._start - queries.start, 0)
        for column, name in enumerate(self._biases):
            amounts[:, :, first:, column] = _of_layer(self._biases, name, index, members.device)
        call.bias = KeyBias(members, amounts, first)
        if not self._targets:
            return
        reply = min(max(prompt_length - queries.start, 0), len(queries))
        if first < reply:
            targets = torch.full_like(amounts[:, :, first:reply, fixed:], torch.nan)
            before_end = torch.arange(first, reply, device=members.device) + queries.start - prompt_length
            for column, name in enumerate(self._targets):
                target = _of_layer(self._targets, name, index, members.device)
                if self._given[name].ndim > 2:  # by row, counted from the prompt's end
                    rows = before_end + target.shape[-1]
                    target = target[..., rows.clamp(min=0)].where(rows >= 0, torch.nan)
                targets[..., column] = target
            solved = call.bias_to_reach(slice(first, reply), members[:, fixed:], targets)
            amounts[:, :, first:reply, fixed:], self._held[index] = solved, solved[:, :, -1:].clone()
        amounts[:, :, reply:, fixed:] = self._held[index]

    def first_row(self, prompt_length: int) -> int:
        """The first position that is changed, or the prompt's end. A row before a span cannot see it."""
        firsts = [prompt_length]
        for name, ranges in self._spans.ranges.items():
            given = self._given[name]
            earliest = prompt_length - given.shape[-1] if given.ndim > 2 else 0
            firsts += [max(self._start, earliest, start) for start, _ in ranges]
        return min(firsts)

    def require_layers(self, count: int) -> None:
        for name, value in self._given.items():
            if value.ndim and _in_full(value).shape[1] != count:
                raise ValueError(_misfit(name, value, f"{count} attention layers"))

    def _check_call(self, index: int, batch: int, heads: int, prompt_length: int) -> None:
        if self._targets and self._start >= prompt_length:
            raise ValueError(
                f"A target is solved on the prompt's rows, so bias_from must be under {prompt_length}."
            )
        for name, value in self._given.items():
            shape = _in_full(value).shape
            if value.ndim and (index >= shape[1] or shape[2] != heads or shape[0] not in (1, batch)):
                raise ValueError(
                    _misfit(name, value, f"{heads} heads in layer {index}, and a batch of {batch}")
                )


def _misfit(name: str, value: Tensor, model_has: str) -> str:
    return f"The tensor for span {name!r} has the shape {tuple(value.shape)}, and the model has {model_has}."


def _in_full(value: Tensor) -> Tensor:
    by_row = value if value.ndim > 2 else value[..., None]
    return by_row[(None,) * (4 - by_row.ndim)]


def _of_layer(settings: dict[str, Tensor], name: str, index: int, device: torch.device) -> Tensor:
    # It stays on the device, since a copy at every layer would make the host wait.
    value = settings[name] = settings[name].to(device)
    return value[:, min(index, value.shape[1] - 1)]


def _as_bias(name: str, value: Tensor) -> Tensor:
    if value.ndim not in (0, 2) or not (value < torch.inf).all():
        raise ValueError(
            f"The bias of {name!r} must be a number or a [layers, heads] tensor: finite, or -inf."
        )
    return _in_full(value).clamp(-LIMIT, LIMIT)


def _as_target(name: str, value: Tensor) -> Tensor:
    if value.ndim not in (0, 2, 3, 4) or ((value < 0) | (value > 1 + 1e-5)).any():
        raise ValueError(
            f"The target of {name!r} must be a mass from 0 to 1: a number, or a tensor [layers, heads], "
            "[layers, heads, rows] or [batch, layers, heads, rows]."
        )
    return _in_full(value)


def _require_compatible(targets: dict[str, Tensor], spans: SpanTable) -> None:
    for one, other in combinations(targets, 2):
        if any(a < d and c < b for (a, b), (c, d) in product(spans.ranges[one], spans.ranges[other])):
            raise ValueError(f"Spans {one!r} and {other!r} overlap, so only one of them can have a target.")
    try:
        total = torch.as_tensor(sum(target.nan_to_num().cpu() for target in targets.values()))
    except RuntimeError:
        raise ValueError("The targets' shapes do not agree.") from None
    if (total > 1 + 1e-5).any():
        raise ValueError("The targets add up to more than a head's whole attention, which is 1.")
