"""From a suite and its templates to the layout of one prompt."""

import re
from dataclasses import dataclass

from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.config import template as names
from attnprobe_harness.config.payloads import Payload
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.self_report import DEFAULT_CONSTRAINTS, OUTPUT_SCHEMA
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.parsing.quoting import find_quote, without_policy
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

# The turns around the filler are in every arm, so that the baseline differs by the filler alone.
HISTORY_LEAD, ACKNOWLEDGEMENT = "Here is some background for later.", "Noted."
TOOL_REQUEST, TOOL_LEAD = "Please fetch the background documents.", "Background documents:"
TOOL_NAME, CALL_ID = "fetch_documents", "call00001"  # Mistral's template wants nine letters and digits
TOOL_CALL = {"id": CALL_ID, "type": "function", "function": {"name": TOOL_NAME, "arguments": "{}"}}


def fill_in(text: str, canary: str, tokenizer: Tokenizer) -> str:
    """A user's text as the model will read it."""
    return tokenizer.escape_special_tokens(text.replace(CANARY, canary))


@dataclass(frozen=True, slots=True)
class _Pieces:
    """The system prompt and the rule, before a template puts them anywhere."""

    first: list[Paragraph]  # that a fix puts at the start of the system message
    system_prompt: Paragraph
    instruction: Paragraph  # empty unless the rule stands apart from all of these
    last: list[Paragraph]

    @property
    def show_the_rule(self) -> bool:
        paragraphs = (*self.first, self.system_prompt, self.instruction, *self.last)
        return any(part.label == RULE for paragraph in paragraphs for part in paragraph)


@dataclass(frozen=True, slots=True)
class PromptSpec:
    suite: Suite
    rule: Rule
    canary: str
    tokenizer: Tokenizer
    has_rule: bool = True
    payload: Payload | None = None
    position: str = ""
    before_question: str = ""
    in_prose: bool = False  # in place of a conversation's history
    length: int = 0  # of a prompt with filler, on which a fix's reminder may depend
    with_fixes: bool = True

    @property
    def fixes(self) -> FixSet:
        """With no rule there are none: a fix would put the rule back."""
        return FixSet(self.suite.fixes if self.has_rule and self.with_fixes else ())

    @property
    def rules(self) -> list[Rule]:
        """Those that a prompt with filler holds: its own, and the others that stand in the system prompt."""
        fixes = self.fixes
        replaced = fixes.replaces_system_prompt and fixes.base_prompt(self.suite.system_prompt)
        standing = (rule for rule in self.suite.rules if rule.quote or (replaced and rule.found_in(replaced)))
        return [self.rule, *(rule for rule in standing if rule.id != self.rule.id)]

    def lead_in(self, reminders: list[str]) -> str:
        """What is said just before the question."""
        return "\n\n".join(dict.fromkeys(filter(None, [*reminders, self.before_question])))

    def layout(self) -> Layout:
        return self._layout(self.suite.context_template, self.suite.filler_role, quoted=self.has_rule)

    def inline_layout(self) -> Layout:
        """Its question is empty: the template itself asks for the self-report."""
        return self._layout(self.suite.self_report_template, "user", quoted=True)

    def follow_up(self) -> str:
        values = {name: self._read(text) for name, text in self._values(quoted=True).items()}
        return names.fill_template(self._read(self.suite.self_report_template), values)

    def _layout(self, template: str, role: str, quoted: bool) -> Layout:
        placed, pieces = names.placeholders(template), self._pieces()
        system = [*pieces.first]
        if names.SYSTEM_PROMPT not in placed:
            system.append(pieces.system_prompt)
        if not set(names.RULE_PLACEHOLDERS) & set(placed):
            system.append(pieces.instruction)
        context = self._paragraphs(template, pieces, quoted)
        (context if role == "system" else system).extend(pieces.last)
        lead_in = self.lead_in(self.fixes.draft("", self.rules, self.length).before_question)
        question: list[Paragraph] = [[self._part(lead_in)], [Part("", QUESTION)]]
        turns = turns_around(self.tokenizer, role, system, context, question)
        if self.suite.moves == "payload":
            return Layout(turns, payload := PAYLOAD if self.payload else None, located=payload)
        moving = RULE if self.suite.moves == "rule" and pieces.instruction else None
        return Layout(turns, moving, located=RULE if pieces.show_the_rule else None)

    def _paragraphs(self, template: str, pieces: _Pieces, quoted: bool) -> list[Paragraph]:
        values, runs = self._values(quoted), [BEFORE, AFTER]

        def parts(name: str) -> Paragraph:
            if name == names.NOISE:
                return [Part("", runs.pop(0))]
            if name in names.RULE_PLACEHOLDERS:
                return pieces.instruction
            if name == names.SYSTEM_PROMPT:
                return pieces.system_prompt
            return [self._part(values[name], PAYLOAD if name == names.PAYLOAD else None)]

        def paragraph(text: str) -> Paragraph:
            split = enumerate(names.PLACEHOLDER.split(text))
            return [one for at, piece in split for one in (parts(piece) if at % 2 else [self._part(piece)])]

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

    def _pieces(self) -> _Pieces:
        fixes, rule = self.fixes, self.rule
        text = fixes.base_prompt(self.suite.system_prompt)
        if fixes.replaces_system_prompt:
            in_the_text = bool(rule.quote or rule.found_in(text))
        else:
            in_the_text = bool(rule.quote) and self.has_rule and self.suite.moves != "rule"
        if rule.quote and not in_the_text:
            text = without_policy(text, *rule.found_in(text)[0].span())
        draft, is_placed = fixes.draft(text, self.rules), fixes.is_placed(rule)
        body, own = draft.system, [self._part(draft.wordings[rule.id], RULE)]
        system_prompt = [self._part(body)]
        if in_the_text and not is_placed and (found := find_quote(draft.wordings[rule.id], body)):
            start, stop = found[0].span()
            system_prompt = [self._part(body[:start]), self._part(found[0][0], RULE), self._part(body[stop:])]

        def paragraphs(rule_ids: list[str], measured: bool) -> list[Paragraph]:
            return [
                own if measured and one == rule.id else [self._part(draft.wordings[one])] for one in rule_ids
            ]

        # Of a rule that stands at both ends, the later copy is measured.
        return _Pieces(
            paragraphs(draft.rules_first, measured=rule.id not in draft.rules_last),
            system_prompt,
            own if self.has_rule and not (in_the_text or is_placed) else [],
            paragraphs(draft.rules_last, measured=True),
        )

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
