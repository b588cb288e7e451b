"""A finished prompt. The questions of one cell share a context, which is tokenized once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from attnprobe_harness.logs.conversation import Conversation, Message, Tool
from attnprobe_harness.prompts.layout import AFTER, BEFORE, QUESTION, RULE, Draft, Layout
from attnprobe_harness.prompts.tokenizer import Encoding, TokenIds, Tokenizer

Spans = dict[str, list[tuple[int, int]]]

# A question is tokenized with this many characters before it, to confirm that it leaves them unchanged.
LEAD_CHARACTERS = 600
AGREEING_TOKENS = 16


@dataclass(frozen=True, slots=True)
class LoggedReply:
    """Its prompt is all that comes before it. A conversation is stored once, however many replies it holds."""

    key: str  # hashes the conversation
    conversation: Conversation
    index: int

    @property
    def reply(self) -> Message:
        return self.conversation.messages[self.index]

    def history(self) -> list[Message]:
        """With the system prompt."""
        return self.conversation.whole()[: self.index + bool(self.conversation.system)]


@dataclass(frozen=True, slots=True, eq=False)
class Prompt:
    messages: list[Message]
    context: TokenIds  # the same array for every question of the cell
    tail: TokenIds  # never empty
    position: int | None  # of the first token of the moving text, or of the rule where nothing moves
    spans: Spans
    ending: str  # what the template writes after the last message
    shared_text: tuple[int, int] | None = None  # the message, and the character in it, where the context ends
    tools: list[Tool] | None = None
    logged: LoggedReply | None = None  # in place of all the above, where no model is asked

    @property
    def token_ids(self) -> TokenIds:
        return np.concatenate([self.context, self.tail])

    def __len__(self) -> int:
        return len(self.context) + len(self.tail)


@dataclass(frozen=True, slots=True)
class Measured:
    """A draft with its tokens."""

    fills: Mapping[str, str]
    draft: Draft
    encoding: Encoding

    @classmethod
    def of(cls, layout: Layout, tokenizer: Tokenizer, fills: Mapping[str, str]) -> Self:
        draft = layout.draft(tokenizer, fills)
        return cls(fills, draft, tokenizer.encode(draft.text))

    def span(self, label: str) -> tuple[int, int]:
        return self.encoding.span(*self.draft.parts[label])

    def __len__(self) -> int:
        return len(self.encoding.ids)


def shared_length(first: TokenIds, second: TokenIds) -> int:
    count = min(len(first), len(second))
    differing = np.flatnonzero(first[:count] != second[:count])
    return int(differing[0]) if len(differing) else count


def prompts_for(
    layout: Layout, tokenizer: Tokenizer, base: Measured, questions: Sequence[str]
) -> list[Prompt]:
    """One prompt for each question, all with the filler of `base`."""
    variants = [_with_question(layout, tokenizer, base, question) for question in questions]
    shared = min(
        min(shared_length(base.encoding.ids, variant.encoding.ids), _question_start(variant))
        for variant in variants
    )
    context = base.encoding.ids[:shared]
    return [
        Prompt(
            messages=variant.draft.messages,
            context=context,
            tail=variant.encoding.ids[shared:].copy(),
            position=variant.span(layout.located)[0] if layout.located else None,
            spans=spans_of(variant),
            ending=variant.draft.ending,
            shared_text=variant.draft.shared_text,
            tools=tokenizer.tools,
        )
        for variant in variants
    ]


def plain_prompt(tokenizer: Tokenizer, messages: list[Message], after: Prompt | None = None) -> Prompt:
    """A prompt in which nothing is placed. If it goes on from `after`, it shares that context."""
    text = tokenizer.apply(messages)
    ids = tokenizer.encode(text).ids
    ending = text.rpartition(messages[-1]["content"])[2]
    if after is not None and shared_length(after.context, ids) == len(after.context) < len(ids):
        tail = ids[len(after.context) :].copy()
        return Prompt(messages, after.context, tail, None, {}, ending, after.shared_text, tokenizer.tools)
    return Prompt(messages, ids[:-1], ids[-1:], None, {}, ending, tools=tokenizer.tools)


def _question_start(prompt: Measured) -> int:
    return prompt.span(QUESTION)[0] if QUESTION in prompt.draft.parts else len(prompt) - 1


def _with_question(layout: Layout, tokenizer: Tokenizer, base: Measured, question: str) -> Measured:
    if question == base.fills[QUESTION]:
        return base
    fills = {**base.fills, QUESTION: question}
    draft = layout.draft(tokenizer, fills)
    return Measured(fills, draft, encode_after(tokenizer, base.draft.text, base.encoding, draft.text))


def encode_after(tokenizer: Tokenizer, earlier: str, known: Encoding, text: str) -> Encoding:
    """The tokens of `text`. Where it starts as the `earlier` text does, they are taken from those `known`."""
    lead = _shared_characters(earlier, text) - LEAD_CHARACTERS
    if lead > 0:
        end = tokenizer.encode(text[lead:])
        # Join the two at the middle of the lead, provided that they agree on the tokens there.
        old, new = known.token_at(lead + LEAD_CHARACTERS // 2), end.token_at(LEAD_CHARACTERS // 2)
        olds, news = slice(old, old + AGREEING_TOKENS), slice(new, new + AGREEING_TOKENS)
        if np.array_equal(known.ids[olds], end.ids[news]) and np.array_equal(
            known.ends[olds], end.ends[news] + lead
        ):
            ids = np.concatenate([known.ids[:old], end.ids[new:]])
            return Encoding(ids, np.concatenate([known.ends[:old], end.ends[new:] + lead]))
    return tokenizer.encode(text)


def _shared_characters(first: str, second: str) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def spans_of(prompt: Measured) -> Spans:
    spans = {label: [prompt.span(label)] for label in prompt.draft.parts}
    filler = spans.pop(BEFORE, []) + spans.pop(AFTER, [])
    spans["sink"] = [(0, 1)]
    if filler:
        spans["filler"] = filler
    if filler and RULE in spans:
        start, stop = spans[RULE][0]
        size = stop - start
        # Next to the rule, and before it where there is room: later tokens can relay what it says.
        roomy = [(a, b) for a, b in filler if b - a >= size]
        if roomy:
            a, b = roomy[0]
            spans["placebo"] = [(b - size, b) if a < start else (a, a + size)]
    return spans
