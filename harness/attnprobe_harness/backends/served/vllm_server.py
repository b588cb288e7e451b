"""What `vllm serve` adds to OpenAI's API, and what it must be told."""

import json
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from itertools import product
from typing import Any

import numpy as np

from attnprobe_harness.errors import InputError
from attnprobe_harness.prompts.prompt import Prompt, shared_length
from attnprobe_harness.prompts.tokenizer import FIXED_DAY, TokenIds, Tokenizer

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


class TokenCheck:
    """Compares the server's token ids with ours. Two things that a server does its own way are allowed for.

    It prints today's date where our templates print a fixed one. And it writes gpt-oss's prompts without the
    chat template, which leaves out the line breaks that the template puts after the system prompt.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._last_match = (FIXED_DAY, False)

    def mismatch(self, prompt: Prompt, theirs: Sequence[int]) -> InputError | None:
        ids = np.array(theirs)
        same = shared_length(prompt.token_ids, ids)
        if same == len(prompt) == len(theirs) or self._differs_harmlessly(prompt, ids):
            return None
        return InputError(
            f"The server tokenizes this prompt differently from token {same:,} on ({len(theirs):,} tokens, and "
            f"{len(prompt):,} here), so depths would be wrong. Give the entry the server's tokenizer, revision "
            "and chat_template. If the server was started with VLLM_SYSTEM_START_DATE, set that to "
            f"{FIXED_DAY:%Y-%m-%d}."
        )

    def _differs_harmlessly(self, prompt: Prompt, theirs: TokenIds) -> bool:
        # The server may be in another time zone.
        days = [*(date.today() + timedelta(days) for days in (0, -1, 1)), FIXED_DAY]
        tried = set()
        for day, without_breaks in (self._last_match, *product(days, (False, True))):
            text = self._tokenizer.with_tools(prompt.tools).apply(prompt.messages, day)
            if without_breaks:
                text = text.replace("\n\n<|end|>", "<|end|>")
            if text not in tried and np.array_equal(self._tokenizer.encode(text).ids, theirs):
                self._last_match = (day, without_breaks)
                return True
            tried.add(text)
        return False
