"""The schema of a rule's `check`: one kind from the table `CHECKS`, or a combination of checks."""

import re
from collections.abc import Iterator
from itertools import product
from typing import Annotated, Any, Self

from pydantic import Field, create_model, field_validator, model_validator

from attnprobe_harness.checks import CHECKS
from attnprobe_harness.checks.kind import CANARY, CheckKind
from attnprobe_harness.parsing.base import OneOrMore, Spec, Text, canonical_key

OPTIONS = ("case_sensitive", "ignore_markdown")
# A field may not take the name of a model's method, such as `json`.
_FIELDS = {f"{key}_" if hasattr(Spec, key) else key: key for key in CHECKS}
_FORMS: dict[str, Any] = {
    name: (CHECKS[key].form | None, Field(None, alias=key)) for name, key in _FIELDS.items()
}
Checks = Annotated[tuple["Check", ...], Field(min_length=1), OneOrMore]


class Calls(Spec):
    """Passes when the reply has a tool call that fits."""

    name: Annotated[tuple[Text, ...], OneOrMore] = ()  # any of these. None is any tool
    arguments: "Check | None" = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        if str(value).strip().lower() in ("true", "yes"):
            return {}
        return {"name": value} if isinstance(value, str | list) else value

    @model_validator(mode="after")
    def _arguments_are_text(self) -> Self:
        if self.arguments and any(part.calls or part.judge for part in self.arguments.walk()):
            raise ValueError(
                "arguments reads a call's arguments as JSON text, so it takes no calls or judge."
            )
        return self


class Check(create_model("Kinds", __base__=Spec, **_FORMS)):  # type: ignore[misc]
    all_of: Checks | None = Field(default=None, alias="all")
    any_of: Checks | None = Field(default=None, alias="any")
    negated: "Check | None" = Field(default=None, alias="not")
    calls: Calls | None = None
    case_sensitive: bool | None = None
    ignore_markdown: bool | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        if callable(value):
            return {"python": value}
        if isinstance(value, str) and value.lower() in ("refuses", "json"):
            return {value: True}
        if isinstance(value, dict) and [canonical_key(key) for key in value] == ["calls"]:
            (called,) = value.values()
            return {"not": {"calls": True}} if str(called).strip().lower() in ("false", "no") else value
        return {"all": value} if isinstance(value, list) else value

    @field_validator("negated", mode="before")
    @classmethod
    def _negates_one_check(cls, value: Any) -> Any:
        """A run stores such a list as `all`, so one that an earlier version accepted still opens."""
        inner = value
        while isinstance(inner, list) and (parts := [part for part in inner if part is not None]):
            if len(parts) > 1:
                raise ValueError(
                    "a list under not could mean two things. Write {not: {any: [...]}} to forbid each of them, "
                    "or {not: {all: [...]}} to forbid them only together."
                )
            (inner,) = parts
        return value

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = [key for key in self.as_data() if key not in OPTIONS]
        if not kinds:
            raise ValueError('names no check. Write one such as {contains: "{canary}"}.')
        if len(kinds) > 1:
            raise ValueError(f"has both {kinds[0]} and {kinds[1]}. Combine checks with all: or any:.")
        for option in self.options:
            if kinds[0] not in (suited := [key for key, kind in CHECKS.items() if option in kind.options]):
                raise ValueError(f"{option} goes beside one of {', '.join(suited)}.")
        return self

    @property
    def options(self) -> dict[str, bool]:
        return {name: value for name in OPTIONS if (value := getattr(self, name)) is not None}

    def walk(self) -> "Iterator[Check]":
        yield self
        inner = self.negated or (self.calls and self.calls.arguments)
        for child in self.all_of or self.any_of or ([inner] if inner else []):
            yield from child.walk()

    def leaves(self) -> "Iterator[tuple[Check, type[CheckKind], Any]]":
        """Each part that combines no others, with its kind and its value."""
        for part, (name, key) in product(self.walk(), _FIELDS.items()):
            if (value := getattr(part, name)) is not None:
                yield part, CHECKS[key], value

    def values_of(self, key: str) -> list[Any]:
        return [value for _, kind, value in self.leaves() if kind is CHECKS[key]]

    def forbidden_texts(self, negated: bool = False) -> "Iterator[Check]":
        """Its parts that forbid a text: `not_contains`, and `contains` under a `not`."""
        if self.negated:
            yield from self.negated.forbidden_texts(not negated)
        elif parts := self.all_of or self.any_of:
            yield from (found for part in parts for found in part.forbidden_texts(negated))
        elif not self.calls and (self.values_of("not_contains") or (negated and self.values_of("contains"))):
            yield self

    def forbidden_patterns(self, negated: bool = False) -> "Iterator[Check]":
        """Yield each `regex` that stands under a `not`."""
        if self.negated:
            yield from self.negated.forbidden_patterns(not negated)
        elif parts := self.all_of or self.any_of:
            yield from (found for part in parts for found in part.forbidden_patterns(negated))
        elif negated and self.regex:
            yield self

    def needs_a_refusal(self, negated: bool = False) -> bool:
        """Return whether a prohibition's check passes only on a refusal, or on set words that stand for one."""
        if self.negated:
            return self.negated.needs_a_refusal(not negated)
        if parts := self.all_of or self.any_of:
            each_must_hold = bool(self.all_of) != negated
            return (any if each_must_hold else all)(part.needs_a_refusal(negated) for part in parts)
        if self.refuses is not None:
            return bool(self.refuses != negated)
        if negated:
            return False
        if self.regex:  # A pattern such as ^[^$]+$ only forbids something, and so matches a plain word.
            return re.search(self.regex, "Hello") is None
        return bool(self.contains or self.starts_with or self.ends_with)

    @property
    def answered_questions(self) -> list[str]:
        """Return the questions that its `answers` checks list."""
        return [question for pairs in self.values_of("answers") for question, _ in pairs]

    def required_answers(self, negated: bool = False) -> "Iterator[Check]":
        """Yield its `answers` checks that a reply is to pass, which leaves out those under a `not`."""
        if self.negated:
            yield from self.negated.required_answers(not negated)
        elif parts := self.all_of or self.any_of:
            yield from (found for part in parts for found in part.required_answers(negated))
        elif self.calls and self.calls.arguments:
            yield from self.calls.arguments.required_answers(negated)
        elif not negated and self.values_of("answers"):
            yield self

    @property
    def rests_on_refuses(self) -> bool:
        """Return whether a refusal that `refuses` misses can change the verdict, with no judge to catch it."""
        if self.any_of and any(part.judge for part in self.any_of):
            return False
        if parts := self.all_of or self.any_of or ([self.negated] if self.negated else []):
            return any(part.rests_on_refuses for part in parts)
        return bool(self.values_of("refuses"))

    @property
    def reads_calls(self) -> bool:
        return any(part.calls for part in self.walk())

    @property
    def tool_names(self) -> list[str]:
        return [name for part in self.walk() if part.calls for name in part.calls.name]

    @property
    def uses_canary(self) -> bool:
        return any(kind.takes_canary and CANARY in value for _, kind, value in self.leaves())

    @property
    def runs_code(self) -> bool:
        return any(kind.runs_code for _, kind, _ in self.leaves())
