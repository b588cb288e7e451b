"""A prompt's messages, with holes for the filler, and where each named part ends up in them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.prompts.tokenizer import Mark, Tokenizer

# The parts that placement fills in.
BEFORE, AFTER, QUESTION = "before", "after", "question"
RULE, PAYLOAD = "rule", "payload"


@dataclass(frozen=True, slots=True)
class Part:
    text: str = ""
    label: str | None = None


Paragraph = Sequence[Part]


@dataclass(frozen=True, slots=True)
class Turn:
    role: str
    paragraphs: Sequence[Paragraph]
    extras: Message = field(default_factory=dict)  # a tool call, or the id of one


@dataclass(frozen=True, slots=True)
class Draft:
    messages: list[Message]
    text: str  # through the chat template
    parts: dict[str, tuple[int, int]]  # a labelled part's characters in `text`
    ending: str
    shared_text: tuple[int, int] | None


@dataclass(frozen=True, slots=True)
class Layout:
    turns: Sequence[Turn]
    moving: str | None  # the label of the part between the two runs of filler
    located: str | None  # the label of the part whose position is reported

    def draft(self, tokenizer: Tokenizer, fills: Mapping[str, str]) -> Draft:
        """Empty paragraphs and empty messages are left out."""
        messages: list[Message] = []
        found: dict[str, Mark] = {}
        for turn in self.turns:
            content = ""
            for paragraph in turn.paragraphs:
                texts = _stripped([fills.get(part.label or "", part.text) for part in paragraph])
                if content and any(texts):
                    content += "\n\n"
                for part, text in zip(paragraph, texts, strict=True):
                    if part.label and text:
                        found[part.label] = (len(messages), len(content), len(content) + len(text))
                    content += text
            if content or turn.extras:
                messages.append({"role": turn.role, "content": content, **turn.extras})
        *places, last = (rendered := tokenizer.render(messages, [*found.values(), _whole(messages)])).places
        parts = {label: place for label, place in zip(found, places, strict=True) if place}
        if last is None or len(parts) < len(found):
            raise InputError(
                f"The chat template of {tokenizer.name} drops, repeats or rewrites one of the messages "
                f"{', '.join(message['role'] for message in messages)}, so depths cannot be exact. Use another "
                "role, or set chat_template: to a file that keeps them."
            )
        ending = rendered.text[last[1] :]
        return Draft(messages, rendered.text, parts, ending, _shared_text(messages, found.get(QUESTION)))


def _whole(messages: list[Message]) -> Mark:
    return len(messages) - 1, 0, len(messages[-1]["content"])


def _stripped(texts: list[str]) -> list[str]:
    """An empty part can leave white space at a paragraph's edge, which many chat templates would trim."""
    for order, strip in ((range(len(texts)), str.lstrip), (reversed(range(len(texts))), str.rstrip)):
        for index in order:
            texts[index] = strip(texts[index])
            if texts[index]:
                break
    return texts


def _shared_text(messages: list[Message], question: tuple[int, int, int] | None) -> tuple[int, int] | None:
    if question is None:
        return None
    index, start, _ = question
    if start:
        return index, start
    return (index - 1, len(messages[index - 1]["content"])) if index else None
