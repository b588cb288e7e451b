"""A user's own chat as a prompt, with spans for their quotes, for the rest of the text and along its length."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnprobe_harness.errors import InputError
from attnprobe_harness.prompts.prompt import Prompt, Spans
from attnprobe_harness.prompts.tokenizer import Message, Rendered, Tokenizer

PARTS = 24
QUOTE, PART, REST, TEMPLATE, SINK = "quote", "part", "other text", "template", "first token"


def quoted_prompt(
    tokenizer: Tokenizer, messages: list[Message], quotes: Sequence[str], window: int
) -> Prompt:
    messages, rendered = _render(tokenizer, _up_to_the_reply(defused(tokenizer, messages), tokenizer))
    encoding = tokenizer.encode(rendered.text)
    count = len(encoding.ids)
    if count > window:
        raise InputError(f"The chat has {count:,} tokens, and the model's window is {window:,}. Shorten it.")
    text, quoted, spans = np.zeros(count, dtype=bool), np.zeros(count, dtype=bool), Spans()
    for start, message in zip(rendered.starts, messages, strict=True):
        if message["content"]:
            text[slice(*encoding.span(start, start + len(message["content"])))] = True
    for number, quote in enumerate(quotes):
        span = encoding.span(*_locate(tokenizer.defuse(quote), messages, rendered.starts))
        spans[f"{QUOTE} {number}"], quoted[slice(*span)] = [span], True
    text[0] = False
    places = np.arange(count)
    spans |= {REST: _ranges(text & ~quoted), TEMPLATE: _ranges(~text & (places > 0)), SINK: [(0, 1)]}
    for number, part in enumerate(np.array_split(places[text], PARTS)):
        spans[f"{PART} {number}"] = _ranges(np.isin(places, part))
    measured = {name: ranges for name, ranges in spans.items() if ranges}
    return Prompt(messages, encoding.ids[:-1], encoding.ids[-1:], None, measured, "")


def defused(tokenizer: Tokenizer, value: Any) -> Any:
    """Every text within JSON data."""
    if isinstance(value, dict):
        return {tokenizer.defuse(key): defused(tokenizer, item) for key, item in value.items()}
    if isinstance(value, list):
        return [defused(tokenizer, item) for item in value]
    return tokenizer.defuse(value) if isinstance(value, str) else value


def _up_to_the_reply(messages: list[Message], tokenizer: Tokenizer) -> list[Message]:
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        warnings.warn("The chat ends with a reply, so attention is measured where that starts.", stacklevel=2)
        messages = messages[:-1]
    if not tokenizer.has_system_role and [message["role"] for message in messages[:2]] == ["system", "user"]:
        system, user, *later = messages
        return [{**user, "content": f"{system['content']}\n\n{user['content']}"}, *later]
    return messages


def _render(tokenizer: Tokenizer, messages: list[Message]) -> tuple[list[Message], Rendered]:
    """Many templates trim a message, which is then the same prompt as if it had come trimmed."""
    trimmed = [{**message, "content": message["content"].strip()} for message in messages]
    if tokenizer.apply(trimmed) == tokenizer.apply(messages):
        messages = trimmed
    return messages, tokenizer.render(messages)


def _locate(quote: str, messages: list[Message], starts: list[int]) -> tuple[int, int]:
    """A quote may break its lines elsewhere than the chat does."""
    if not quote.strip():
        raise InputError("A span is empty. Quote some text from the chat.")
    words = r"\s+".join(map(re.escape, quote.split()))
    found = [
        (start + match.start(1), start + match.end(1))
        for start, message in zip(starts, messages, strict=True)
        for match in re.finditer(f"(?=({words}))", message["content"])
    ]
    if not found:
        raise InputError(
            f"{quote!r} is in none of the messages before the reply. Quote it letter for letter."
        )
    if len(found) > 1:
        raise InputError(f"{quote!r} is in the chat {len(found):,} times. Quote enough of it to be unique.")
    return found[0]


def _ranges(members: NDArray[np.bool_]) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(members, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
