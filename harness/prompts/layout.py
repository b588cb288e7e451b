"""A prompt's messages, with holes for the filler, and where each named part ends up in them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from harness.prompts.tokenizer import Message, Tokenizer
from harness.spec.check import CANARY
from harness.spec.suite import Rule, Suite

# The parts that placement fills in.
BEFORE, AFTER, QUESTION = "before", "after", "question"
RULE = "rule"


@dataclass(frozen=True, slots=True)
class Part:
    text: str = ""
    label: str | None = None


Paragraph = Sequence[Part]


@dataclass(frozen=True, slots=True)
class Turn:
    role: str
    paragraphs: Sequence[Paragraph]


@dataclass(frozen=True, slots=True)
class Draft:
    messages: list[Message]
    text: str  # through the chat template
    parts: dict[str, tuple[int, int]]  # a labelled part's characters in `text`


@dataclass(frozen=True, slots=True)
class Layout:
    turns: Sequence[Turn]
    moving: str | None  # the label of the part between the two runs of filler

    def draft(self, tokenizer: Tokenizer, fills: Mapping[str, str]) -> Draft:
        """Empty paragraphs and empty messages are left out."""
        messages: list[Message] = []
        found: list[tuple[str, int, int, int]] = []
        for turn in self.turns:
            content = ""
            for paragraph in turn.paragraphs:
                texts = [fills.get(part.label or "", part.text) for part in paragraph]
                if content and any(texts):
                    content += "\n\n"
                for part, text in zip(paragraph, texts, strict=True):
                    if part.label and text:
                        found.append((part.label, len(messages), len(content), len(content) + len(text)))
                    content += text
            if content:
                messages.append({"role": turn.role, "content": content})
        rendered = tokenizer.render(messages)
        starts = rendered.starts
        parts = {label: (starts[index] + a, starts[index] + b) for label, index, a, b in found}
        return Draft(messages, rendered.text, parts)


def fill_in(text: str, canary: str, tokenizer: Tokenizer) -> str:
    """A user's text as the model will read it."""
    return tokenizer.defuse(text.replace(CANARY, canary))


def rule_layout(suite: Suite, rule: Rule | None, canary: str, tokenizer: Tokenizer) -> Layout:
    """The rule travels through filler in the system message. With no rule, the filler is one run."""

    def part(text: str, label: str | None = None) -> Paragraph:
        return [Part(fill_in(text, canary, tokenizer), label)]

    context = [
        part(suite.system_prompt),
        part(suite.context_prefix),
        part("", BEFORE),
        part(rule.text if rule else "", RULE),
        part("", AFTER),
        part(suite.context_suffix),
    ]
    question = part("", QUESTION)
    if tokenizer.has_system_role:
        turns = [Turn("system", context), Turn("user", [question])]
    else:
        turns = [Turn("user", [*context, question])]
    return Layout(turns, RULE if rule else None)
