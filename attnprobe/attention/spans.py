"""Finds spans of tokens in a prompt, validates them, and marks which keys belong to each.

A span is a part of the prompt whose attention is measured, such as a rule, given as ranges of token indices.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from operator import index
from typing import Any

import torch
from torch import Tensor

Range = tuple[int, int]  # A half-open range of token indices.
Span = Range | Sequence[Range]

SPARE_KEYS = 4096  # A membership table has this many extra rows, so that decoding does not rebuild it.
MAX_TOKENS_PER_CHARACTER = 4  # A byte-fallback tokenizer spends one token on each UTF-8 byte.


class SpanTable:
    """Named spans, which can be read as the columns of a [keys, spans] membership matrix."""

    def __init__(self, spans: Mapping[str, Span]) -> None:
        self.ranges = {name: _validated_ranges(name, span) for name, span in spans.items()}
        self.end = max((stop for ranges in self.ranges.values() for _, stop in ranges), default=0)
        self._tables: dict[torch.device, Tensor] = {}

    def members(self, keys: range, device: torch.device) -> Tensor:
        """Return a float32 [keys, spans] matrix that is 1 where the key is in the span."""
        table = self._tables.get(device)
        if table is None or len(table) < keys.stop:
            table = torch.zeros(keys.stop + SPARE_KEYS, len(self.ranges), dtype=torch.float32)
            for column, ranges in enumerate(self.ranges.values()):
                for start, stop in ranges:
                    table[start:stop, column] = 1
            table = self._tables[device] = table.to(device)
        return table[keys.start : keys.stop]


def _validated_ranges(name: str, span: Any) -> list[Range]:
    """Return a span, given as one range or as several, as a list of ranges."""
    try:
        try:
            ranges = [(index(start), index(stop)) for start, stop in span]
        except TypeError:
            start, stop = span
            ranges = [(index(start), index(stop))]
    except (TypeError, ValueError):
        raise ValueError(f"Span {name!r} is {span!r}. Give (start, stop), or a list of such pairs.") from None
    for start, stop in ranges:
        if not 0 <= start < stop:
            raise ValueError(f"Span {name!r} has the range ({start}, {stop}); it needs 0 <= start < stop.")
    return ranges


def find_span(tokenizer: Any, input_ids: Sequence[int] | Tensor, text: str) -> Range:
    """Find the tokens of a prompt that spell a piece of text.

    Args:
        tokenizer: The Hugging Face tokenizer that produced `input_ids`.
        input_ids: One prompt's token ids, as a list or as a tensor of shape [tokens] or [1, tokens].
        text: The text to find. It must occur exactly once in the decoded prompt.

    Returns:
        The half-open range `(start, stop)` of indices into `input_ids`, as `AttentionProbe` takes it.

    Raises:
        ValueError: The text is missing or occurs more than once, or `input_ids` holds several prompts.

    Example:
        >>> input_ids = tokenizer("Answer in French. How are you?").input_ids
        >>> start, stop = find_span(tokenizer, input_ids, "Answer in French.")
        >>> tokenizer.decode(input_ids[start:stop])
        'Answer in French.'
    """
    ids = torch.as_tensor(input_ids)
    if ids.ndim == 2 and len(ids) == 1:
        ids = ids[0]
    if ids.ndim != 1:
        raise ValueError(f"find_span takes one sequence, and input_ids has the shape {tuple(ids.shape)}.")
    tokens = ids.tolist()
    prompt = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    offset = prompt.find(text) if text else -1
    if offset < 0:
        raise ValueError(f"{text!r} is not in the prompt.")
    if prompt.find(text, offset + 1) >= 0:
        raise ValueError(f"{text!r} is in the prompt more than once. Quote enough of it to be unique.")
    return span_at(tokenizer, tokens, offset, text)


def span_at(tokenizer: Any, tokens: list[int], offset: int, text: str) -> Range:
    """Return the range of the tokens that spell `text`, whose first copy starts at the character `offset`.

    It bisects on decoded text. Encoding `text` again would be wrong wherever tokens merge across its edges.
    """

    def decode(start: int, stop: int) -> str:
        return tokenizer.decode(tokens[start:stop], clean_up_tokenization_spaces=False)

    through_text = decode(0, len(tokens))[: offset + len(text)]

    def reaches_end_of_text(stop: int) -> bool:
        # A byte-fallback decoder spoils a whole run of characters when the last is cut, so try earlier cuts too.
        cuts = range(stop, max(stop - MAX_TOKENS_PER_CHARACTER, 0), -1)
        return any(decode(0, cut).startswith(through_text) for cut in cuts)

    boundaries = range(len(tokens) + 1)
    stop = bisect_left(boundaries, True, key=reaches_end_of_text)

    def misses_start_of_text(start: int) -> bool:
        cuts = range(start, min(start + MAX_TOKENS_PER_CHARACTER, stop))
        # SentencePiece drops the space that opens a sequence.
        return not any(text.lstrip(" ") in decode(cut, stop) for cut in cuts)

    start = bisect_right(boundaries[:stop], False, key=misses_start_of_text) - 1
    return start, stop
