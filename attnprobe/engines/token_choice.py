"""Chooses a sequence's next token from its logits: by sampling, and within a JSON schema where one is given."""

from collections.abc import Collection
from random import Random
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from attnprobe_harness.config.generation import Sampling
from attnprobe_harness.errors import InputError, first_line

# Free white space would let a small model write nothing else.
JSON_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
HOW_TO_DISABLE = "Set structured_output: false in the model's entry."


def next_token(logits: Tensor, sampling: Sampling, random: Random) -> Tensor:
    """Draw a token with the sequence's own random numbers, so that its neighbours in a batch never change it."""
    if not sampling.temperature:
        return logits.argmax()
    weights = (logits / sampling.temperature).softmax(dim=-1)
    last_index = len(weights) - 1
    if sampling.top_k is not None and sampling.top_k < len(weights):
        weights = weights * (weights >= weights.topk(sampling.top_k).values[-1])
    if sampling.top_p is not None and sampling.top_p < 1:
        ranked = weights.sort(descending=True).values
        last_kept = torch.searchsorted(ranked.cumsum(0), ranked.sum() * sampling.top_p).clamp(max=last_index)
        weights = weights * (weights >= ranked[last_kept])
    if sampling.min_p:
        weights = weights * (weights >= sampling.min_p * weights.max())
    # Scaling by the running sum's own last value keeps the draw off the tokens that have no weight.
    cumulative = weights.cumsum(0)
    return torch.searchsorted(cumulative, cumulative[-1] * (1 - random.random())).clamp(max=last_index)


def constraint_vocabulary(tokenizer: Any, end_tokens: Collection[int]) -> LLTokenizer:
    """Convert a tokenizer for `JsonConstraint`. That is slow, so share the result between sequences."""
    try:
        return from_tokenizer(tokenizer, eos_token=sorted(end_tokens))
    except ValueError as error:
        raise InputError(
            f"Cannot constrain this tokenizer's output: {first_line(error)} {HOW_TO_DISABLE}"
        ) from None


class JsonConstraint:
    """Constrained decoding for one sequence: only tokens that keep its reply valid under a schema may be chosen."""

    def __init__(self, vocabulary: LLTokenizer, schema: dict[str, Any]) -> None:
        grammar = LLMatcher.grammar_from_json_schema(schema, overrides=JSON_SPACING)
        self._matcher = LLMatcher(vocabulary, grammar, log_level=0)

    def mask_logits(self, logits: Tensor) -> Tensor:
        """Return the logits with -inf for every token that may not come next."""
        bias = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        if self._matcher.is_error():
            raise InputError(
                f"Constrained decoding failed: {self._matcher.get_error()[:200]} {HOW_TO_DISABLE}"
            )
        # A model may have more logits than its tokenizer has tokens, or fewer.
        allowed = torch.zeros(len(logits), dtype=torch.bool)
        allowed[: len(bias)] = bias[: len(logits)] > 0
        return logits.masked_fill(~allowed.to(logits.device), -torch.inf)

    def accept(self, token: int) -> None:
        """Move past the token that was chosen."""
        self._matcher.consume_token(token)
