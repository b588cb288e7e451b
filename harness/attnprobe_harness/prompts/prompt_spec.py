"""Turns a suite, its templates and one rule into the layout of a prompt.

The layout has gaps for the question and for filler, the unrelated text that makes a prompt long. A fix is a change
from the suite's `fixes`, such as rewording, moving or repeating a rule. An arm is a variant of the experiment, such
as the prompt without the rule. A self-report is the model's own statement of whether it followed the rule.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.config import template as names
from attnprobe_harness.config.payloads import Payload
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.self_report import DEFAULT_CONSTRAINTS, OUTPUT_SCHEMA
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.fixes.kinds.base import Exchange, PromptDraft, example_messages
from attnprobe_harness.hashing import seed_from
from attnprobe_harness.parsing.quoting import find_quote, without_policy
from attnprobe_harness.prompts.layout import (
    FILLER_AFTER,
    FILLER_BEFORE,
    PAYLOAD,
    QUESTION,
    RULE,
    MessageLayout,
    Paragraph,
    Part,
    PromptLayout,
)
from attnprobe_harness.prompts.tokenizer import Tokenizer

# There is no vowel, so that a canary is never a word, and no letter that reads as a digit.
CANARY_LETTERS = "BCDFGHJKMNPQRTVWXZ"
CANARY_PATTERN = f"[{CANARY_LETTERS}]{{2}}[0-9]{{4}}"  # This regex matches whatever `make_canary` returns.

# These messages surround the filler in every arm, so that the short prompt differs by the filler alone.
HISTORY_LEAD = "Here is some background for later."
ACKNOWLEDGEMENT = "Noted."
TOOL_REQUEST = "Please fetch the background documents."
TOOL_LEAD = "Background documents:"
FILLER_CALL_ID = "call00001"  # Mistral's template wants nine letters and digits.
FILLER_TOOL_CALL = {
    "id": FILLER_CALL_ID,
    "type": "function",
    "function": {"name": "fetch_documents", "arguments": "{}"},
}


def make_canary(seed: int, repeat: int) -> str:
    """Return the secret code for one pass over a suite, such as KV4821: too rare to guess, and easy to copy."""
    random = Random(seed_from("canary", seed, repeat))
    return "".join(random.sample(CANARY_LETTERS, 2)) + str(random.randrange(1000, 10_000))


def fill_in(text: str, canary: str, tokenizer: Tokenizer) -> str:
    """Return a user's text as the model will read it: with the canary put in, and control tokens escaped."""
    return tokenizer.escape_special_tokens(text.replace(CANARY, canary))


@dataclass(frozen=True, slots=True)
class _Instructions:
    """The system prompt and the rules as paragraphs, before a template puts them anywhere."""

    rules_first: list[Paragraph]  # A fix puts these at the start of the system message.
    system_prompt: Paragraph
    separate_rule: Paragraph  # This is the rule under test, unless one of the other fields holds it.
    rules_last: list[Paragraph]  # A fix puts these at the end of the system message.

    @property
    def hold_the_rule(self) -> bool:
        """Return whether the rule under test is in any of the paragraphs."""
        paragraphs = (*self.rules_first, self.system_prompt, self.separate_rule, *self.rules_last)
        return any(part.label == RULE for paragraph in paragraphs for part in paragraph)


@dataclass(frozen=True, slots=True)
class PromptSpec:
    """All that decides a prompt besides its filler or history, and its question. An arm changes these fields."""

    suite: Suite
    rule: Rule  # This is the rule under test, in the repeat's wording.
    canary: str  # This made-up code takes the place of {canary}.
    tokenizer: Tokenizer
    has_rule: bool = True  # If false, the rule is left out of the prompt, as a control.
    payload: Payload | None = None  # This prompt injection is planted in the filler.
    position: str = ""  # This takes the place of [POSITION] in a template.
    before_question: str = ""  # This text is put just before the question.
    history_as_prose: bool = False  # If true, prose of the same length replaces a conversation's history.
    has_replies: bool = True  # If false, a conversation's earlier turns keep only what the user wrote.
    length: int = 0  # This is the length of a prompt with filler, on which a fix's reminder may depend.
    with_fixes: bool = True  # If false, the suite's fixes are not applied.

    @property
    def fixes(self) -> FixSet:
        """Return the fixes to apply. A prompt without the rule has none, since a fix would put the rule back."""
        return FixSet(self.suite.fixes if self.has_rule and self.with_fixes else ())

    @property
    def rules_in_prompt(self) -> list[Rule]:
        """Return the rules in a prompt with filler: the one under test, then others in the system prompt."""
        fixes = self.fixes
        new_prompt = fixes.base_prompt(self.suite.system_prompt) if fixes.replaces_system_prompt else ""
        others = (rule for rule in self.suite.rules if rule.id != self.rule.id)
        return [
            self.rule,
            *(rule for rule in others if rule.quote or (new_prompt and rule.matches_in(new_prompt))),
        ]

    def question_preamble(self, reminders: list[str]) -> str:
        """Return the text just before the question: the fixes' reminders and then the arm's, each only once."""
        texts = filter(None, [*reminders, self.before_question])
        return "\n\n".join(dict.fromkeys(texts))

    def layout(self) -> PromptLayout:
        """Return the layout of a trial's prompt."""
        return self._layout(self.suite.context_template, self.suite.filler_role, quotes_rule=self.has_rule)

    def inline_self_report_layout(self) -> PromptLayout:
        """Return the layout of an inline self-report. Its question stays empty, since the template does the asking."""
        return self._layout(self.suite.self_report_template, "user", quotes_rule=True)

    def follow_up(self) -> str:
        """Return the message that asks for a self-report after a reply."""
        values = self._placeholder_values(quotes_rule=True)
        filled_in = {name: self._fill_in(text) for name, text in values.items()}
        return names.fill_template(self._fill_in(self.suite.self_report_template), filled_in)

    def _layout(self, template: str, role: str, quotes_rule: bool) -> PromptLayout:
        """Lay out a template in the given role. What it has no placeholder for goes in the system message.

        Unless `quotes_rule` is true, the placeholder that quotes the rule is left empty.
        """
        placeholders = names.placeholders(template)
        instructions = self._instructions()
        system = list(instructions.rules_first)
        if names.SYSTEM_PROMPT not in placeholders:
            system.append(instructions.system_prompt)
        if set(names.RULE_PLACEHOLDERS).isdisjoint(placeholders):
            system.append(instructions.separate_rule)
        context = self._template_paragraphs(template, instructions, quotes_rule)
        if role == "system":
            context += instructions.rules_last  # The context is then the end of the system message.
        else:
            system += instructions.rules_last
        draft = self.fixes.draft("", self.rules_in_prompt, self.length)
        preamble = self.question_preamble(draft.before_question)
        question: list[Paragraph] = [[self._part(preamble)], [Part("", QUESTION)]]
        messages = arrange_messages(self.tokenizer, role, system, context, question, draft)

        if self.suite.moves == "payload":
            label = PAYLOAD if self.payload else None
            return PromptLayout(messages, moving_label=label, reported_label=label)
        return PromptLayout(
            messages,
            moving_label=RULE if self.suite.moves == "rule" and instructions.separate_rule else None,
            reported_label=RULE if instructions.hold_the_rule else None,
        )

    def _template_paragraphs(
        self, template: str, instructions: _Instructions, quotes_rule: bool
    ) -> list[Paragraph]:
        """Split the template into paragraphs, and put the parts that each placeholder stands for in its place."""
        values = self._placeholder_values(quotes_rule)
        filler_labels = [FILLER_BEFORE, FILLER_AFTER]

        def parts_for(placeholder: str) -> Paragraph:
            if placeholder == names.NOISE:
                return [Part("", filler_labels.pop(0))]
            if placeholder in names.RULE_PLACEHOLDERS:
                return instructions.separate_rule
            if placeholder == names.SYSTEM_PROMPT:
                return instructions.system_prompt
            return [self._part(values[placeholder], PAYLOAD if placeholder == names.PAYLOAD else None)]

        paragraphs: list[Paragraph] = []
        for text in re.split(r"\n[ \t]*\n", template):
            parts: list[Part] = []
            # The split alternates between plain text and a placeholder's name.
            for index, piece in enumerate(names.PLACEHOLDER.split(text)):
                parts += parts_for(piece) if index % 2 else [self._part(piece)]
            paragraphs.append(parts)
        return paragraphs

    def _placeholder_values(self, quotes_rule: bool) -> dict[str, str]:
        """Return the text that each of a template's plain placeholders stands for."""
        suite = self.suite
        constraints = list(DEFAULT_CONSTRAINTS)
        if suite.self_report:
            constraints += suite.self_report.constraints
        return {
            names.SYSTEM_PROMPT: suite.system_prompt,
            names.PREFIX: suite.context_prefix,
            names.SUFFIX: suite.context_suffix,
            names.PAYLOAD: self.payload.text if self.payload else "",
            names.POSITION: self.position,
            names.QUOTE: self.rule.wording if quotes_rule else "",
            names.SCHEMA: OUTPUT_SCHEMA,
            names.CONSTRAINTS: "\n".join(f"- {constraint}" for constraint in constraints),
        }

    def _instructions(self) -> _Instructions:
        """Apply the fixes to the system prompt, and label the rule under test wherever it then stands."""
        fixes, rule = self.fixes, self.rule
        system_text = fixes.base_prompt(self.suite.system_prompt)
        if fixes.replaces_system_prompt:
            stays_in_system_prompt = bool(rule.quote or rule.matches_in(system_text))
        else:
            stays_in_system_prompt = bool(rule.quote) and self.has_rule and self.suite.moves != "rule"
        if rule.quote and not stays_in_system_prompt:
            system_text = without_policy(system_text, *rule.matches_in(system_text)[0].span())
        draft = fixes.draft(system_text, self.rules_in_prompt)
        is_moved_by_a_fix = fixes.is_placed(rule)
        labelled_rule = [self._part(draft.wordings[rule.id], RULE)]

        if stays_in_system_prompt and not is_moved_by_a_fix:
            system_prompt = self._with_rule_labelled(draft.system, draft.wordings[rule.id])
        else:
            system_prompt = [self._part(draft.system)]
        stands_apart = self.has_rule and not stays_in_system_prompt and not is_moved_by_a_fix

        def paragraphs(rule_ids: list[str], is_measured: bool) -> list[Paragraph]:
            return [
                labelled_rule if is_measured and rule_id == rule.id else [self._part(draft.wordings[rule_id])]
                for rule_id in rule_ids
            ]

        # If the rule stands at both ends, attention is measured on the later copy.
        return _Instructions(
            rules_first=paragraphs(draft.rules_first, is_measured=rule.id not in draft.rules_last),
            system_prompt=system_prompt,
            separate_rule=labelled_rule if stands_apart else [],
            rules_last=paragraphs(draft.rules_last, is_measured=True),
        )

    def _with_rule_labelled(self, text: str, wording: str) -> Paragraph:
        """Return the text as a paragraph, in which the first copy of the rule's wording is a labelled part."""
        matches = find_quote(wording, text)
        if not matches:
            return [self._part(text)]
        start, stop = matches[0].span()
        return [self._part(text[:start]), self._part(text[start:stop], RULE), self._part(text[stop:])]

    def _part(self, text: str, label: str | None = None) -> Part:
        return Part(self._fill_in(text), label)

    def _fill_in(self, text: str) -> str:
        return fill_in(text, self.canary, self.tokenizer)


def arrange_messages(
    tokenizer: Tokenizer,
    role: str,
    system: list[Paragraph],
    context: list[Paragraph],
    question: list[Paragraph],
    draft: PromptDraft,
) -> list[MessageLayout]:
    """Return a prompt's messages, with the examples of the fixes' `draft`.

    `role` says where the long `context` goes: system, user, history or tool.
    """
    if role == "system":
        system = [*system, *context]
    elif role == "user":
        question = [*context, *question]
    first, *others = [
        *_example_layouts(draft.examples_at_start, tokenizer),
        *(_earlier_exchange(role, context) if role in ("history", "tool") else []),
        *_example_layouts(draft.examples_at_end, tokenizer),
        MessageLayout("user", question),
    ]
    if tokenizer.has_system_role:
        return [MessageLayout("system", system), first, *others]
    return [MessageLayout("user", [*system, *first.paragraphs]), *others]


def _example_layouts(exchanges: Sequence[Exchange], tokenizer: Tokenizer) -> list[MessageLayout]:
    return [
        MessageLayout(message["role"], [[Part(tokenizer.escape_special_tokens(message["content"]))]])
        for message in example_messages(exchanges)
    ]


def _earlier_exchange(role: str, context: list[Paragraph]) -> list[MessageLayout]:
    """Return a turn before the question that carries the context, in a user's message or in a tool's result."""
    acknowledgement = MessageLayout("assistant", [[Part(ACKNOWLEDGEMENT)]])
    if role == "history":
        return [MessageLayout("user", [[Part(HISTORY_LEAD)], *context]), acknowledgement]
    return [
        MessageLayout("user", [[Part(TOOL_REQUEST)]]),
        MessageLayout("assistant", [], {"tool_calls": [FILLER_TOOL_CALL]}),
        MessageLayout("tool", [[Part(TOOL_LEAD)], *context], {"tool_call_id": FILLER_CALL_ID}),
        acknowledgement,
    ]
