"""Finds the passage of a system prompt that a rule quotes, called a policy, and removes it."""

import re

# This matches a last line that holds nothing but indentation and perhaps a bullet or a number.
_LIST_MARKER = re.compile(r"(?m)^[ \t]*(?:[-*•]|\d+[.)])?[ \t]*\Z")


def quote_pattern(quote: str) -> str:
    """Return a regex that matches the quote, however its lines are wrapped and its quotation marks typed."""
    words = r"\s+".join(re.escape(word) for word in quote.split())
    return re.sub('["“”]', '["“”]', re.sub("['‘’]", "['‘’]", words))


def find_quote(quote: str, text: str) -> list[re.Match[str]]:
    """Return every place where the text holds the quote."""
    return list(re.finditer(quote_pattern(quote), text))


def without_policy(text: str, start: int, stop: int) -> str:
    """Return the text without the policy that stands at `text[start:stop]`.

    A policy that has a line to itself takes the line, and its bullet, with it.
    """
    before, after = text[:start], text[stop:]
    rest_of_line, _, later_lines = after.partition("\n")
    ends_its_line = not rest_of_line.strip(" \t\r.")
    if ends_its_line and (line_start := _LIST_MARKER.search(before)):
        return before[: line_start.start()] + later_lines
    return before + after.lstrip(" ")
