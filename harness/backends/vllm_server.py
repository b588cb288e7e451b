"""What `vllm serve` adds to OpenAI's API, and what it must be told."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from harness.errors import InputError
from harness.prompts.prompt import Prompt, shared_length

# It fills a setting that is left out from the model's generation config, a repetition penalty included.
SAMPLING_OFF = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
TEMPLATE_KEYS = ("model", "messages", "chat_template_kwargs", "chat_template", "tools")


def is_vllm(listing: Mapping[str, Any]) -> bool:
    return listing.get("owned_by") == "vllm"


def tokenize(client: Any, url: str, body: Mapping[str, Any]) -> list[int]:
    """The token ids that it would give this chat request."""
    asked = {key: body[key] for key in TEMPLATE_KEYS if key in body}
    answer = client.post(f"{url.removesuffix('/v1')}/tokenize", body=asked, cast_to=str)
    return [*map(int, json.loads(answer)["tokens"])]


def mismatch(prompt: Prompt, theirs: Sequence[int]) -> InputError | None:
    same = shared_length(prompt.token_ids, np.array(theirs))
    if same == len(prompt) == len(theirs):
        return None
    return InputError(
        f"The server tokenizes this prompt differently from token {same:,} on ({len(theirs):,} tokens, and "
        f"{len(prompt):,} here), so depths would be wrong. Give the entry the server's tokenizer, revision and "
        "chat_template. If the template prints the date, fix it in chat_template_kwargs."
    )
