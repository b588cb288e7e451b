"""Measures the attention on quoted parts of a user's own chat."""

from __future__ import annotations

from collections.abc import Sequence

from harness.analysis.inspection import Inspection, inspection_of
from harness.backends.protocol import Follower, Request, Target
from harness.errors import InputError
from harness.prompts.quoted import quoted_prompt
from harness.prompts.tokenizer import Message
from harness.spec.sampling import Sampling

MAX_QUOTES = 50


def inspect_messages(target: Target, messages: list[Message], quotes: Sequence[str]) -> Inspection:
    assert isinstance(target.backend, Follower)
    if len(quotes) > MAX_QUOTES:
        raise InputError(f"There are {len(quotes)} spans, over the limit of {MAX_QUOTES}.")
    prompt = quoted_prompt(target.tokenizer, messages, quotes, target.window)
    (followed,) = target.backend.follow([Request("", prompt, 1, Sampling())])
    return inspection_of(prompt, followed.attention, quotes, target.version, target.provenance["dtype"])
