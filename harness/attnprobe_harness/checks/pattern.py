"""A user's regular expression, under a time limit: some patterns take hours on a short reply."""

import re
from itertools import islice
from typing import Annotated

import regex
from pydantic import AfterValidator, Field

from attnprobe_harness.checks.kind import CANARY, Answer, CheckKind
from attnprobe_harness.checks.partial_regex import certain_match, possible_match
from attnprobe_harness.checks.plain_text import settled

SECONDS = 1.0
SECONDS_ONCE_SLOW = 0.05  # or a slow pattern would cost every trial of a sweep the whole limit

_ESCAPE_OR_LITERAL_BRACE = re.compile(r"(\\N\{|\\.)|\{(?!\d*,?\d*\})")


def _compiles(pattern: str) -> str:
    pattern = pattern.replace("\b", r"\b")  # in double quotes, YAML and Python turn \b into a backspace
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"is not a valid regular expression: {error}.") from None
    return pattern


Regex = Annotated[str, Field(min_length=1), AfterValidator(_compiles)]


class Pattern(CheckKind):
    form = Regex
    options, takes_canary = ("ignore_markdown",), True
    _seconds = SECONDS

    def __call__(self, answer: Answer) -> bool | None:
        """Raises TimeoutError."""
        if answer.finished:
            return self.count(answer, most=1) > 0
        source, text = self._source(answer), settled(answer.text, self.given.get("ignore_markdown"))
        if self._matches(certain_match(source), text, most=1):
            return True
        # The arguments of a call are whole even where the reply was cut off after it.
        if any(self._matches(source, other, most=1) for other in answer.other_texts):
            return True
        return None if self._matches(possible_match(source), text, most=1) else False

    def count(self, answer: Answer, most: int | None = None) -> int:
        """Count its matches in the text as it stands. Raises TimeoutError."""
        source = self._source(answer)
        return max(self._matches(source, text, most) for text in (answer.text, *answer.other_texts))

    def _source(self, answer: Answer) -> str:
        source = self.value.replace(CANARY, re.escape(answer.canary))
        # `re` takes the braces of x{e} for text, and `regex` for a fuzzy match that anything passes.
        return _ESCAPE_OR_LITERAL_BRACE.sub(lambda match: match[1] or r"\{", source)

    def _matches(self, source: str, text: str, most: int | None) -> int:
        try:
            return sum(1 for _ in islice(regex.finditer(source, text, timeout=self._seconds), most))
        except TimeoutError:
            self._seconds = SECONDS_ONCE_SLOW
            raise
