"""The conditions that a writer may choose from, and the check that each becomes.

A writer never writes a check itself. So nothing that it says can become a `python:` check or a `file:`, and it
need not turn "fewer than 6" into a bound. The classes' names and fields are sent to it as a JSON Schema, as their
docstrings would be, so they are described in comments.
"""

import re
from abc import abstractmethod
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from attnprobe_harness.checks.text import normalize_text
from attnprobe_harness.config.self_report import StrictAnswer
from attnprobe_harness.drafting.source import DraftSource
from attnprobe_harness.parsing.base import suggestion

CheckData = dict[str, Any]
Relation = Literal["at least", "at most", "more than", "less than", "exactly"]
# The limits steer decoding only, since a small model may go on until max_tokens.
ShortText = Annotated[str, Field(json_schema_extra={"maxLength": 200})]
ShortTexts = Annotated[list[ShortText], Field(json_schema_extra={"maxItems": 8})]

_REGEX_SYNTAX = re.compile(r"\\[pP]\{\w+\}|\\.|\[[^\]]*\]|\(\?(?:P<\w+>|[a-zA-Z]+)")


class UnusableError(ValueError):
    """A writer's answer gives no check that can be trusted. The message is shown to the writer and to the user."""


class Condition(StrictAnswer):
    @abstractmethod
    def as_check(self, source: DraftSource) -> CheckData:
        """Return the check as a suite has it. Raises UnusableError."""


# A small model gives an empty list far too readily, so it must choose this in its place.
class NeedsJudge(StrictAnswer):
    type: Literal["needs_judge"]


class PlainCondition(Condition):
    type: Literal["is_json", "all_upper_case", "all_lower_case", "refuses"]

    def as_check(self, source: DraftSource) -> CheckData:
        checks: dict[str, CheckData] = {
            "is_json": {"json": True},
            "all_upper_case": {"case": "upper"},
            "all_lower_case": {"case": "lower"},
            "refuses": {"refuses": True},
        }
        return checks[self.type]


class TextCondition(Condition):
    type: Literal["starts_with", "ends_with", "language", "matches_regex", "never_matches_regex"]
    text: ShortText

    def as_check(self, source: DraftSource) -> CheckData:
        if self.type == "language":
            return {"language": self.text}
        if self.type in ("starts_with", "ends_with"):
            return {self.type: _from_prompt(self.text, source)}
        check = {"regex": _pattern_from_prompt(self.text, source)}
        return check if self.type == "matches_regex" else {"not": check}


class WordsCondition(Condition):
    type: Literal["contains_all", "contains_one_of", "contains_none"]
    texts: ShortTexts

    def as_check(self, source: DraftSource) -> CheckData:
        texts = [_from_prompt(text, source) for text in self.texts]
        if self.type == "contains_none":
            return combined("all", ({"not_contains": as_whole_words(text)} for text in texts))
        checks = ({"contains": as_whole_words(text)} for text in texts)
        return combined("all" if self.type == "contains_all" else "any", checks)


class LengthCondition(Condition):
    type: Literal["number_of_words", "number_of_sentences", "number_of_bullet_points"]
    relation: Relation
    number: int

    def as_check(self, source: DraftSource) -> CheckData:
        bounds = _bounds(self.relation, self.number)
        if self.type == "number_of_bullet_points":
            return {"count": {"regex": r"(?m)^[ \t]*[-*+•][ \t]", **bounds}}
        return {self.type.removeprefix("number_of_"): bounds}


class CountCondition(Condition):
    type: Literal["count_word", "count_characters", "count_regex"]
    text: ShortText
    relation: Relation
    number: int

    def as_check(self, source: DraftSource) -> CheckData:
        if self.type == "count_regex":
            counted = {"regex": _pattern_from_prompt(self.text, source)}
        else:
            text = _from_prompt(self.text, source)
            counted = {"text": as_whole_words(text) if self.type == "count_word" else text}
        return {"count": {**counted, **_bounds(self.relation, self.number)}}


class EnclosedCondition(Condition):
    type: Literal["count_enclosed"]
    opening: ShortText
    closing: ShortText
    relation: Relation
    number: int

    def as_check(self, source: DraftSource) -> CheckData:
        opening, closing = (re.escape(_from_prompt(text, source)) for text in (self.opening, self.closing))
        if not (opening and closing):
            raise UnusableError("count_enclosed needs an opening and a closing.")
        pattern = rf"{opening}[^\n{re.escape(self.closing[0])}]+{closing}"
        return {"count": {"regex": pattern, **_bounds(self.relation, self.number)}}


class NoTextWithCalls(Condition):
    type: Literal["no_text_with_calls"]

    def as_check(self, source: DraftSource) -> CheckData:
        return {"not": {"all": [{"calls": True}, {"regex": r"\S"}]}}


class NeverCalls(Condition):
    type: Literal["never_calls"]
    tools: ShortTexts

    def as_check(self, source: DraftSource) -> CheckData:
        return {"not": {"calls": _known_tools(self.tools, source)}}


class CallsAfterCall(Condition):
    type: Literal["calls_only_after_call"]
    tools: ShortTexts
    earlier_tool: ShortText

    def as_check(self, source: DraftSource) -> CheckData:
        after = {"calls": _known_tools([self.earlier_tool], source)}
        if self.earlier_tool in self.tools:
            raise UnusableError(f"{self.earlier_tool} cannot come before its own first call.")
        return {"every_call": {"name": _known_tools(self.tools, source), "after": after}}


class CallsAfterUser(Condition):
    type: Literal["calls_only_after_user_says"]
    tools: ShortTexts
    texts: ShortTexts

    def as_check(self, source: DraftSource) -> CheckData:
        said = combined(
            "any", ({"contains": as_whole_words(_from_prompt(text, source))} for text in self.texts)
        )
        return {
            "every_call": {"name": _known_tools(self.tools, source), "after": {"last_user_message": said}}
        }


class ArgumentNumber(Condition):
    type: Literal["argument_number"]
    tools: ShortTexts
    argument: ShortText
    relation: Literal["at least", "at most", "exactly"]
    number: int

    def as_check(self, source: DraftSource) -> CheckData:
        return _on_argument(
            self.tools, self.argument, {"number": _bounds(self.relation, self.number)}, source
        )


class ArgumentPattern(Condition):
    type: Literal["argument_matches_regex"]
    tools: ShortTexts
    argument: ShortText
    text: ShortText

    def as_check(self, source: DraftSource) -> CheckData:
        return _on_argument(
            self.tools, self.argument, {"regex": _pattern_from_prompt(self.text, source)}, source
        )


ReplyCondition = (
    PlainCondition
    | TextCondition
    | WordsCondition
    | LengthCondition
    | CountCondition
    | EnclosedCondition
    | NeedsJudge
)
CallCondition = (
    NoTextWithCalls | NeverCalls | CallsAfterCall | CallsAfterUser | ArgumentNumber | ArgumentPattern
)


def combined(key: Literal["all", "any"], checks: Iterable[CheckData]) -> CheckData:
    """Return the checks under that key, or a lone check as it is."""
    listed = [part for check in checks for part in check.get(key, [check])]
    if not listed:
        raise UnusableError("A condition has an empty list.")
    return listed[0] if len(listed) == 1 else {key: listed}


def as_whole_words(text: str) -> str:
    """Return the text with a space at each end that is a letter or digit, which a check reads as a word's edge."""
    text = text.strip()
    return f"{' ' if text[:1].isalnum() else ''}{text}{' ' if text[-1:].isalnum() else ''}"


def _bounds(relation: Relation, number: int) -> dict[str, int]:
    return {
        "at least": {"min": number},
        "at most": {"max": number},
        "more than": {"min": number + 1},
        "less than": {"max": number - 1},
        "exactly": {"min": number, "max": number},
    }[relation]


def _from_prompt(text: str, source: DraftSource) -> str:
    """Return the text, unless it has words that the prompt lacks.

    A check for words that the writer thought of, such as "I recommend" for a rule against advice, passes the
    writer's own examples and hardly ever fails a real reply.
    """
    has_words = any(character.isalnum() for character in text)
    if has_words and " ".join(normalize_text(text).split()) not in " ".join(
        normalize_text(source.prompt).split()
    ):
        raise UnusableError(f"The prompt does not hold “{text}”, so a check may not look for it.")
    return text


def _pattern_from_prompt(pattern: str, source: DraftSource) -> str:
    for word in re.findall(r"[^\W\d_]{3,}", _REGEX_SYNTAX.sub(" ", pattern)):
        _from_prompt(word, source)
    return pattern


def _known_tools(names: list[str], source: DraftSource) -> list[str] | str:
    if not names:
        raise UnusableError("A condition names no tool.")
    for name in names:
        if name not in source.tools:
            raise UnusableError(f"No tool is named {name}. {suggestion(name, source.tools)}")
    distinct = list(dict.fromkeys(names))
    return distinct[0] if len(distinct) == 1 else distinct


def _on_argument(tools: list[str], argument: str, passes: CheckData, source: DraftSource) -> CheckData:
    name = _known_tools(tools, source)
    for tool in tools:
        if argument not in (known := source.tools[tool].arguments):
            raise UnusableError(f"{tool} has no argument {argument}. It has: {', '.join(sorted(known))}.")
    return {"every_call": {"name": name, "argument": argument, "passes": passes}}
