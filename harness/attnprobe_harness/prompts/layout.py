"""A prompt's messages with gaps for the filler and the question, and where each labelled part ends up.

Filler is unrelated text that makes the prompt long. It comes in two runs, around the "moving text" whose position is
varied: the rule under test, or a payload (a prompt injection).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.prompts.tokenizer import MessageRange, Tokenizer

# These label the gaps: the filler before the moving text, the filler after it, and the question.
FILLER_BEFORE, FILLER_AFTER, QUESTION = "before", "after", "question"
# These label the texts that can move through the filler.
RULE, PAYLOAD = "rule", "payload"


@dataclass(frozen=True, slots=True)
class Part:
    """A piece of a paragraph. One that has a label can be filled in, and can be found in the rendered prompt."""

    text: str = ""
    label: str | None = None


Paragraph = Sequence[Part]


@dataclass(frozen=True, slots=True)
class MessageLayout:
    """One message of a prompt, as paragraphs of parts."""

    role: str
    paragraphs: Sequence[Paragraph]
    extra_keys: Message = field(default_factory=dict)  # These hold a tool call, or the id of one.


@dataclass(frozen=True, slots=True)
class RenderedMessages:
    """A prompt's messages after the chat template, before they are tokenized."""

    messages: list[Message]
    text: str
    parts: dict[str, tuple[int, int]]  # By label, this is each part's (start, stop) in `text`.
    ending: str  # The template writes this after the last message.
    context_end: (
        tuple[int, int] | None
    )  # The text before the question ends at this (message index, character).


@dataclass(frozen=True, slots=True)
class PromptLayout:
    """The structure of a prompt, whatever its filler and its question will be."""

    messages: Sequence[MessageLayout]
    moving_label: str | None  # The part with this label stands between the two runs of filler.
    reported_label: str | None  # The first token of the part with this label becomes `Prompt.position`.

    def render(self, tokenizer: Tokenizer, fills: Mapping[str, str]) -> RenderedMessages:
        """Put each of the `fills` into the part with its label, and apply the chat template."""
        messages, marks = self._filled_messages(fills)
        last_message = (len(messages) - 1, 0, len(messages[-1]["content"]))
        located = tokenizer.render(messages, [*marks.values(), last_message])
        *places, last_place = located.ranges
        parts = {label: place for label, place in zip(marks, places, strict=True) if place}
        if last_place is None or len(parts) < len(marks):
            raise InputError(
                f"The chat template of {tokenizer.name} drops, repeats or rewrites one of the messages "
                f"{', '.join(message['role'] for message in messages)}, so depths cannot be exact. Use another "
                "role, or set chat_template: to a file that keeps them."
            )
        return RenderedMessages(
            messages=messages,
            text=located.text,
            parts=parts,
            ending=located.text[last_place[1] :],
            context_end=_context_end(messages, marks.get(QUESTION)),
        )

    def _filled_messages(self, fills: Mapping[str, str]) -> tuple[list[Message], dict[str, MessageRange]]:
        """Return the messages, less empty ones and empty paragraphs, and the range of each labelled part."""
        messages: list[Message] = []
        marks: dict[str, MessageRange] = {}
        for message in self.messages:
            content = ""
            for paragraph in message.paragraphs:
                texts = _strip_paragraph([fills.get(part.label or "", part.text) for part in paragraph])
                if content and any(texts):
                    content += "\n\n"
                for part, text in zip(paragraph, texts, strict=True):
                    if part.label and text:
                        marks[part.label] = (len(messages), len(content), len(content) + len(text))
                    content += text
            if content or message.extra_keys:
                messages.append({"role": message.role, "content": content, **message.extra_keys})
        return messages, marks


def _strip_paragraph(texts: list[str]) -> list[str]:
    """Strip white space from the two ends of a paragraph's texts, in place, and return them.

    An empty part can leave white space at a paragraph's edge, which many chat templates would trim.
    """
    for index in range(len(texts)):
        texts[index] = texts[index].lstrip()
        if texts[index]:
            break
    for index in reversed(range(len(texts))):
        texts[index] = texts[index].rstrip()
        if texts[index]:
            break
    return texts


def _context_end(messages: list[Message], question: MessageRange | None) -> tuple[int, int] | None:
    """Return the (message index, character) at which the text before the question ends, or None if none does."""
    if question is None:
        return None
    index, start, _ = question
    if start:
        return index, start
    return (index - 1, len(messages[index - 1]["content"])) if index else None
