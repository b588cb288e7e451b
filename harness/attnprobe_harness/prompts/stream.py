"""One repeat's filler as a row of sentences with known token counts."""

from bisect import bisect_right
from collections.abc import Iterator

from attnprobe_harness.errors import InputError
from attnprobe_harness.fillers.base import FillerSource, sentence_starts
from attnprobe_harness.prompts.distractors import with_distractors
from attnprobe_harness.prompts.tokenizer import Tokenizer

BLOCK_CHARACTERS = 8000


class FillerStream:
    """Tokenized only as far as it is used, in fixed blocks, so a longer grid leaves shorter cells unchanged."""

    def __init__(
        self, source: FillerSource, seed: int, tokenizer: Tokenizer, density: float = 0, start: float = 0
    ) -> None:
        self._source_name = source.name
        self._tokenizer = tokenizer
        self._unread = with_distractors(self._split(source.documents(seed, start)), density, seed)
        self._sentences: list[str] = []
        self._tokens_before = [0]

    def tokens(self, start: int, stop: int) -> int:
        return self._tokens_before[stop] - self._tokens_before[start]

    def text(self, start: int, stop: int) -> str:
        return "".join(self._sentences[start:stop])

    def require(self, tokens: int) -> None:
        if not self._reach(tokens):
            raise InputError(
                f"The filler ({self._source_name}) has {self._tokens_before[-1]:,} tokens, and the longest "
                f"prompt needs {tokens:,}, since no text is repeated. Add documents, use filler: prose, "
                "or shorten lengths."
            )

    def stop_within(self, start: int, tokens: int) -> int:
        """Where to stop for the most whole sentences from `start` that fit in `tokens`."""
        limit = self._tokens_before[start] + tokens
        self._reach(limit)
        return max(bisect_right(self._tokens_before, limit) - 1, start)

    def abridged(self, start: int, stop: int) -> tuple[str, int]:
        """The same text with its middle left out, and the count of tokens left out."""
        if stop - start > 8:
            seam = self._sentences[start + 1][-2:]
            # The sentence after the cut must follow the same white space as it did before.
            for resume in range(stop - 3, start + 2, -1):
                if self._sentences[resume - 1][-2:] == seam:
                    kept = self.text(start, start + 2) + self.text(resume, stop)
                    return kept, self.tokens(start + 2, resume)
        return self.text(start, stop), 0

    def _split(self, documents: Iterator[str]) -> Iterator[str]:
        for document in documents:
            text = self._tokenizer.escape_special_tokens(document)
            starts = list(sentence_starts(text, f"The filler ({self._source_name})"))
            text += "\n\n"
            yield from (text[a:b] for a, b in zip(starts, [*starts[1:], len(text)], strict=True))

    def _reach(self, tokens: int) -> bool:
        while self._tokens_before[-1] < tokens:
            if not self._read_block():
                return False
        return True

    def _read_block(self) -> bool:
        # A sentence before and a word after give the block's edges their real neighbours.
        pieces = self._sentences[-1:] or [""]
        offsets = [len(pieces[0])]
        for sentence in self._unread:
            pieces.append(sentence)
            offsets.append(offsets[-1] + len(sentence))
            if offsets[-1] > BLOCK_CHARACTERS:
                break
        if len(pieces) == 1:
            return False
        encoding = self._tokenizer.encode("".join(pieces) + "The")
        base = self._tokens_before[-1] - encoding.token_at(offsets[0])
        self._tokens_before += [base + encoding.token_at(offset) for offset in offsets[1:]]
        self._sentences += pieces[1:]
        return True
