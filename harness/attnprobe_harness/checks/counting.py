"""Checks that count something in the answer, and hold the count between two bounds."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

import regex
from pydantic import Field, model_validator

from attnprobe_harness.checks.kind import CANARY, Answer, CheckKind, UnclearError
from attnprobe_harness.checks.pattern import Pattern, Regex
from attnprobe_harness.checks.plain_text import plain, settled
from attnprobe_harness.checks.sentences import sentence_range
from attnprobe_harness.checks.text import SoughtText, sought, without_json_spacing
from attnprobe_harness.parsing.base import Spec
from attnprobe_harness.parsing.numbers import Whole

# Chinese and Japanese count a character at a time.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"
_WORD = regex.compile(
    rf"[{_UNSPACED}]|[^\s{_UNSPACED}\p{{L}}\p{{N}}]*+(?![{_UNSPACED}])[\p{{L}}\p{{N}}][^\s—{_UNSPACED}]*"
)
_LIST_NUMBER = regex.compile(r"(?m)^[ \t]*\d{1,3}[.)][ \t]")
_NO_WORD_BREAKS = regex.compile(r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]{8}")
_NO_SENTENCE_MARKS = regex.compile(r"[\p{Thai}\p{Lao}\p{Tibetan}]{8}")
# What may follow a cut: the rest of a word, a space, or the stop that makes a number a list's number.
_CONTINUATIONS = ("", "x", " ", ". ")
_ESCAPE_OR_CLASS = regex.compile(r"\\[^Z1-9]|\[\^?\]?(?:\\.|[^\]\\])*\]")
_LOOKS_AHEAD = regex.compile(r"\$|\\Z|\(\?[=!>]|[*+?}]\+")
_HAS_CHOICES = regex.compile(r"\||\)[?*+{]|\\[1-9]|\(\?P=")


class Bounds(Spec):
    """A number alone means exactly that many."""

    min: Annotated[Whole, Field(ge=0)] | None = None
    max: Annotated[Whole, Field(ge=0)] | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"min": value, "max": value}

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        if not self.min and self.max is None:
            raise ValueError("needs a max, or a min of 1 or more, as in {max: 50}.")
        if self.max is not None and (self.min or 0) > self.max:
            raise ValueError("has a min above its max.")
        return self


class Counted(Bounds):
    text: SoughtText | None = None
    regex: Regex | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        return value

    @model_validator(mode="after")
    def _names_one_thing(self) -> Self:
        if (self.text is None) == (self.regex is None):
            raise ValueError("needs text or regex, and not both, as in {text: please, min: 2}.")
        return self

    def __contains__(self, part: str) -> bool:
        return part in (self.text or self.regex or "")


class _Counting(CheckKind):
    form: ClassVar[Any] = Bounds

    def __call__(self, answer: Answer) -> bool | None:
        """Raises UnclearError where the count is in doubt, and the doubt changes the verdict."""
        lowest = self.value.min or 0
        highest = math.inf if self.value.max is None else self.value.max
        fewest, most = self.count(answer) if answer.finished else (self.settled_count(answer), math.inf)
        if fewest > highest or most < lowest:
            return False
        if lowest <= fewest and most <= highest:
            return True
        if answer.finished:
            raise UnclearError
        return None

    def settled_count(self, answer: Answer) -> int:
        """Return the count that a cut-off answer reaches however it goes on."""
        whole = (replace(answer, text=answer.text + more, finished=True) for more in _CONTINUATIONS)
        return min(self.count(one)[0] for one in whole)

    @abstractmethod
    def count(self, answer: Answer) -> tuple[int, float]:
        """Return the lowest and the highest count that the answer can be read as."""


class Words(_Counting):
    def count(self, answer: Answer) -> tuple[int, float]:
        words = len(_WORD.findall(_LIST_NUMBER.sub("", answer.text)))
        return words, math.inf if _NO_WORD_BREAKS.search(answer.text) else words


class Sentences(_Counting):
    def count(self, answer: Answer) -> tuple[int, float]:
        fewest, most = sentence_range(_LIST_NUMBER.sub("- ", answer.text))
        return fewest, math.inf if _NO_SENTENCE_MARKS.search(answer.text) else most


class Count(_Counting):
    form, takes_canary, may_forbid_markdown = Counted, True, True
    options = ("case_sensitive", "ignore_markdown")

    def __init__(self, value: Counted, **options: bool) -> None:
        super().__init__(value, **options)
        self._pattern = Pattern(value.regex)

    def count(self, answer: Answer) -> tuple[int, float]:
        if self.value.regex:
            matches = self._pattern.count(answer)
        else:
            wanted, text = (
                plain(one, self.given.get("case_sensitive"))
                for one in (self.value.text.replace(CANARY, answer.canary), answer.text)
            )
            if answer.is_json:
                wanted, text = without_json_spacing(wanted), without_json_spacing(text)
            matches = len(sought(wanted).findall(text))
        return matches, matches

    def settled_count(self, answer: Answer) -> int:
        syntax = _ESCAPE_OR_CLASS.sub("x", (self.value.regex or "").replace(CANARY, "x"))
        if _LOOKS_AHEAD.search(syntax):
            return 0  # Later text can undo any match.
        # With a pattern such as a.*z|a, later text can join many matches into one.
        may_join = _HAS_CHOICES.search(syntax) and regex.search(r"[*+{]", syntax)
        text = settled(answer.text, self.given.get("ignore_markdown"))
        matches = super().settled_count(replace(answer, text=text))
        return min(matches, 1) if may_join else matches
