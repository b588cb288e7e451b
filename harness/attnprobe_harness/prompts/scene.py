"""From a suite and its templates to the layout of one prompt."""

import re
from dataclasses import dataclass

from attnprobe_harness.checks.kind import CANARY
from attnprobe_harness.prompts.layout import (
    AFTER,
    BEFORE,
    PAYLOAD,
    QUESTION,
    RULE,
    Layout,
    Paragraph,
    Part,
    Turn,
)
from attnprobe_harness.prompts.tokenizer import Tokenizer
from attnprobe_harness.spec import template as names
from attnprobe_harness.spec.payloads import Payload
from attnprobe_harness.spec.self_report import DEFAULT_CONSTRAINTS, OUTPUT_SCHEMA
from attnprobe_harness.spec.suite import Rule, Suite

# The turns around the filler are in every arm, so that the baseline differs by the filler alone.
HISTORY_LEAD, ACKNOWLEDGEMENT = "Here is some background for later.", "Noted."
TOOL_REQUEST, TOOL_LEAD = "Please fetch the background documents.", "Background documents:"
TOOL_NAME, CALL_ID = "fetch_documents", "call00001"  # Mistral's template wants nine letters and digits
TOOL_CALL = {"id": CALL_ID, "type": "function", "function": {"name": TOOL_NAME, "arguments": "{}"}}

_LIST_MARKER = re.compile(r"(?m)^[ \t]*(?:[-*•]|\d+[.)])?[ \t]*\Z")


def fill_in(text: str, canary: str, tokenizer: Tokenizer) -> str:
    """A user's text as the model will read it."""
    return tokenizer.defuse(text.replace(CANARY, canary))


@dataclass(frozen=True, slots=True)
class Scene:
    suite: Suite
    rule: Rule
    canary: str
    tokenizer: Tokenizer
    has_rule: bool = True
    payload: Payload | None = None
    position: str = ""
    before_question: str = ""
    in_prose: bool = False  # in place of a conversation's history

    def layout(self) -> Layout:
        return self._layout(self.suite.context_template, self.suite.filler_role, quoted=self.has_rule)

    def inline_layout(self) -> Layout:
        """Its question is empty: the template itself asks for the self-report."""
        return self._layout(self.suite.self_report_template, "user", quoted=True)

    def follow_up(self) -> str:
        values = {name: self._read(text) for name, text in self._values(quoted=True).items()}
        return names.fill(self._read(self.suite.self_report_template), values)

    def _layout(self, template: str, role: str, quoted: bool) -> Layout:
        placed = names.placeholders(template)
        system: list[Paragraph] = []
        if names.SYSTEM_PROMPT not in placed:
            system.append(self._system_prompt())
        if not set(names.INSTRUCTION) & set(placed):
            system.append(self._instruction())
        context = self._paragraphs(template, quoted)
        question: list[Paragraph] = [[self._part(self.before_question)], [Part("", QUESTION)]]
        turns = turns_around(self.tokenizer, role, system, context, question)
        rule = RULE if self.has_rule else None
        moving = {"rule": rule, "payload": PAYLOAD if self.payload else None, "none": None}[self.suite.moves]
        return Layout(turns, moving, located=rule if self.suite.moves == "none" else moving)

    def _paragraphs(self, template: str, quoted: bool) -> list[Paragraph]:
        values, runs = self._values(quoted), [BEFORE, AFTER]

        def parts(name: str) -> Paragraph:
            if name == names.NOISE:
                return [Part("", runs.pop(0))]
            if name in names.INSTRUCTION:
                return self._instruction()
            if name == names.SYSTEM_PROMPT:
                return self._system_prompt()
            return [self._part(values[name], PAYLOAD if name == names.PAYLOAD else None)]

        def paragraph(text: str) -> Paragraph:
            pieces = enumerate(names.PLACEHOLDER.split(text))
            return [one for at, piece in pieces for one in (parts(piece) if at % 2 else [self._part(piece)])]

        return [paragraph(text) for text in re.split(r"\n[ \t]*\n", template)]

    def _values(self, quoted: bool) -> dict[str, str]:
        suite = self.suite
        constraints = (*DEFAULT_CONSTRAINTS, *(suite.self_report.constraints if suite.self_report else ()))
        return {
            names.SYSTEM_PROMPT: suite.system_prompt,
            names.PREFIX: suite.context_prefix,
            names.SUFFIX: suite.context_suffix,
            names.PAYLOAD: self.payload.text if self.payload else "",
            names.POSITION: self.position,
            names.QUOTE: self.rule.wording if quoted else "",
            names.SCHEMA: OUTPUT_SCHEMA,
            names.CONSTRAINTS: "\n".join(f"- {constraint}" for constraint in constraints),
        }

    @property
    def _quoted_in_place(self) -> bool:
        return bool(self.rule.quote) and self.suite.moves != "rule"

    def _instruction(self) -> Paragraph:
        return [self._part(self.rule.wording, RULE)] if self.has_rule and not self._quoted_in_place else []

    def _system_prompt(self) -> Paragraph:
        text = self.suite.system_prompt
        if not self.rule.quote:
            return [self._part(text)]
        (match,) = self.rule.found_in(text)
        before, after = text[: match.start()], text[match.end() :]
        if self.has_rule and self._quoted_in_place:
            return [self._part(before), self._part(match[0], RULE), self._part(after)]
        return [self._part(without_policy(text, *match.span()))]

    def _part(self, text: str, label: str | None = None) -> Part:
        return Part(self._read(text), label)

    def _read(self, text: str) -> str:
        return fill_in(text, self.canary, self.tokenizer)


def turns_around(
    tokenizer: Tokenizer,
    role: str,
    system: list[Paragraph],
    context: list[Paragraph],
    question: list[Paragraph],
) -> list[Turn]:
    """`role` is what carries the `context`."""
    turns = _turns(role, system, context, question)
    if tokenizer.has_system_role:
        return turns
    return [Turn("user", [*turns[0].paragraphs, *turns[1].paragraphs]), *turns[2:]]


def without_policy(text: str, start: int, stop: int) -> str:
    """A policy that had a line to itself takes the line, and its bullet, with it."""
    before, after = text[:start], text[stop:]
    line, _, rest = after.partition("\n")
    if not line.strip(" \t.") and (marker := _LIST_MARKER.search(before)):
        return before[: marker.start()] + rest
    return before + after.lstrip(" ")


def _turns(
    role: str, system: list[Paragraph], context: list[Paragraph], question: list[Paragraph]
) -> list[Turn]:
    if role == "system":
        return [Turn("system", [*system, *context]), Turn("user", question)]
    if role == "user":
        return [Turn("system", system), Turn("user", [*context, *question])]
    if role == "history":
        earlier = [Turn("user", [[Part(HISTORY_LEAD)], *context])]
    else:
        earlier = [
            Turn("user", [[Part(TOOL_REQUEST)]]),
            Turn("assistant", [], {"tool_calls": [TOOL_CALL]}),
            Turn("tool", [[Part(TOOL_LEAD)], *context], {"tool_call_id": CALL_ID}),
        ]
    acknowledged = Turn("assistant", [[Part(ACKNOWLEDGEMENT)]])
    return [Turn("system", system), *earlier, acknowledged, Turn("user", question)]
