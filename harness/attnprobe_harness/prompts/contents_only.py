"""Counts the messages' contents alone, with tiktoken, for a provider whose chat template is private."""

from collections.abc import Sequence
from datetime import date
from itertools import accumulate

import numpy as np
import tiktoken

from attnprobe_harness.errors import InputError, first_line
from attnprobe_harness.hashing import digest
from attnprobe_harness.prompts.tokenizer import FIXED_DAY, Encoding, Message, Rendered
from attnprobe_harness.schema.base import suggestion

PREFIX = "tiktoken:"
BOUNDARY = "\uffff"  # a noncharacter, which stands between messages and is no token


class TiktokenTokenizer:
    exact = False
    has_system_role = True
    stop: tuple[str, ...] = ()

    def __init__(self, name: str) -> None:
        self.name, self.fingerprint = name, digest(name)
        self.vocabulary = self.fingerprint
        encoding, known = name.removeprefix(PREFIX), tiktoken.list_encoding_names()
        if encoding not in known:
            raise InputError(f"tiktoken has no encoding {encoding!r}. {suggestion(encoding, known)}")
        try:
            self._encoding = tiktoken.get_encoding(encoding)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot get the encoding {encoding}: {first_line(error)}\n"
                "With no network, set TIKTOKEN_CACHE_DIR to a folder that holds it."
            ) from None
        self._characters = np.full(self._encoding.n_vocab, -1, dtype=np.int16)  # filled in as tokens occur

    def defuse(self, text: str) -> str:
        return text.replace(BOUNDARY, "\ufffd")

    def render(self, messages: Sequence[Message]) -> Rendered:
        starts = accumulate((len(message["content"]) + 1 for message in messages[:-1]), initial=0)
        return Rendered(self.apply(messages), list(starts))

    def apply(self, messages: Sequence[Message], day: date = FIXED_DAY) -> str:
        return BOUNDARY.join(message["content"] for message in messages)

    def encode(self, text: str) -> Encoding:
        ids, ends, start = [], [], 0
        for content in text.split(BOUNDARY):
            ids.append(self._encoding.encode_to_numpy(content, disallowed_special=()).astype(np.int32))
            counts = self._characters[ids[-1]]
            if (counts < 0).any():
                for token in np.unique(ids[-1][counts < 0]).tolist():
                    spelling = self._encoding.decode_single_token_bytes(token)
                    # A character is counted at its first byte.
                    self._characters[token] = sum(byte & 0xC0 != 0x80 for byte in spelling)
                counts = self._characters[ids[-1]]
            ends.append(start + np.cumsum(counts, dtype=np.int64))
            start += len(content) + 1
        return Encoding(np.concatenate(ids), np.concatenate(ends))
