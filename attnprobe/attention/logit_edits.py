"""The two ways in which one layer's attention logits can be changed: a bias on spans, and moved keys.

A span is a named set of keys, and its mass is the sum of the attention weights on them. A row is one query token. A
sink is a learned logit, one for each head, that takes part in the softmax and has no value.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

# This stands for infinity. It leaves a weight of exactly 0, and no NaN in a row that sees nothing else.
MAX_BIAS = 1e4
# A span's keys get this value as an extra coordinate. It is large, so that the query's coordinate fits float16.
MEMBER_COORDINATE = 256.0
HEAD_SIZE_MULTIPLE = 8  # The fused kernels take only head sizes that are multiples of this.


@dataclass(frozen=True, slots=True)
class KeyMove:
    """A run of keys that some rows read as if the keys stood at other positions."""

    keys: slice  # It indexes the layer's keys.
    moved: Tensor  # float32 [batch, key heads, those keys, dim]: the keys that are read in their place.
    readers: Tensor  # bool [heads or 1, queries]: which heads and rows read the moved keys.
    first_row: int = 0  # No earlier row is a reader.


@dataclass(frozen=True, slots=True)
class KeyBias:
    """An amount that each row adds to its attention logits on each span."""

    members: Tensor  # float32 [keys, spans]: 1 where the layer's key belongs to the span.
    amounts: Tensor  # float32 [batch or 1, heads or 1, queries, spans], within ±MAX_BIAS.
    first_row: int = 0  # The amounts of earlier rows are all 0.

    def logits(self, rows: slice, keys: slice) -> Tensor:
        """Return the bias on a block of the logits, as [batch or 1, heads or 1, rows, keys]."""
        with torch.autocast(self.members.device.type, enabled=False):
            return self.amounts[:, :, rows] @ self.members[keys].T

    def widen(self, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> tuple[Tensor, ...]:
        """Return the query and key with extra coordinates whose dot product is the bias, and the value padded.

        A fused kernel then applies the bias with no mask in memory. The value gets zeros, because the fastest
        kernels want one head size for all three.
        """
        exact = self.amounts / (scaling * MEMBER_COORDINATE)
        # Each span gets two coordinates. In bfloat16, one alone would miss a target mass by a few percent.
        coarse = exact.bfloat16().float()
        wide_query = _append_coordinates(query, torch.cat([coarse, exact - coarse], dim=-1))
        wide_key = _append_coordinates(key, self.members.repeat(1, 2) * MEMBER_COORDINATE)
        return wide_query, wide_key, pad(value, (0, wide_key.shape[-1] - key.shape[-1]))


def _append_coordinates(states: Tensor, extra: Tensor) -> Tensor:
    """Append `extra` to each head's vectors, and then zeros up to a head size that the kernels take."""
    zeros = -(states.shape[-1] + extra.shape[-1]) % HEAD_SIZE_MULTIPLE
    padded = pad(extra, (0, zeros)).to(states.dtype)
    return torch.cat([states, padded.expand(*states.shape[:3], -1)], dim=-1)


def with_sink_key(bias: KeyBias | None, sinks: Tensor, key_count: int) -> KeyBias:
    """Extend `bias` to one more key, placed first, which is a span of its own with each head's sink logit."""
    amounts = sinks.float().clamp(-MAX_BIAS, MAX_BIAS).view(1, -1, 1, 1)
    members = pad(amounts.new_ones(1, 1), (0, 0, 0, key_count))
    if bias is None:
        return KeyBias(members, amounts)
    shape = (bias.amounts.shape[0], len(sinks), bias.amounts.shape[2], -1)
    return KeyBias(
        members=torch.cat([members, pad(bias.members, (0, 0, 1, 0))], dim=-1),
        amounts=torch.cat([amounts.expand(shape), bias.amounts.expand(shape)], dim=-1),
    )


def solve_bias(targets: Tensor, logits: Tensor, members: Tensor) -> Tensor:
    """Return what to add to the `logits` of disjoint spans so that each span's mass equals its target.

    `targets` and the result are [batch, heads, rows, spans]. `logits` is [batch, heads, rows, keys], and
    `members` is as in `KeyBias`. The result is 0 for a target of NaN, and where the row cannot see the span or
    sees nothing else.
    """
    outside_members = 1 - members.sum(dim=1, keepdim=True)
    log_members = torch.cat([members, outside_members], dim=1).log()
    log_sums = torch.stack([(logits + column).logsumexp(dim=-1) for column in log_members.T], dim=-1)
    in_spans, outside_spans = log_sums[..., :-1], log_sums[..., -1:]
    steered = ~targets.isnan() & in_spans.isfinite()
    # The keys that are not steered share whatever mass the targets leave.
    unsteered_parts = torch.cat([in_spans.masked_fill(steered, -torch.inf), outside_spans], dim=-1)
    unsteered = unsteered_parts.logsumexp(dim=-1, keepdim=True)
    mass_left = (1 - targets.where(steered, 0).sum(dim=-1, keepdim=True)).clamp(min=1e-7)
    amounts = targets.log() - mass_left.log() - (in_spans - unsteered)
    return amounts.where(steered & unsteered.isfinite(), 0).clamp(-MAX_BIAS, MAX_BIAS)
