"""The schema of a rule's `check`. `attnprobe_harness.scoring.checker` applies it."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from attnprobe_harness.schema.base import OneOrMore, Spec, Text, beside_file

CANARY = "{canary}"
TEXT_KINDS = ("contains", "not_contains", "starts_with", "ends_with")
OPTIONS = {"case_sensitive": TEXT_KINDS, "ignore_markdown": (*TEXT_KINDS, "regex")}  # and what they go with


def _compiles(pattern: str) -> str:
    pattern = pattern.replace("\b", r"\b")  # in double quotes, YAML and Python turn \b into a backspace
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"is not a valid regular expression: {error}.") from None
    return pattern


def _with_edge_spaces(value: Any, tidy: ValidatorFunctionWrapHandler) -> str:
    """Other text loses the white space around it. Here a space says that a word starts or ends."""
    typed = value if isinstance(value, str) else ""
    if "\b" in typed:
        warnings.warn(
            f"The check's text {typed[:60]!r} holds a backspace, which is what \\b means in double quotes, so no "
            "answer will hold it. For the edge of a word, use a regex.",
            stacklevel=2,
        )
    return f"{' ' if typed.startswith(' ') else ''}{tidy(value)}{' ' if typed.endswith(' ') else ''}"


def _function(value: Any, info: ValidationInfo) -> str | Callable[..., object]:
    if callable(value):
        return value
    home, _, name = str(value).rpartition(":")
    if not home or not name:
        raise ValueError(f"{value!r} names no function. Write checks.py:my_check or my.module:my_check.")
    return f"{beside_file(home, info) if home.endswith('.py') else home}:{name}"


def _function_name(value: Any) -> str:
    return value if isinstance(value, str) else f"<in memory>:{getattr(value, '__name__', 'function')}"


def _json_keys(value: Any) -> Any:
    if str(value).lower() in ("true", "yes"):
        return []
    if not isinstance(value, list | tuple):
        raise ValueError("should be true, or a list of the keys that the object must have.")
    return value


Function = Annotated[str | Callable[..., object], PlainValidator(_function), PlainSerializer(_function_name)]
Sought = Annotated[Text, WrapValidator(_with_edge_spaces)]
Checks = Annotated[tuple["Check", ...], Field(min_length=1), OneOrMore]


class Check(Spec):
    contains: Sought | None = None
    not_contains: Sought | None = None
    starts_with: Sought | None = None
    ends_with: Sought | None = None
    regex: Annotated[str, Field(min_length=1), AfterValidator(_compiles)] | None = None
    refuses: bool | None = None
    json_keys: Annotated[tuple[str, ...], BeforeValidator(_json_keys)] | None = Field(
        default=None, alias="json"
    )
    python: Function | None = None
    judge: Text | None = None
    all_of: Checks | None = Field(default=None, alias="all")
    any_of: Checks | None = Field(default=None, alias="any")
    negated: Check | None = Field(default=None, alias="not")
    case_sensitive: bool | None = None
    ignore_markdown: bool | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        if callable(value):
            return {"python": value}
        if isinstance(value, str) and value.lower() in ("refuses", "json"):
            return {value: True}
        return {"all": value} if isinstance(value, list) else value

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = [key for key in self.as_data() if key not in OPTIONS]
        if not kinds:
            raise ValueError('names no check. Write one such as {contains: "{canary}"}.')
        if len(kinds) > 1:
            raise ValueError(f"has both {kinds[0]} and {kinds[1]}. Combine checks with all: or any:.")
        for option, suited in OPTIONS.items():
            if getattr(self, option) is not None and kinds[0] not in suited:
                raise ValueError(f"{option} goes beside one of {', '.join(suited)}.")
        return self

    def walk(self) -> Iterator[Check]:
        yield self
        for child in self.all_of or self.any_of or ([self.negated] if self.negated else []):
            yield from child.walk()

    @property
    def uses_canary(self) -> bool:
        kinds = (*TEXT_KINDS, "regex", "judge")
        return any(CANARY in (getattr(check, kind) or "") for check in self.walk() for kind in kinds)

    @property
    def rubrics(self) -> list[str]:
        return [check.judge for check in self.walk() if check.judge]
