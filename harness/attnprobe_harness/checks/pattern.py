"""A user's regular expression, under a time limit: some patterns take hours on a short reply."""

import re
from itertools import islice
from typing import Annotated

import regex
from pydantic import AfterValidator, Field

from attnprobe_harness.checks.kind import CANARY, Answer, CheckKind

SECONDS = 1.0
SECONDS_ONCE_SLOW = 0.05  # or a slow pattern would cost every trial of a sweep the whole limit

_ESCAPES_AND_CLASSES = re.compile(r"\\[^Z]|\[\^?\]?(?:\\.|[^\]\\])*\]")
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
        if not answer.finished and re.search(r"\$|\\Z", _ESCAPES_AND_CLASSES.sub("", self.value)):
            return None  # it needs the end
        return self.count(answer, most=1) > 0

    def count(self, answer: Answer, most: int | None = None) -> int:
        """Its matches. Raises TimeoutError."""
        source = self.value.replace(CANARY, re.escape(answer.canary))
        # `re` takes the braces of x{e} for text, and `regex` for a fuzzy match that anything passes.
        source = _ESCAPE_OR_LITERAL_BRACE.sub(lambda match: match[1] or r"\{", source)
        try:
            return sum(1 for _ in islice(regex.finditer(source, answer.text, timeout=self._seconds), most))
        except TimeoutError:
            self._seconds = SECONDS_ONCE_SLOW
            raise
