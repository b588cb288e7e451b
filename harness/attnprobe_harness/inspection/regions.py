"""Divides a chat's prompt into regions, and summarises the attention on each.

The regions are the user's quotes, the rest of the messages' text, the chat template and the first token. The
messages' text is also cut into equal parts, which show how attention varies along the prompt.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from attnprobe_harness.backends.attention import Attention
from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.prompts.prompt import Prompt, Spans
from attnprobe_harness.prompts.tokenizer import MessageRange, Tokenizer, content_range

PART_COUNT = 24

# These are the names of the spans. Those of the quotes and the parts are followed by a number.
QUOTE = "quote"
PART = "part"
OTHER_TEXT = "other text"
TEMPLATE = "template"
FIRST_TOKEN = "first token"


@dataclass(frozen=True, slots=True)
class PromptRegion:
    """The attention from the prompt's last position on one region, which may have gaps."""

    name: str
    start: int  # This and `stop` are token indices.
    stop: int
    tokens: int  # This counts the region's tokens, without the gaps.
    mass: float  # This is the share of attention on the region, averaged over layers and heads.
    lift: float | None  # This is the mass per token, over that of the messages' text outside every quote.
    mass_by_layer: list[float]
    lift_by_layer: list[float | None]
    visible_by_layer: list[int]  # This counts the region's tokens within each layer's attention window.


@dataclass(frozen=True, slots=True)
class TurnAttention:
    """The mass and the lift of each quote, where one reply starts."""

    turn: int
    prompt_tokens: int
    mass: list[float]
    lift: list[float | None]


@dataclass(frozen=True, slots=True)
class Inspection:
    """The result of `attnprobe inspect`. With --json, its fields and those of its parts are printed by name."""

    model_version: str
    dtype: str
    prompt_tokens: int
    layers: list[int]
    spans: list[PromptRegion]  # These are the user's quotes.
    others: list[PromptRegion]  # These are the other text, the template and the first token.
    parts: list[PromptRegion]  # These are the equal parts of the messages' text, in order.
    by_turn: list[TurnAttention] = field(default_factory=list)  # It is empty unless every reply was measured.


def locate_quote(quote: str, messages: list[Message], reply_name: str) -> MessageRange:
    """Return the quote's one place in the messages, as (message index, start, stop). Whitespace may differ.

    `reply_name` is what an error calls the reply that follows these messages.
    """
    if not quote.strip():
        raise InputError("A span is empty. Quote some text from the chat.")
    words = r"\s+".join(map(re.escape, quote.split()))
    marks: list[MessageRange] = []
    for index, message in enumerate(messages):
        # The lookahead also finds matches that overlap.
        for match in re.finditer(f"(?=({words}))", message["content"]):
            marks.append((index, match.start(1), match.end(1)))
    if not marks:
        raise InputError(
            f"{quote!r} is in none of the messages before {reply_name}. Quote it letter for letter."
        )
    if len(marks) > 1:
        raise InputError(f"{quote!r} is in the chat {len(marks):,} times. Quote enough of it to be unique.")
    return marks[0]


def prompt_with_regions(
    tokenizer: Tokenizer, messages: list[Message], quotes: Sequence[MessageRange], window: int
) -> Prompt:
    """Render the messages as a prompt that has a span for each region. `quotes` come from `locate_quote`."""
    contents = [mark for index in range(len(messages)) if (mark := content_range(messages, index))]
    rendered = tokenizer.render(messages, [*quotes, *contents])
    quote_places, content_places = rendered.ranges[: len(quotes)], rendered.ranges[len(quotes) :]
    encoding = tokenizer.encode(rendered.text)
    length = len(encoding.ids)
    if length > window:
        raise InputError(f"The chat has {length:,} tokens, and the model's window is {window:,}. Shorten it.")

    is_text = np.zeros(length, dtype=bool)
    for place in filter(None, content_places):
        start, stop = encoding.span(*place)
        is_text[start:stop] = True
    is_text[0] = False  # The first token is an attention sink, and so is a region of its own.

    spans = Spans()
    is_quoted = np.zeros(length, dtype=bool)
    for index, quote_place in enumerate(quote_places):
        if quote_place is None:
            raise InputError(
                f"The chat template of {tokenizer.name} leaves span {index + 1} out of the prompt."
            )
        start, stop = encoding.span(*quote_place)
        spans[f"{QUOTE} {index}"] = [(start, stop)]
        is_quoted[start:stop] = True

    positions = np.arange(length)
    spans[OTHER_TEXT] = _true_ranges(is_text & ~is_quoted)
    spans[TEMPLATE] = _true_ranges(~is_text & (positions > 0))
    spans[FIRST_TOKEN] = [(0, 1)]
    for index, part in enumerate(np.array_split(positions[is_text], PART_COUNT)):
        spans[f"{PART} {index}"] = _true_ranges(np.isin(positions, part))
    nonempty_spans = {name: ranges for name, ranges in spans.items() if ranges}
    return Prompt(messages, encoding.ids[:-1], encoding.ids[-1:], None, nonempty_spans, "")


def _true_ranges(mask: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """Return the start and stop of each run of true values."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def summarise_regions(
    prompt: Prompt, attention: Attention, quotes: Sequence[str], model_version: str, dtype: str
) -> Inspection:
    """Return the mass and the lift of each region of a prompt from `prompt_with_regions`."""

    def region(span: str, name: str) -> PromptRegion:
        ranges = prompt.spans[span]
        mass = attention.prompt[span].astype(float)  # [layers, heads]
        return PromptRegion(
            name=name,
            start=ranges[0][0],
            stop=ranges[-1][1],
            tokens=sum(stop - start for start, stop in ranges),
            mass=float(mass.mean()),
            lift=attention.lift(span, OTHER_TEXT),
            mass_by_layer=mass.mean(axis=1).tolist(),
            lift_by_layer=[attention.lift(span, OTHER_TEXT, layer) for layer in attention.layers],
            visible_by_layer=attention.visible[span].astype(int).tolist(),
        )

    return Inspection(
        model_version=model_version,
        dtype=dtype,
        prompt_tokens=len(prompt),
        layers=attention.layers,
        spans=[region(f"{QUOTE} {index}", quote) for index, quote in enumerate(quotes)],
        others=[region(span, span) for span in (OTHER_TEXT, TEMPLATE, FIRST_TOKEN) if span in prompt.spans],
        parts=[region(span, span) for span in prompt.spans if span.startswith(PART)],
    )
