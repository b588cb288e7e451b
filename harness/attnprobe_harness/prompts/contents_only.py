"""Counts the messages' contents alone, with tiktoken, for a provider whose chat template is private."""

from collections.abc import Iterator, Sequence
from copy import copy
from datetime import date
from itertools import accumulate, chain
from typing import Any, Self

import numpy as np
import tiktoken

from attnprobe_harness.errors import InputError, first_line
from attnprobe_harness.hashing import digest
from attnprobe_harness.logs.conversation import Message, Tool, calls_in
from attnprobe_harness.parsing.base import suggestion
from attnprobe_harness.prompts.tokenizer import FIXED_DAY, Encoding, Mark, Rendered, Traits

PREFIX = "tiktoken:"
BOUNDARY = "\uffff"  # a noncharacter, which stands between messages and is no token


class Uncounted:
    """Has no template and no tokens, for replies that are read from a log."""

    name = fingerprint = vocabulary = "none"
    exact = False
    has_system_role = True
    stop: tuple[str, ...] = ()
    tools: list[Tool] | None = None
    traits = Traits()
    _agent = False

    def with_tools(self, tools: list[Tool] | None) -> Self:
        agent = copy(self)
        agent.tools, agent._agent = tools or None, True
        return agent

    def escape_special_tokens(self, text: str) -> str:
        return text.replace(BOUNDARY, "\ufffd")

    def apply(self, messages: Sequence[Message], day: date = FIXED_DAY) -> str:
        return BOUNDARY.join(self._texts(messages))

    def render(self, messages: Sequence[Message], marks: Sequence[Mark]) -> Rendered:
        texts = self._texts(messages)
        starts = list(accumulate((len(text) + 1 for text in texts), initial=0))[-len(messages) - 1 :]
        return Rendered(BOUNDARY.join(texts), [(starts[at] + a, starts[at] + b) for at, a, b in marks])

    def as_written(self, messages: Sequence[Message], reply: Message) -> None:
        return None

    def parse_reply(self, text: str, ending: str) -> None:
        return None

    def encode(self, text: str) -> Encoding:
        return Encoding(np.empty(0, np.int32), np.empty(0, np.int64))

    def _texts(self, messages: Sequence[Message]) -> list[str]:
        """Of an agent's prompt, also what every provider must show of its tools and its calls."""
        if not self._agent:
            return [message["content"] for message in messages]
        texts = ["".join([message["content"], *chain(*calls_in(message))]) for message in messages]
        return [" ".join(_described(self.tools)), *texts] if self.tools else texts


def _described(data: Any) -> Iterator[str]:
    """The names and descriptions in tools' definitions."""
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        if isinstance(value, dict | list):
            yield from value if key == "properties" and isinstance(value, dict) else ()
            yield from _described(value)
        elif key in ("name", "description"):
            yield str(value)


class TiktokenTokenizer(Uncounted):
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
