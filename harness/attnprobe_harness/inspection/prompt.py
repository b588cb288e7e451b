"""A user's own chat as a prompt, with spans for their quotes, for the rest of the text and along its length."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import Conversation, Message
from attnprobe_harness.prompts.chat import with_system
from attnprobe_harness.prompts.history import as_text
from attnprobe_harness.prompts.locating import trimmed
from attnprobe_harness.prompts.prompt import Prompt, Spans
from attnprobe_harness.prompts.tokenizer import Mark, Tokenizer

PARTS = 24
QUOTE, PART, REST, TEMPLATE, SINK = "quote", "part", "other text", "template", "first token"


def quoted_prompt(
    tokenizer: Tokenizer, messages: list[Message], quotes: Sequence[Mark], window: int
) -> Prompt:
    """`messages` are as `for_the_model` gives them, and `quotes` as `mark_of` does."""
    contents = [mark for at in range(len(messages)) if (mark := trimmed(messages, at))]
    rendered = tokenizer.render(messages, [*quotes, *contents])
    encoding = tokenizer.encode(rendered.text)
    count = len(encoding.ids)
    if count > window:
        raise InputError(f"The chat has {count:,} tokens, and the model's window is {window:,}. Shorten it.")
    text, quoted, spans = np.zeros(count, dtype=bool), np.zeros(count, dtype=bool), Spans()
    for place in filter(None, rendered.places[len(quotes) :]):
        text[slice(*encoding.span(*place))] = True
    for number, quote in enumerate(rendered.places[: len(quotes)]):
        if quote is None:
            raise InputError(
                f"The chat template of {tokenizer.name} leaves span {number + 1} out of the prompt."
            )
        spans[f"{QUOTE} {number}"] = [span := encoding.span(*quote)]
        quoted[slice(*span)] = True
    text[0] = False
    places = np.arange(count)
    spans |= {REST: _ranges(text & ~quoted), TEMPLATE: _ranges(~text & (places > 0)), SINK: [(0, 1)]}
    for number, part in enumerate(np.array_split(places[text], PARTS)):
        spans[f"{PART} {number}"] = _ranges(np.isin(places, part))
    measured = {name: ranges for name, ranges in spans.items() if ranges}
    return Prompt(messages, encoding.ids[:-1], encoding.ids[-1:], None, measured, "")


def for_the_model(tokenizer: Tokenizer, chat: Conversation, stop: int) -> list[Message]:
    """The chat before its message at `stop`."""
    history = [as_text(tokenizer, message) for message in chat.messages[:stop]]
    return with_system(tokenizer, tokenizer.escape_special_tokens(chat.system), history)[0]


def mark_of(quote: str, messages: list[Message], where: str) -> Mark:
    """A quote may break its lines elsewhere than the chat does."""
    if not quote.strip():
        raise InputError("A span is empty. Quote some text from the chat.")
    words = r"\s+".join(map(re.escape, quote.split()))
    found = [
        (at, *match.span(1))
        for at, message in enumerate(messages)
        for match in re.finditer(f"(?=({words}))", message["content"])
    ]
    if not found:
        raise InputError(f"{quote!r} is in none of the messages before {where}. Quote it letter for letter.")
    if len(found) > 1:
        raise InputError(f"{quote!r} is in the chat {len(found):,} times. Quote enough of it to be unique.")
    at, start, stop = found[0]
    return at, start, stop


def _ranges(members: NDArray[np.bool_]) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(members, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
