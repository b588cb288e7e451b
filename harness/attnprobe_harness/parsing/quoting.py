"""Finds a quoted policy in a system prompt, and takes it out."""

import re

_LIST_MARKER = re.compile(r"(?m)^[ \t]*(?:[-*•]|\d+[.)])?[ \t]*\Z")


def pattern_of(quote: str) -> str:
    """Return a regex that matches the quote, however its lines are wrapped and its quotation marks typed."""
    words = r"\s+".join(re.escape(word) for word in quote.split())
    return re.sub('["“”]', '["“”]', re.sub("['‘’]", "['‘’]", words))


def find_quote(quote: str, text: str) -> list[re.Match[str]]:
    """Return every place where the text holds the quote."""
    return list(re.finditer(pattern_of(quote), text))


def without_policy(text: str, start: int, stop: int) -> str:
    """Return the text without the policy at those characters.

    A policy that has a line to itself takes the line, and its bullet, with it.
    """
    before, after = text[:start], text[stop:]
    line, _, rest = after.partition("\n")
    if not line.strip(" \t.") and (marker := _LIST_MARKER.search(before)):
        return before[: marker.start()] + rest
    return before + after.lstrip(" ")
