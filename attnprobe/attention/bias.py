"""A bias on the attention logits of spans, in a form that a fused kernel can apply."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

# Stands for infinity. It leaves a weight of exactly 0, and no NaN in a row that sees nothing else.
LIMIT = 1e4
MARK = 256.0  # a member key's extra coordinate: large, so that the query's fits float16
ALIGNMENT = 8  # the kernels take head sizes that are multiples of this


@dataclass(frozen=True, slots=True)
class KeyBias:
    members: Tensor  # float32 [keys, spans]: 1 where the layer's key belongs to the span
    amounts: Tensor  # float32 [batch, heads, queries, spans], within ±LIMIT; batch and heads may be 1
    first_row: int = 0  # the amounts of earlier queries are all 0

    def logits(self, rows: slice, keys: slice) -> Tensor:
        with torch.autocast(self.members.device.type, enabled=False):
            return self.amounts[:, :, rows] @ self.members[keys].T

    def widened(self, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> tuple[Tensor, ...]:
        """Queries and keys with extra coordinates whose product is the bias, so that no mask need hold it.

        Values get as many zeros, since the fastest kernels want one head size.
        """
        exact = self.amounts / (scaling * MARK)
        # Two coordinates a span: in bfloat16 one alone would miss a target mass by a few percent.
        coarse = exact.bfloat16().float()
        extra = torch.cat([coarse, exact - coarse], dim=-1), self.members.repeat(1, 2) * MARK
        zeros = -(key.shape[-1] + extra[1].shape[-1]) % ALIGNMENT
        wide_query, wide_key = (
            torch.cat([states, pad(more, (0, zeros)).to(states.dtype).expand(*states.shape[:3], -1)], dim=-1)
            for states, more in zip((query, key), extra, strict=True)
        )
        return wide_query, wide_key, pad(value, (0, wide_key.shape[-1] - key.shape[-1]))


def with_sink_key(bias: KeyBias | None, sinks: Tensor, keys: int) -> KeyBias:
    """The bias for one more key before the layer's `keys`: a span of its own, with each head's sink logit."""
    amounts = sinks.float().clamp(-LIMIT, LIMIT).view(1, -1, 1, 1)
    members = pad(amounts.new_ones(1, 1), (0, 0, 0, keys))
    if bias is None:
        return KeyBias(members, amounts)
    rows = (bias.amounts.shape[0], len(sinks), bias.amounts.shape[2], -1)
    return KeyBias(
        torch.cat([members, pad(bias.members, (0, 0, 1, 0))], dim=-1),
        torch.cat([amounts.expand(rows), bias.amounts.expand(rows)], dim=-1),
    )


def bias_for(targets: Tensor, logits: Tensor, members: Tensor) -> Tensor:
    """What to add to disjoint spans' `logits` for the mass `targets`, [batch, heads, rows, spans].

    It is 0 for a target of NaN, and where the row cannot see the span or sees nothing else.
    """
    groups = torch.cat([members, 1 - members.sum(dim=1, keepdim=True)], dim=1).log()
    sums = torch.stack([(logits + group).logsumexp(dim=-1) for group in groups.T], dim=-1)
    spans, outside = sums[..., :-1], sums[..., -1:]
    steered = ~targets.isnan() & spans.isfinite()
    rest = torch.cat([spans.masked_fill(steered, -torch.inf), outside], dim=-1).logsumexp(-1, keepdim=True)
    left = (1 - targets.where(steered, 0).sum(dim=-1, keepdim=True)).clamp(min=1e-7)
    amounts = targets.log() - left.log() - (spans - rest)
    return amounts.where(steered & rest.isfinite(), 0).clamp(-LIMIT, LIMIT)
