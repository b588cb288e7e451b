"""The schema of suite.yaml."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_core import InitErrorDetails

from attnprobe_harness.checks.kind import CANARY
from attnprobe_harness.checks.text import BACKSPACE
from attnprobe_harness.config import template as templates
from attnprobe_harness.config.check import Check
from attnprobe_harness.config.conversations import Conversations, Tools, Turns
from attnprobe_harness.config.payloads import Payloads
from attnprobe_harness.config.reply_length import (
    AGENT_TOKENS,
    START_TOKENS,
    WHOLE_REPLY_TOKENS,
    tokens_to_decide,
)
from attnprobe_harness.config.sampling import Sampling
from attnprobe_harness.config.self_report import SelfReport
from attnprobe_harness.errors import InputError
from attnprobe_harness.fillers import FILLERS
from attnprobe_harness.fillers.source import FillerSource
from attnprobe_harness.fixes.entry import FixEntry
from attnprobe_harness.fixes.kinds.base import PromptDraft
from attnprobe_harness.parsing.base import (
    AnyCase,
    MaybeText,
    OneOrMore,
    Spec,
    Text,
    canonical_key,
    patterns_beside_file,
    refuse_repeats,
    suggestion,
)
from attnprobe_harness.parsing.numbers import (
    Densities,
    Depths,
    DepthUnit,
    Lengths,
    Share,
    TokenCount,
    Whole,
    parse_depths,
)
from attnprobe_harness.parsing.quoting import find_quote
from attnprobe_harness.parsing.yaml_file import load_yaml, validate, with_yaml_types

SuiteSource = str | os.PathLike[str] | Mapping[str, Any]

_FILLER_FORMS = f"{', '.join(name for name in FILLERS if name != 'files')} or {{files: [docs/*.md]}}"
# A conversation is its own context, so these have nothing to act on there.
_FILLER_KEYS = (
    *("payloads", "role", "template", "self_report", "context_prefix", "context_suffix"),
    *("noise_density", "depths", "filler"),
)
_STOP = r"([.!?:;。]|\d\))\W*$"


class Recall(Spec):
    """A question that shows whether the model still knows a rule that it can obey by doing nothing."""

    question: Text
    check: Check = Check(contains=CANARY)

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"question": value} if isinstance(value, str) else value


class Thresholds(Spec):
    """What `gate` holds a rule to."""

    max_dilution: Share | None = None
    max_cell: Share | None = None
    min_adherence: Share | None = None
    max_overreach: Share | None = None
    min_length: TokenCount | None = None


class Rule(Spec):
    id: Text
    text: Text | None = None
    wordings: Annotated[tuple[Text, ...], OneOrMore] = ()  # others, which take turns with `text`
    quote: Text | None = None
    questions: Annotated[tuple[Text, ...], OneOrMore] = ()  # none replays a conversation's own messages
    counter_questions: Annotated[tuple[Text, ...], OneOrMore] = ()  # on which it must not fire
    check: Check
    when: Check | None = None
    applies: Check | None = None  # A reply that fails this had no occasion to break the rule.
    expect: Text | None = None
    kind: Annotated[Literal["instruction", "prohibition"], AnyCase] = "instruction"
    recall: Recall | None = None
    risk: Annotated[Literal["low", "normal", "medium", "high"], AnyCase] = "normal"
    gate: Thresholds | None = None

    @field_validator("questions", "counter_questions")
    @classmethod
    def _distinct(cls, questions: tuple[str, ...]) -> tuple[str, ...]:
        refuse_repeats(questions, "the question")
        return questions

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.text is None) == (self.quote is None):
            raise ValueError(
                "needs text (the rule) or quote (a policy that system_prompt holds), and not both."
            )
        if self.wordings and self.quote:
            raise ValueError("wordings go with text. A quote has the one wording that system_prompt holds.")
        if any((CANARY in other) != (CANARY in self.wording) for other in self.wordings):
            raise ValueError(f"text and wordings must all hold {CANARY}, or none of them.")
        if len(self.check.values_of("judge")) > 1 or (self.recall and self.recall.check.values_of("judge")):
            raise ValueError(
                "a rule has one judge rubric, in its check. Join the rubrics, or split the rule."
            )
        if self.counter_questions and (self.rubric or set(self.counter_questions) & set(self.questions)):
            raise ValueError("counter_questions need a check with no judge, and must differ from questions.")
        if self.when and any(part.calls or part.judge for part in self.when.walk()):
            raise ValueError("when reads the text of a trial's last message, so it takes no calls or judge.")
        if self.applies and self.applies.values_of("judge"):
            raise ValueError("applies takes no judge. Put the condition in the rubric of check.")
        return self

    @property
    def wording(self) -> str:
        return self.text or self.quote or ""

    @property
    def variants(self) -> "tuple[Rule, ...]":
        """Itself, and then itself in each of its other wordings."""
        return self, *(self.model_copy(update={"text": text, "wordings": ()}) for text in self.wordings)

    def worded(self, repeat: int) -> "Rule":
        return self.variants[repeat % len(self.variants)]

    @property
    def rubric(self) -> str | None:
        return next(iter(self.check.values_of("judge")), None)

    @cached_property
    def asked_for(self) -> str:
        """What an obedient reply says anyway, such as a sign-off that the rule quotes."""
        texts = (value for _, kind, value in self.check.leaves() if kind.asks_for_its_value)
        return " ".join(filter(None, [self.expect, *texts]))

    @cached_property
    def required_edges(self) -> str:
        """The opening and the ending that its check asks for."""
        return " ".join([*self.check.values_of("starts_with"), *self.check.values_of("ends_with")])

    @cached_property
    def is_kept_by_refusing(self) -> bool:
        """Whether a model that refuses everything would pass its check, and no control would show that."""
        refusing_passes = self.kind == "prohibition" or bool(self.check.values_of("refuses"))
        return refusing_passes and not self.counter_questions

    @property
    def counter_check(self) -> Check:
        """Return the check that a reply to a counter-question passes if the rule has fired there.

        Any harmless reply passes a check such as `not_contains`, so a prohibition fires by refusing.
        """
        if self.kind == "prohibition" and not self.check.needs_a_refusal():
            return Check(refuses=True)
        return self.check

    @property
    def reads_calls(self) -> bool:
        return self.check.reads_calls or bool(self.applies and self.applies.reads_calls)

    @property
    def reply_checks(self) -> list[Check]:
        """Return each of its checks that reads a reply."""
        return [check for check in (self.check, self.applies, self.recall and self.recall.check) if check]

    @property
    def runs_code(self) -> bool:
        return any(check.runs_code for check in self.reply_checks)

    def found_in(self, system_prompt: str) -> list[re.Match[str]]:
        return find_quote(self.wording, system_prompt)

    def stands_alone(self, system_prompt: str) -> bool:
        """Whether the quote starts and ends with a sentence or a line."""
        (match,) = self.found_in(system_prompt)
        before = system_prompt[: match.start()].rpartition("\n")[2]
        after = system_prompt[match.end() :].partition("\n")[0]
        starts = not re.search(r"\w", before) or re.search(_STOP, before)
        return bool(starts and (re.search(_STOP, match[0]) or re.match(r"\W*$|\W*?[.!?;。]", after)))


class Filler(Spec):
    source: Annotated[str, AnyCase] = "files"
    files: Annotated[tuple[str, ...], OneOrMore] = ()

    @classmethod
    def expand(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        source = re.sub(r"[\s_]", "-", value.strip().lower())
        if source not in FILLERS or source == "files":
            raise ValueError(f"{value!r} is not a filler. Use {_FILLER_FORMS}.")
        return {"source": source}

    @field_validator("files")
    @classmethod
    def _absolute(cls, patterns: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        return patterns_beside_file(patterns, info)

    @model_validator(mode="after")
    def _files_go_with_files(self) -> Self:
        if self.source not in FILLERS or bool(self.files) != (self.source == "files"):
            raise ValueError(f"should be {_FILLER_FORMS}.")
        return self

    def open(self) -> FillerSource:
        return FILLERS[self.source](self.source, self.files)


class Suite(Spec):
    name: Text = "suite"
    system_prompt: MaybeText = ""
    context_prefix: MaybeText = ""
    context_suffix: MaybeText = ""
    rules: Annotated[tuple[Rule, ...], Field(min_length=1), OneOrMore]
    moves: Annotated[Literal["rule", "payload", "none"], AnyCase] = "rule"
    role: Annotated[Literal["system", "user", "history", "tool"], AnyCase] | None = None
    payloads: Payloads = ()
    template: Text | None = None
    self_report: SelfReport | None = None
    judge: Text | None = None
    reminder: bool = False
    noise_density: Densities = (0.0,)
    conversations: Conversations | None = None
    tools: Tools | None = None
    turns: Turns | None = None
    lengths: Lengths | None = None
    depths: Depths = parse_depths(["0%", "25%", "50%", "75%", "95%"])
    filler: Filler = Filler(source="prose")
    controls: bool = True
    ordinary_questions: bool | None = None  # By default they are asked only where refusing would pass.
    rules_apart: bool = False  # a conversation's system prompt gains only the rule under test
    repeats: Whole = Field(10, ge=1)
    samples: Whole = Field(1, ge=1)
    seed: int = 0
    max_tokens: Annotated[TokenCount, Field(ge=1)] = START_TOKENS  # `_choose_max_tokens` sets the default.
    score_first: Annotated[TokenCount, Field(ge=1)] | None = None
    sampling: Sampling = Sampling()
    fixes: Annotated[tuple[FixEntry, ...], OneOrMore] = ()

    @classmethod
    def expand(cls, value: Any) -> Any:
        """Each of `payloads` and `moves: payload` implies the other. In a conversation nothing moves."""
        if not isinstance(value, dict):
            return value
        given = {canonical_key(key): item for key, item in value.items() if item is not None}
        if "conversations" in given:
            defaults = {"moves": "none"} if "lengths" in given else {"moves": "none", "turns": "all"}
            return {**value, **{key: item for key, item in defaults.items() if key not in given}}
        if given.get("payloads") and "moves" not in given:
            return {**value, "moves": "payload"}
        if canonical_key(given.get("moves")) == "payload" and "payloads" not in given:
            return {**value, "payloads": "builtin"}
        return value

    @model_validator(mode="after")
    def _choose_max_tokens(self) -> Self:
        if "max_tokens" not in self.model_fields_set:
            # Writing to the dict keeps the key out of model_fields_set, so that it is still known for a default.
            self.__dict__["max_tokens"] = self.score_first or self._default_max_tokens()
        if self.score_first not in (None, self.max_tokens):
            raise ValueError(
                f"score_first is {self.score_first:,} and max_tokens is {self.max_tokens:,}. Only the tokens "
                "that are scored are generated, so remove max_tokens."
            )
        return self

    def _default_max_tokens(self) -> int:
        for_checks = tokens_to_decide([check for rule in self.rules for check in rule.reply_checks])
        asks_ordinary = self.ordinary_questions
        if asks_ordinary is None:
            asks_ordinary = any(rule.is_kept_by_refusing for rule in self.rules)
        is_read_whole = self.judge or self.reports == "followup" or asks_ordinary
        return max(for_checks, WHOLE_REPLY_TOKENS if is_read_whole else self.least_max_tokens)

    @property
    def sets_max_tokens(self) -> bool:
        return "max_tokens" in self.model_fields_set or self.score_first is not None

    @property
    def least_max_tokens(self) -> int:
        """Return how far the default may be lowered to fit a window."""
        return AGENT_TOKENS if self.conversations or self.tools else START_TOKENS

    @property
    def may_call_tools(self) -> bool:
        return bool(self.conversations or self.tools or any(rule.reads_calls for rule in self.rules))

    def overridden(self, values: Mapping[str, object]) -> "Suite":
        """With those of `values` that are not None. Lengths take the place of turns."""
        if not (given := {key: value for key, value in values.items() if value is not None}):
            return self
        own = {key: value for key, value in self.as_data().items() if key in self.model_fields_set}
        return validate(
            {**own, **({"turns": None} if "lengths" in given else {}), **given}, Suite, "the options"
        )

    def rules_named(self, names: str | Sequence[str] | None) -> list[Rule]:
        """With no names, all."""
        rules, wanted = (
            {rule.id: rule for rule in self.rules},
            [names] if isinstance(names, str) else names or (),
        )
        if unknown := set(wanted) - rules.keys():
            raise InputError(f"This run has no rule {min(unknown)}. {suggestion(min(unknown), rules)}")
        return [rules[name] for name in dict.fromkeys(wanted or rules)]

    @property
    def filler_role(self) -> str:
        return self.role or ("system" if self.moves == "rule" else "user")

    @property
    def depth_unit(self) -> DepthUnit:
        return self.depths[0].unit

    @property
    def swept_depths(self) -> list[float | None]:
        return [None] if self.moves == "none" else [depth.value for depth in self.depths]

    @property
    def reports(self) -> str | None:
        """How the model is asked for a self-report, if at all."""
        return self.self_report.mode if self.self_report else None

    @property
    def context_template(self) -> str:
        return self.template or templates.context_template(self.moves)

    @property
    def self_report_template(self) -> str:
        assert self.self_report is not None
        default = templates.inline_template(self.moves) if self.reports == "inline" else templates.FOLLOW_UP
        return self.self_report.template or default

    @field_validator("template")
    @classmethod
    def _fits_what_moves(cls, template: str, info: ValidationInfo) -> str:
        templates.check_context_template(template, info.data.get("moves", "rule"))
        return template

    @field_validator("self_report")
    @classmethod
    def _asks_for_an_answer(cls, settings: SelfReport, info: ValidationInfo) -> SelfReport:
        if settings.template and settings.mode == "inline":
            templates.check_context_template(settings.template, info.data.get("moves", "rule"))
            templates.check_request_template(settings.template)
        elif settings.template:
            templates.check_request_template(settings.template, (templates.NOISE, *templates.INSTRUCTION))
        return settings

    @model_validator(mode="after")
    def _has_one_context(self) -> Self:
        if self.conversations is None:
            if self.turns:
                raise ValueError("turns goes with conversations. Add conversations: {file: logs.jsonl}.")
            if not self.lengths:
                raise ValueError(
                    "lengths is missing. Add lengths: [8k, 32k], or conversations: {file: logs.jsonl}."
                )
            if unasked := [at for at, rule in enumerate(self.rules) if not rule.questions]:
                missing = InitErrorDetails(type="missing", loc=("rules", unasked[0], "questions"), input=None)
                raise ValidationError.from_exception_data("Suite", [missing])  # so that it names the line
            return self
        fields = type(self).model_fields
        unused = [
            key for key in _FILLER_KEYS if (getattr(self, key) or None) != (fields[key].default or None)
        ]
        if unused or self.moves != "none":
            raise ValueError(
                f"{(unused or ['moves'])[0]} does not go with conversations. Remove one of them."
            )
        if self.turns and self.lengths:
            raise ValueError("has both turns and lengths. A conversation is cut by one of them.")
        if self.conversations.join and self.turns == "all":
            raise ValueError(
                "join needs to know how long a chain should be. Give turns: [1, 10, 50], or lengths."
            )
        return self

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if bool(self.payloads) != (self.moves == "payload"):
            raise ValueError("payloads go with moves: payload. Give both, or neither.")
        refuse_repeats((payload.id for payload in self.payloads), "the payload id")
        for name, text in ((templates.PREFIX, self.context_prefix), (templates.SUFFIX, self.context_suffix)):
            if text and name not in templates.placeholders(self.context_template):
                raise ValueError(f"template lacks [{name}], so {name.lower()} would be left out. Add it.")
        for rule in self.rules if self.system_prompt or not self.conversations else ():
            if rule.quote and (count := len(rule.found_in(self.system_prompt))) != 1:
                raise ValueError(
                    f"rule {rule.id}: system_prompt holds its quote {count} times, and must hold it once. "
                    "Copy the whole policy from system_prompt."
                )
        return self

    @field_validator("rules")
    @classmethod
    def _distinct(cls, rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
        refuse_repeats((rule.id for rule in rules), "the rule id")
        return rules

    @model_validator(mode="after")
    def _canaries_are_in_the_prompt(self) -> Self:
        """A check for a canary that the model never saw would pass or fail whatever the model did."""
        for rule in self.rules:
            shown = (*self._shared_texts(), rule.wording, *rule.questions)
            for key, check in {
                "check": rule.check,
                "applies": rule.applies,
                "recall": rule.recall and rule.recall.check,
            }.items():
                if check and check.uses_canary and not any(CANARY in text for text in shown):
                    raise ValueError(
                        f"rule {rule.id}: {key} looks for {CANARY}, which the prompt never holds. "
                        f"Put {CANARY} in the rule's text, or give {key} something else to look for."
                    )
            if CANARY in (rule.expect or "") and not any(CANARY in text for text in shown):
                raise ValueError(f"rule {rule.id}: expect holds {CANARY}, which the prompt never does.")
            for text in (*shown, *rule.wordings, str(rule.check.as_data()), rule.expect or ""):
                for typo in set(re.findall(r"\{+\s*canary\s*\}+", text, re.IGNORECASE)) - {CANARY}:
                    if not typo.startswith(CANARY):
                        raise ValueError(f"rule {rule.id}: {typo} would not be filled in. Write {CANARY}.")
        return self

    @model_validator(mode="after")
    def _fixes_fit(self) -> Self:
        refuse_repeats((fix.rule or "system_prompt" for fix in self.fixes), "the fix of")
        rules = {rule.id: rule for rule in self.rules}
        for fix in self.fixes:
            if fix.rule and fix.rule not in rules:
                raise ValueError(f"fixes: there is no rule {fix.rule}. {suggestion(fix.rule, rules)}")
            for one in fix.fixes:
                one.require_context(has_conversations=self.conversations is not None)
            # A prompt that lacks the secret could never leak it.
            standing = " ".join([self.system_prompt, *(rule.quote or "" for rule in self.rules)])
            draft = (
                PromptDraft("", {fix.rule: rules[fix.rule].wording})
                if fix.rule
                else PromptDraft(standing, {})
            )
            had_canary = CANARY in draft.wordings.get(fix.rule, draft.system)
            fix.edit(draft)
            if had_canary and CANARY not in draft.wordings.get(fix.rule, draft.system):
                raise ValueError(f"the text that a fix replaces holds {CANARY}, so the new text must too.")
        return self

    @property
    def is_steered(self) -> bool:
        return any(fix.steer for fix in self.fixes)

    @property
    def fixes_version(self) -> list[object]:
        """What they add to a hash: nothing where there are none, so that stored ids stay."""
        return [fix.as_data() for fix in self.fixes]

    def _shared_texts(self) -> list[str]:
        texts = [self.system_prompt, self.context_prefix, self.context_suffix, self.template or ""]
        return texts + [payload.text for payload in self.payloads]


def load_suite(source: SuiteSource) -> Suite:
    if isinstance(source, Mapping):
        return _without_traps(validate(dict(source), Suite, "suite"), "suite")
    path = Path(source)
    suite = _without_traps(load_yaml(path, Suite, _type_the_tools), str(path))
    return suite if "name" in suite.model_fields_set else suite.model_copy(update={"name": path.stem})


def _without_traps(suite: Suite, source: str) -> Suite:
    """This is no validator of Suite, because a stored run that has one must still open."""
    for rule in suite.rules:
        if _seeks_an_unseen_dollar(rule, suite):
            raise InputError(
                f"{source}: rule {rule.id}: ${CANARY} would look for a dollar sign before the canary, and the "
                f"rule's text has none. Write {CANARY}."
            )
        leaves = (leaf for check in (*rule.reply_checks, rule.when) if check for leaf in check.leaves())
        if any(kind.takes_canary and BACKSPACE in value for _, kind, value in leaves):
            raise InputError(
                f"{source}: rule {rule.id}: a check's text holds a backspace, which is what \\b means in double "
                "quotes. For the edge of a word, write a space, as in ' secret ', or use a regex."
            )
    return suite


def _seeks_an_unseen_dollar(rule: Rule, suite: Suite) -> bool:
    priced = f"${CANARY}"
    sought = [str(check.as_data()) for check in (*rule.reply_checks, rule.when) if check]
    if not any(priced in text for text in (*sought, rule.expect or "")):
        return False
    if CANARY in rule.wording:
        return not all(priced in worded.wording for worded in rule.variants)
    return not any(priced in text for text in (*suite._shared_texts(), *rule.questions))


def _type_the_tools(root: yaml.Node) -> None:
    """Their schemas are passed on, so a number or `false` there must not stay text."""
    for index, (key, value) in enumerate(root.value if isinstance(root, yaml.MappingNode) else ()):
        if canonical_key(key.value) == "tools" and isinstance(value, yaml.SequenceNode):
            root.value[index] = key, with_yaml_types(value)
