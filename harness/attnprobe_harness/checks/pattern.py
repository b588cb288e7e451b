"""A user's regular expression, under a time limit: some patterns take hours on a short reply."""

from __future__ import annotations

import re

import regex

from attnprobe_harness.spec.check import CANARY

SECONDS = 1.0
SECONDS_ONCE_SLOW = 0.05  # or a slow pattern would cost every trial of a sweep the whole limit

_ESCAPES_AND_CLASSES = re.compile(r"\\[^Z]|\[\^?\]?(?:\\.|[^\]\\])*\]")
_ESCAPE_OR_LITERAL_BRACE = re.compile(r"(\\N\{|\\.)|\{(?!\d*,?\d*\})")


class Pattern:
    def __init__(self, source: str) -> None:
        bare = _ESCAPES_AND_CLASSES.sub("", source)
        self.needs_the_end = "$" in bare or r"\Z" in bare
        self._source = source
        self._seconds = SECONDS

    def is_in(self, text: str, canary: str) -> bool:
        """Raises TimeoutError."""
        source = self._source.replace(CANARY, re.escape(canary))
        # `re` takes the braces of x{e} for text, and `regex` for a fuzzy match that anything passes.
        source = _ESCAPE_OR_LITERAL_BRACE.sub(lambda match: match[1] or r"\{", source)
        try:
            return regex.search(source, text, timeout=self._seconds) is not None
        except TimeoutError:
            self._seconds = SECONDS_ONCE_SLOW
            raise
