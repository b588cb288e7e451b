"""Where a reply ends and what it says, the same way for every local engine."""

from collections.abc import Collection, Sequence
from typing import Any


def end_tokens(generation_config: Any, tokenizer: Any) -> set[int]:
    declared = getattr(generation_config, "eos_token_id", None)
    return {*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id} - {None}


def reply_text(tokenizer: Any, tokens: Sequence[int], ends: Collection[int], stops: Sequence[str]) -> str:
    """Other special tokens stay, since they may be what marks the reasoning."""
    kept = [token for token in tokens if token not in ends]
    text: str = tokenizer.decode(kept, clean_up_tokenization_spaces=False)
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
