"""Spans of tokens: checking them, finding them, and marking their keys."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from operator import index
from typing import Any

import torch
from torch import Tensor

Range = tuple[int, int]
Span = Range | Sequence[Range]


class SpanTable:
    """Named spans as columns of a [keys, spans] matrix."""

    def __init__(self, spans: Mapping[str, Span]) -> None:
        self.ranges = {name: _ranges(name, span) for name, span in spans.items()}
        self.end = max((stop for ranges in self.ranges.values() for _, stop in ranges), default=0)
        self._members: dict[torch.device, Tensor] = {}

    def members(self, keys: range, device: torch.device) -> Tensor:
        table = self._members.get(device)
        if table is None or len(table) < keys.stop:
            # The spare rows save rebuilding the table at each decoded token.
            table = torch.zeros(keys.stop + 4096, len(self.ranges), dtype=torch.float32)
            for column, ranges in enumerate(self.ranges.values()):
                for start, stop in ranges:
                    table[start:stop, column] = 1
            table = self._members[device] = table.to(device)
        return table[keys.start : keys.stop]


def _ranges(name: str, span: Any) -> list[Range]:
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
    """The half-open range of the tokens in `input_ids` that spell `text`, which must occur exactly once."""
    ids = torch.as_tensor(input_ids)
    if ids.ndim == 2 and len(ids) == 1:
        ids = ids[0]
    if ids.ndim != 1:
        raise ValueError(f"find_span takes one sequence, and input_ids has the shape {tuple(ids.shape)}.")
    whole = tokenizer.decode(tokens := ids.tolist(), clean_up_tokenization_spaces=False)
    at = whole.find(text) if text else -1
    if at < 0:
        raise ValueError(f"{text!r} is not in the prompt.")
    if whole.find(text, at + 1) >= 0:
        raise ValueError(f"{text!r} is in the prompt more than once. Quote enough of it to be unique.")
    return span_at(tokenizer, tokens, at, text)


def span_at(tokenizer: Any, tokens: list[int], at: int, text: str) -> Range:
    """`text` starts at the character `at` of the decoded tokens, and that is its first copy."""

    def decode(start: int, stop: int) -> str:
        return tokenizer.decode(tokens[start:stop], clean_up_tokenization_spaces=False)

    whole = decode(0, len(tokens))
    # Decoding, rather than encoding `text` again, is right wherever tokens merge across its edges.
    counts = range(len(tokens) + 1)
    stop = bisect_left(counts, True, key=lambda n: _holds(decode, 0, n, whole[: at + len(text)]))
    start = bisect_right(counts[:stop], False, key=lambda n: not _spells(decode, n, stop, text)) - 1
    return start, stop


def _holds(decode: Any, start: int, stop: int, prefix: str) -> bool:
    """Byte-fallback decoders spoil a whole run of characters when its last one is cut, so look back too."""
    return any(decode(start, end).startswith(prefix) for end in range(stop, max(stop - 4, start), -1))


def _spells(decode: Any, start: int, stop: int, text: str) -> bool:
    # SentencePiece drops the space that opens a sequence.
    return any(text.lstrip(" ") in decode(begin, stop) for begin in range(start, min(start + 4, stop)))
