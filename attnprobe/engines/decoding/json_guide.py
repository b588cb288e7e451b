"""Constrained decoding: only tokens that keep a reply valid under its JSON schema may be chosen."""

from collections.abc import Collection
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from attnprobe_harness.errors import InputError, first_line

# Free white space would let a small model write nothing else.
SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
OFF = "Set structured_output: false in the model's entry."


class JsonGuide:
    def __init__(self, vocabulary: LLTokenizer, schema: dict[str, Any]) -> None:
        grammar = LLMatcher.grammar_from_json_schema(schema, overrides=SPACING)
        self._matcher = LLMatcher(vocabulary, grammar, log_level=0)

    @staticmethod
    def vocabulary(tokenizer: Any, end_tokens: Collection[int]) -> LLTokenizer:
        try:
            return from_tokenizer(tokenizer, eos_token=sorted(end_tokens))
        except ValueError as error:
            raise InputError(f"Cannot constrain this tokenizer's output: {first_line(error)} {OFF}") from None

    def constrain(self, logits: Tensor) -> Tensor:
        """A model may have more logits than its tokenizer has tokens, or fewer."""
        bias = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        if self._matcher.is_error():
            raise InputError(f"Constrained decoding failed: {self._matcher.get_error()[:200]} {OFF}")
        allowed = torch.zeros(len(logits), dtype=torch.bool)
        allowed[: len(bias)] = bias[: len(logits)] > 0
        return logits.masked_fill(~allowed.to(logits.device), -torch.inf)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
