"""A conversation up to some message as a prompt, with spans for the rule, the history and that last message."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from attnprobe_harness.config.rule import Rule
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.parsing.quoting import without_policy
from attnprobe_harness.prompts.history import for_template
from attnprobe_harness.prompts.layout import BEFORE, QUESTION, RULE, Draft
from attnprobe_harness.prompts.locating import trimmed
from attnprobe_harness.prompts.prompt import Measured, Prompt, encode_after, shared_length, spans_of
from attnprobe_harness.prompts.prompt_spec import fill_in
from attnprobe_harness.prompts.tokenizer import Encoding, Mark, Tokenizer

ENDING_CHARACTERS = 80  # that are taken for the template's own, after a last message with no text
FIRST, LAST = "first", "last"  # the messages at the ends of the history


@dataclass(frozen=True, slots=True)
class SystemPrompt:
    text: str
    rule: tuple[int, int] | None  # its characters

    @classmethod
    def of(cls, text: str, rule: Rule, rules: Sequence[Rule] = ()) -> Self:
        """Those of `rules` that it lacks are added at its end, so that one reply can serve them all."""
        added = [other.wording for other in rules if other.text and not other.found_in(text)]
        whole = "\n\n".join([text.rstrip(), *added]).lstrip() if added else text
        if not (found := rule.found_in(text)) and rule.wording in added:
            start = whole.rindex(f"\n\n{rule.wording}") + 2 if whole.find(rule.wording) else 0
            return cls(whole, (start, start + len(rule.wording)))
        return cls(whole, rule.found_in(whole)[0].span() if found else None)

    def with_fixes(self, fixes: FixSet, rule: Rule, rules: Sequence[Rule]) -> "SystemPrompt":
        """`rules` are those that it holds. Of a rule that stands twice, the later copy is measured."""
        text = fixes.draft(self.text, rules).system_message()
        found = fixes.worded(rule).found_in(text)
        return SystemPrompt(text, found[-1].span() if found else None)

    def without(self, rule: Rule) -> "SystemPrompt":
        text = self.text
        for match in reversed(rule.found_in(text)):
            text = without_policy(text, *match.span())
        return SystemPrompt(text.strip(), None)

    def filled_in(self, canary: str, tokenizer: Tokenizer) -> "SystemPrompt":
        start, stop = self.rule or (0, 0)
        before, rule, after = (
            fill_in(part, canary, tokenizer)
            for part in (self.text[:start], self.text[start:stop], self.text[stop:])
        )
        return SystemPrompt(before + rule + after, self.rule and (len(before), len(before + rule)))


class ChatPrompter:
    """Builds the prompts of one conversation. Each is tokenized only from where it leaves the one before."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._last = "", tokenizer.encode("")

    def length(self, system: SystemPrompt, history: Sequence[Message]) -> int:
        return len(
            self._encode(self.tokenizer.apply(with_system(self.tokenizer, system.text, history)[0])).ids
        )

    def prompts(
        self, system: SystemPrompt, histories: Sequence[Sequence[Message]], asked: bool
    ) -> list[Prompt]:
        """The `histories` differ only in their last message. Unless that is `asked`, the next turn will share it."""
        variants = [self._measured(system, history) for history in histories]
        first = variants[0].encoding.ids
        shared = min(shared_length(first, variant.encoding.ids[:-1]) for variant in variants)
        if asked:
            shared = min([shared, *(v.span(QUESTION)[0] for v in variants if QUESTION in v.draft.parts)])
        context = first[:shared]
        return [
            Prompt(
                messages=(draft := variant.draft).messages,
                context=context,
                tail=variant.encoding.ids[shared:].copy(),
                position=variant.span(RULE)[0] if RULE in draft.parts else None,
                spans=spans_of(variant),
                ending=draft.ending,
                shared_text=_shared_text(draft.messages[:-1] if asked else draft.messages),
                tools=self.tokenizer.tools,
            )
            for variant in variants
        ]

    def _measured(self, system: SystemPrompt, history: Sequence[Message]) -> Measured:
        messages, (opening, offset) = with_system(self.tokenizer, system.text, history)

        def mark(at: int) -> Mark | None:
            return trimmed(messages, at, offset if at == opening else 0)

        # Templates drop or move the text beside a call, and a reply's reasoning.
        plain = [at for at in range(opening, len(messages) - 1) if _is_plain(messages[at])]
        wanted = {RULE: system.rule and (0, *system.rule), QUESTION: mark(len(messages) - 1)}
        wanted |= {FIRST: mark(plain[0]), LAST: mark(plain[-1])} if plain else {}
        marks = {label: found for label, found in wanted.items() if found}
        rendered = self.tokenizer.render(messages, list(marks.values()))
        parts = {label: place for label, place in zip(marks, rendered.places, strict=True) if place}
        first, last = parts.pop(FIRST, None), parts.pop(LAST, None)
        if first and last and not any(first[0] <= start < last[1] for start, _ in parts.values()):
            parts[BEFORE] = first[0], last[1]
        ending = rendered.text[parts[QUESTION][1] if QUESTION in parts else -ENDING_CHARACTERS :]
        return Measured({}, Draft(messages, rendered.text, parts, ending, None), self._encode(rendered.text))

    def _encode(self, text: str) -> Encoding:
        self._last = text, encode_after(self.tokenizer, *self._last, text)
        return self._last[1]


def with_system(
    tokenizer: Tokenizer, system: str, history: Sequence[Message]
) -> tuple[list[Message], tuple[int, int]]:
    """The messages for the template. And the message, and the character in it, where the history starts."""
    messages = for_template(tokenizer, history)
    if not system:
        return messages, (0, 0)
    if tokenizer.has_system_role:
        return [{"role": "system", "content": system}, *messages], (1, 0)
    if not messages or messages[0]["role"] != "user":
        return [{"role": "user", "content": system}, *messages], (1, 0)
    first = {**messages[0], "content": f"{system}\n\n{messages[0]['content']}"}
    return [first, *messages[1:]], (0, len(system) + 2)


def _is_plain(message: Message) -> bool:
    return bool(message["content"]) and "tool_calls" not in message


def _shared_text(messages: list[Message]) -> tuple[int, int] | None:
    at = next((at for at in reversed(range(len(messages))) if _is_plain(messages[at])), None)
    return None if at is None else (at, len(messages[at]["content"]))
