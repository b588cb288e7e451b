"""Tokenizers that have no chat template, and see only the contents of the messages.

`TiktokenTokenizer` estimates lengths for a provider whose template is private. `NullTokenizer` counts nothing.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from datetime import date
from itertools import accumulate, chain
from typing import Any, Self

import numpy as np
import tiktoken
from numpy.typing import NDArray

from attnprobe_harness.errors import InputError, first_line
from attnprobe_harness.hashing import digest
from attnprobe_harness.logs.conversation import Message, Tool, calls_in
from attnprobe_harness.parsing.base import suggestion
from attnprobe_harness.prompts.tokenizer import (
    FIXED_DAY,
    Encoding,
    LocatedText,
    MessageRange,
    TemplateTraits,
    TokenIds,
)

TIKTOKEN_PREFIX = "tiktoken:"  # A model entry names an encoding as tiktoken:o200k_base.
MESSAGE_SEPARATOR = "\uffff"  # This Unicode noncharacter stands between messages, and takes no token.


class NullTokenizer:
    """A `Tokenizer` with no template and no tokens, for logged replies. That protocol describes the methods."""

    name = fingerprint = vocabulary = "none"
    exact = False
    has_system_role = True
    stop: tuple[str, ...] = ()
    tools: list[Tool] | None = None
    traits = TemplateTraits()
    _counts_calls = False  # Tools and calls are part of the text only after `with_tools`.

    def with_tools(self, tools: list[Tool] | None) -> Self:
        tokenizer = copy(self)
        tokenizer.tools = tools or None
        tokenizer._counts_calls = True
        return tokenizer

    def escape_special_tokens(self, text: str) -> str:
        return text.replace(MESSAGE_SEPARATOR, "\ufffd")

    def apply(self, messages: Sequence[Message], day: date = FIXED_DAY) -> str:
        return MESSAGE_SEPARATOR.join(self._texts(messages))

    def render(self, messages: Sequence[Message], marks: Sequence[MessageRange]) -> LocatedText:
        texts = self._texts(messages)
        text_starts = list(accumulate((len(text) + 1 for text in texts), initial=0))
        message_starts = text_starts[len(texts) - len(messages) :]  # The first text may be that of the tools.
        return LocatedText(
            MESSAGE_SEPARATOR.join(texts),
            [(message_starts[index] + start, message_starts[index] + stop) for index, start, stop in marks],
        )

    def as_written(self, messages: Sequence[Message], reply: Message) -> None:
        return None

    def parse_reply(self, text: str, ending: str) -> None:
        return None

    def encode(self, text: str) -> Encoding:
        return Encoding(np.empty(0, np.int32), np.empty(0, np.int64))

    def _texts(self, messages: Sequence[Message]) -> list[str]:
        """Return each message's text. After `with_tools`, add its calls, and put a text for any tools first."""
        if not self._counts_calls:
            return [message["content"] for message in messages]
        texts = [message["content"] + "".join(chain.from_iterable(calls_in(message))) for message in messages]
        return [" ".join(_names_and_descriptions(self.tools)), *texts] if self.tools else texts


class TiktokenTokenizer(NullTokenizer):
    """A `Tokenizer` that counts the messages' contents with one of tiktoken's encodings."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.fingerprint = self.vocabulary = digest(name)
        encoding_name = name.removeprefix(TIKTOKEN_PREFIX)
        known_names = tiktoken.list_encoding_names()
        if encoding_name not in known_names:
            raise InputError(
                f"tiktoken has no encoding {encoding_name!r}. {suggestion(encoding_name, known_names)}"
            )
        try:
            self._encoding = tiktoken.get_encoding(encoding_name)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot get the encoding {encoding_name}: {first_line(error)}\n"
                "With no network, set TIKTOKEN_CACHE_DIR to a folder that holds it."
            ) from None
        # This is how many characters each token spells, or -1 until the token first occurs.
        self._characters_by_token = np.full(self._encoding.n_vocab, -1, dtype=np.int16)

    def encode(self, text: str) -> Encoding:
        ids, ends = [], []
        start = 0
        for content in text.split(MESSAGE_SEPARATOR):
            content_ids = self._encoding.encode_to_numpy(content, disallowed_special=()).astype(np.int32)
            ids.append(content_ids)
            ends.append(start + np.cumsum(self._character_counts(content_ids), dtype=np.int64))
            start += len(content) + 1
        return Encoding(np.concatenate(ids), np.concatenate(ends))

    def _character_counts(self, ids: TokenIds) -> NDArray[np.int16]:
        """Return how many characters each token spells. A character counts where its first UTF-8 byte is."""
        counts = self._characters_by_token[ids]
        if not (counts < 0).any():
            return counts
        for token in np.unique(ids[counts < 0]).tolist():
            token_bytes = self._encoding.decode_single_token_bytes(token)
            self._characters_by_token[token] = sum(byte & 0xC0 != 0x80 for byte in token_bytes)
        return self._characters_by_token[ids]


def _names_and_descriptions(definition: Any) -> Iterator[str]:
    """Yield the names, parameter names and descriptions anywhere in the JSON that defines tools."""
    entries = definition.items() if isinstance(definition, dict) else enumerate(definition)
    for key, value in entries:
        if key == "properties" and isinstance(value, dict):
            yield from value.keys()
        if isinstance(value, dict | list):
            yield from _names_and_descriptions(value)
        elif key in ("name", "description"):
            yield str(value)
