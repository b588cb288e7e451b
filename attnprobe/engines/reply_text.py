"""Decides where a reply ends and what its text is, in the same way for every local engine."""

from collections.abc import Collection, Sequence
from typing import Any

from attnprobe_harness.backends.protocol import Request


def end_tokens(generation_config: Any, tokenizer: Any) -> set[int]:
    """Return the ids that end a reply: those of the generation config, and the tokenizer's own."""
    declared = getattr(generation_config, "eos_token_id", None)
    return {*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id} - {None}


def reply_text(tokenizer: Any, request: Request, tokens: Sequence[int], end_ids: Collection[int]) -> str:
    """Decode a reply without its end tokens, and cut it at the first stop string.

    Other special tokens stay, since they may be what marks the reasoning. Any prefill is decoded with the reply,
    since some tokenizers drop the space that a text starts with.
    """
    kept = [token for token in (*request.prompt.prefill_ids, *tokens) if token not in end_ids]
    text: str = tokenizer.decode(kept, clean_up_tokenization_spaces=False)
    first_stop = min((text.index(stop) for stop in request.stop if stop in text), default=None)
    return text[:first_stop]
