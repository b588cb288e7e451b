"""Checks that count something in the answer, and hold the count between two bounds."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Self

import regex
from pydantic import Field, model_validator

from attnprobe_harness.checks.kind import CANARY, Answer, CheckKind, UnclearError
from attnprobe_harness.checks.pattern import Pattern, Regex
from attnprobe_harness.checks.plain_text import plain
from attnprobe_harness.checks.text import SoughtText, sought
from attnprobe_harness.schema.base import Spec
from attnprobe_harness.schema.numbers import Whole

# Chinese and Japanese count a character at a time.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"
_WORD = regex.compile(
    rf"[{_UNSPACED}]|[^\s{_UNSPACED}\p{{L}}\p{{N}}]*+(?![{_UNSPACED}])[\p{{L}}\p{{N}}][^\s—{_UNSPACED}]*"
)
_LIST_NUMBER = regex.compile(r"(?m)^[ \t]*\d{1,3}[.)][ \t]")
_NO_WORD_BREAKS = regex.compile(r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]{8}")
# A title, initials, letters with dots between them, or dots that a small letter goes on from.
_NO_END = regex.compile(
    r"(?<![\p{L}.])(?:(?i:mr|mrs|ms|dr|prof|st|vs)\.|(?:\p{Lu}\. ){2,}|(?![ap]\.m\.\s+\p{Lu})(?:\p{L}\.){2,})"
    r"|(?:\.\.\.|…|etc\.)(?= \p{Ll})"
)
_SENTENCE_END = regex.compile(r"""[.!?…][\p{Pe}\p{Pf}"'*_]*+\s|[。！？।؟]|\n""")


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
        """More text could only raise the count, so a reply that was cut off may be decided already."""
        count, bounds = self.count(answer), self.value
        if bounds.max is not None and count > bounds.max:
            return False
        enough = count >= (bounds.min or 0)
        return enough if answer.finished or (enough and bounds.max is None) else None

    @abstractmethod
    def count(self, answer: Answer) -> int: ...


class Words(_Counting):
    def count(self, answer: Answer) -> int:
        if _NO_WORD_BREAKS.search(answer.text):
            raise UnclearError
        return len(_WORD.findall(_LIST_NUMBER.sub("", answer.text)))


class Sentences(_Counting):
    def count(self, answer: Answer) -> int:
        parts = _SENTENCE_END.split(_NO_END.sub("abbreviation", _LIST_NUMBER.sub("", answer.text)))
        return sum(any(map(str.isalnum, part)) for part in parts)


class Count(_Counting):
    form, takes_canary, may_forbid_markdown = Counted, True, True
    options = ("case_sensitive", "ignore_markdown")

    def __init__(self, value: Counted, **options: bool) -> None:
        super().__init__(value, **options)
        self._pattern = Pattern(value.regex)

    def count(self, answer: Answer) -> int:
        if self.value.regex:
            return self._pattern.count(answer)
        wanted, text = (
            plain(one, self.given.get("case_sensitive"))
            for one in (self.value.text.replace(CANARY, answer.canary), answer.text)
        )
        return len(sought(wanted).findall(text))
