"""Picks the next token from a sequence's own random numbers, so that its neighbours never change it."""

from random import Random

import torch
from torch import Tensor

from attnprobe_harness.config.sampling import Sampling


def next_token(logits: Tensor, sampling: Sampling, random: Random) -> Tensor:
    if not sampling.temperature:
        return logits.argmax()
    weights = (logits / sampling.temperature).softmax(dim=-1)
    if sampling.top_k is not None and sampling.top_k < len(weights):
        weights = weights * (weights >= weights.topk(sampling.top_k).values[-1])
    if sampling.top_p is not None and sampling.top_p < 1:
        ranked = weights.sort(descending=True).values
        last = torch.searchsorted(ranked.cumsum(0), ranked.sum() * sampling.top_p).clamp(max=len(ranked) - 1)
        weights = weights * (weights >= ranked[last])
    if sampling.min_p:
        weights = weights * (weights >= sampling.min_p * weights.max())
    # Scaling by the sum's own last value keeps the draw off the tokens that have no weight.
    cumulative = weights.cumsum(0)
    return torch.searchsorted(cumulative, cumulative[-1] * (1 - random.random())).clamp(max=len(weights) - 1)
