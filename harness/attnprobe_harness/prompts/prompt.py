"""A finished prompt, and its spans: the named token ranges on which attention is measured.

Prompts that differ only in their question share a prefix, the context, which is tokenized only once. Filler is the
unrelated text that makes a prompt long.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from attnprobe_harness.logs.conversation import Conversation, Message, Tool
from attnprobe_harness.prompts.layout import (
    FILLER_AFTER,
    FILLER_BEFORE,
    QUESTION,
    RULE,
    PromptLayout,
    RenderedMessages,
)
from attnprobe_harness.prompts.reasoning_state import ReasoningState
from attnprobe_harness.prompts.tokenizer import Encoding, TokenIds, Tokenizer

Spans = dict[str, list[tuple[int, int]]]  # These are ranges of tokens, by a name such as "rule" or "filler".

# When a text's known tokens are reused, this many of its last characters are tokenized again with the new text.
OVERLAP_CHARACTERS = 600
AGREEING_TOKENS = 16  # The two tokenizations must agree on this many tokens where they are joined.


@dataclass(frozen=True, slots=True)
class LoggedReply:
    """A reply in a logged conversation. Its prompt is every message before it."""

    key: str  # This hashes the conversation, which is stored once, however many replies it holds.
    conversation: Conversation
    index: int  # This is the reply's index among the conversation's messages.

    @property
    def reply(self) -> Message:
        return self.conversation.messages[self.index]

    def history(self) -> list[Message]:
        """Return the messages before the reply, starting with the system prompt if there is one."""
        system_messages = 1 if self.conversation.system else 0
        return self.conversation.with_system_message()[: system_messages + self.index]


@dataclass(frozen=True, slots=True, eq=False)
class Prompt:
    """What is sent to a model, both as messages and as tokens. Its length is its number of tokens."""

    messages: list[Message]
    context: TokenIds  # These first tokens are the same array for every question on one context.
    tail: TokenIds  # These are the other tokens. There is always at least one.
    position: (
        int | None
    )  # This is the first token of the rule, or of the prompt injection if one is being placed.
    spans: Spans
    ending: str  # The chat template writes this after the last message.
    context_end: tuple[int, int] | None = None  # The context ends at this (message index, character).
    tools: list[Tool] | None = None
    logged: LoggedReply | None = (
        None  # For a reply read from a log, this is set and all of the above are empty.
    )
    # By the index of a reply among the messages, this is the reasoning that a provider may want back with it.
    reasoning_states: Mapping[int, ReasoningState] = field(default_factory=dict)
    prefill: str = ""  # The reply is started with this text, which is not among the messages.
    prefill_tokens: int = 0  # This many of the last tokens are the prefill's.
    retries: int = 0  # The last messages are this many pairs of a refused reply and the feedback on it.

    @property
    def prefill_ids(self) -> list[int]:
        return list(self.tail[len(self.tail) - self.prefill_tokens :].tolist())

    @property
    def token_ids(self) -> TokenIds:
        return np.concatenate([self.context, self.tail])

    def __len__(self) -> int:
        return len(self.context) + len(self.tail)


@dataclass(frozen=True, slots=True)
class TokenizedMessages:
    """Rendered messages with their tokens. Its length is its number of tokens."""

    fills: Mapping[str, str]  # These texts were put into the layout's gaps.
    rendered: RenderedMessages
    encoding: Encoding

    @classmethod
    def of(cls, layout: PromptLayout, tokenizer: Tokenizer, fills: Mapping[str, str]) -> Self:
        """Fill the layout's gaps, apply the chat template, and tokenize the result."""
        rendered = layout.render(tokenizer, fills)
        return cls(fills, rendered, tokenizer.encode(rendered.text))

    def span(self, label: str) -> tuple[int, int]:
        """Return the range of tokens that a labelled part takes."""
        return self.encoding.span(*self.rendered.parts[label])

    def spans(self) -> Spans:
        """Return the spans whose attention is measured.

        They are the labelled parts, with all the filler as "filler", and the first token (an attention sink) as
        "sink". "placebo" is a piece of filler as long as the rule, which is a control for interventions on the rule.
        """
        spans = {label: [self.span(label)] for label in self.rendered.parts}
        filler = spans.pop(FILLER_BEFORE, []) + spans.pop(FILLER_AFTER, [])
        spans["sink"] = [(0, 1)]
        if filler:
            spans["filler"] = filler
        if RULE in spans and (placebo := _placebo_span(spans[RULE][0], filler)):
            spans["placebo"] = [placebo]
        return spans

    def __len__(self) -> int:
        return len(self.encoding.ids)


def prompts_for_questions(
    layout: PromptLayout, tokenizer: Tokenizer, base: TokenizedMessages, questions: Sequence[str]
) -> list[Prompt]:
    """Return one prompt for each question. All have the filler of `base`, and share one context array."""
    variants = [_with_question(layout, tokenizer, base, question) for question in questions]
    context_tokens = min(
        min(shared_length(base.encoding.ids, variant.encoding.ids), _question_start(variant))
        for variant in variants
    )
    context = base.encoding.ids[:context_tokens]
    return [
        Prompt(
            messages=variant.rendered.messages,
            context=context,
            tail=variant.encoding.ids[context_tokens:].copy(),
            position=variant.span(layout.reported_label)[0] if layout.reported_label else None,
            spans=variant.spans(),
            ending=variant.rendered.ending,
            context_end=variant.rendered.context_end,
            tools=tokenizer.tools,
        )
        for variant in variants
    ]


def plain_prompt(tokenizer: Tokenizer, messages: list[Message], after: Prompt | None = None) -> Prompt:
    """Return the messages as a prompt with no spans. If they start with `after.context`, it reuses that array."""
    text = tokenizer.apply(messages)
    ids = tokenizer.encode(text).ids
    context, tail = ids[:-1], ids[-1:]
    context_end = None
    if after is not None and shared_length(after.context, ids) == len(after.context) < len(ids):
        context, tail = after.context, ids[len(after.context) :].copy()
        context_end = after.context_end
    return Prompt(
        messages=messages,
        context=context,
        tail=tail,
        position=None,
        spans={},
        ending=text.rpartition(messages[-1]["content"])[2],
        context_end=context_end,
        tools=tokenizer.tools,
        reasoning_states=after.reasoning_states if after else {},
    )


def shared_length(first: TokenIds, second: TokenIds) -> int:
    """Return the length of the prefix that two token arrays have in common."""
    count = min(len(first), len(second))
    differing = np.flatnonzero(first[:count] != second[:count])
    return int(differing[0]) if len(differing) else count


def encode_reusing_prefix(tokenizer: Tokenizer, text: str, known_text: str, known: Encoding) -> Encoding:
    """Tokenize `text`. As far as it starts like `known_text`, reuse the `known` tokens of that."""
    restart = _shared_characters(known_text, text) - OVERLAP_CHARACTERS
    if restart <= 0:
        return tokenizer.encode(text)
    rest = tokenizer.encode(text[restart:])
    # Join the two in the middle of their overlap, provided that they agree on the tokens there.
    known_cut = known.token_at(restart + OVERLAP_CHARACTERS // 2)
    rest_cut = rest.token_at(OVERLAP_CHARACTERS // 2)
    in_known = slice(known_cut, known_cut + AGREEING_TOKENS)
    in_rest = slice(rest_cut, rest_cut + AGREEING_TOKENS)
    ids_agree = np.array_equal(known.ids[in_known], rest.ids[in_rest])
    ends_agree = np.array_equal(known.ends[in_known], rest.ends[in_rest] + restart)
    if not (ids_agree and ends_agree):
        return tokenizer.encode(text)
    return Encoding(
        ids=np.concatenate([known.ids[:known_cut], rest.ids[rest_cut:]]),
        ends=np.concatenate([known.ends[:known_cut], rest.ends[rest_cut:] + restart]),
    )


def _shared_characters(first: str, second: str) -> int:
    """Return the length of two texts' common prefix. Comparing slices is far quicker than a loop in Python."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def _question_start(tokenized: TokenizedMessages) -> int:
    """Return the question's first token, or the last token of a prompt that has no question."""
    return tokenized.span(QUESTION)[0] if QUESTION in tokenized.rendered.parts else len(tokenized) - 1


def _with_question(
    layout: PromptLayout, tokenizer: Tokenizer, base: TokenizedMessages, question: str
) -> TokenizedMessages:
    """Return `base` with another question, without tokenizing its filler again."""
    if question == base.fills[QUESTION]:
        return base
    fills = {**base.fills, QUESTION: question}
    rendered = layout.render(tokenizer, fills)
    encoding = encode_reusing_prefix(tokenizer, rendered.text, base.rendered.text, base.encoding)
    return TokenizedMessages(fills, rendered, encoding)


def _placebo_span(rule: tuple[int, int], filler: Sequence[tuple[int, int]]) -> tuple[int, int] | None:
    """Return as many filler tokens as the rule has, next to the rule, or None if no run of filler is that long.

    They come from before the rule where there is room, because later tokens can relay what the rule says.
    """
    rule_start, rule_stop = rule
    size = rule_stop - rule_start
    for start, stop in filler:
        if stop - start >= size:
            return (stop - size, stop) if start < rule_start else (start, start + size)
    return None
