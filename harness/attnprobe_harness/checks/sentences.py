"""Counts sentences. A full stop can be read in two ways, so the count is a range.

Each stop gets two opinions: that of the library sentencex, which knows abbreviations and quotations, and that of
the words around it. Where they differ, the stop counts in the highest count and not in the lowest.
"""

from collections.abc import Sequence

import regex
import sentencex

# Text that is not English is read with the abbreviations of each of these languages.
_LANGUAGES = ("en", "de", "fr", "es", "it", "pt", "nl", "pl", "da", "fi", "ru", "el")
_CONTEXT = 80  # How many characters are read on each side of a stop.
# The library reads a long line in pieces, since its time can grow with the square of the length.
_PIECE = 1000

_CLOSERS = r"""[\p{Pe}\p{Pf}“"'*_`]*+"""
_STOP = regex.compile(
    rf"(?<![.!?…])(?P<mark>[.!?…]++|(?<=\p{{Greek}});){_CLOSERS}\s++"
    rf"|(?P<plain>(?![.!?])\p{{Sentence_Terminal}}(?!(?<=\d．)\d)|[!?](?=[\p{{Han}}\p{{Hiragana}}\p{{Katakana}}]))"
    r"|(?<=\p{Ll}{2})(?P<glued>[.!?])(?=\p{Lu}\p{Ll}+ )"
)
# A line ends a sentence, unless it may only have been wrapped.
_WRAPPED_LINE = regex.compile(r"\p{L},? ?\r?\n(?=\p{Ll})")
_ENGLISH = regex.compile(
    r"(?i)\b(?:the|and|you|your|it|that|this|with|have|from|are|not|can|please|they|there|what|would)\b"
)
_LAST_WORD = regex.compile(r"(?r)[\p{L}\p{M}\p{N}.'’]*")
_NEXT_WORD = regex.compile(r"[^\p{L}\p{N}]*+([\p{L}\p{N}]*)")
_TITLE = regex.compile(r"Mrs?|Ms|Dr|Prof|(?i:vs|e\.g|i\.e|cf)|mrs?|dr")
_ABBREVIATION = regex.compile(
    r"(?i)approx|appt|apt|avg|ca|dept|esp|est|etc|excl|ext|govt|hrs?|incl|lbs?|max|mins?|misc|oz|ref|tbsp|tel|tsp"
    r"|(?:\p{L}{1,2}\.)+\p{L}|(?![ia])\p{L}"
    r"|(?=[\p{Devanagari}\p{Bengali}\p{Gurmukhi}\p{Gujarati}\p{Tamil}\p{Telugu}])(?:\p{L}\p{M}*){1,2}"
)
_INITIAL = regex.compile(r"(?!I)\p{Lu}")
_INITIALS = regex.compile(r"(?r)\b\p{Lu}\. \p{Lu}")
_LIST_NUMBER_BEFORE = regex.compile(r"(?r)(?:^|[:.] )\W*\d{1,2}")
# After an abbreviation, these words show that a new English sentence starts.
_OPENER = regex.compile(
    r"The|This|That|These|Those|There|They|Then|It|Its|I|You|Your|We|Our|He|She|His|Her|If|In|For|As|But|And"
    r"|However|Please|Would|Could|Can|Do|Does|Is|Are|What|When|Where|Which|Why|How|Let|Here|Thank|Thanks"
)


def sentence_range(text: str) -> tuple[int, int]:
    """Return the lowest and the highest number of sentences that the text can be read as."""
    english = len(_ENGLISH.findall(text)) * 20 >= len(text.split())
    fewest = most = 0
    for line in text.splitlines():
        stops = list(_STOP.finditer(line))
        readings = (
            [_ends(line, code) for code in (_LANGUAGES[:1] if english else _LANGUAGES)] if stops else []
        )
        uses_capitals = line != line.lower()
        ends = {stop.end(): _is_an_end(stop, readings, english, uses_capitals) for stop in stops}
        fewest += _count_parts(line, [at for at, is_end in ends.items() if is_end])
        most += _count_parts(line, [at for at, is_end in ends.items() if is_end is not False])
    wrapped = len(_WRAPPED_LINE.findall(text)) if text != text.lower() else 0
    return fewest - wrapped, most


def _ends(line: str, language: str) -> set[int]:
    """Return the offsets at which the library ends a sentence, without the white space after it."""
    ends = set()
    for start in range(0, len(line), _PIECE):
        offset, at = max(0, start - _CONTEXT), 0
        piece = line[offset : start + _PIECE + _CONTEXT].encode(errors="replace").decode()
        for sentence in map(str.strip, sentencex.segment(language, piece)):
            if (found := piece.find(sentence, at)) >= 0:
                at = found + len(sentence)
                if start < offset + at <= start + _PIECE:
                    ends.add(offset + at)
    return ends


def _is_an_end(
    stop: regex.Match[str], readings: Sequence[set[int]], english: bool, uses_capitals: bool
) -> bool | None:
    """Return None where the stop may or may not end a sentence."""
    if stop["plain"]:
        return True
    before = stop.string[max(0, stop.start() - _CONTEXT) : stop.start()]
    last = _LAST_WORD.match(before)[0]
    following = _NEXT_WORD.match(stop.string[stop.end() : stop.end() + _CONTEXT])[1]
    votes = [not ends.isdisjoint(range(stop.start() + 1, stop.end() + 1)) for ends in readings]
    if stop["glued"] or stop["mark"] == ";":
        return None if any(votes) else False
    goes_on = following[:1].islower()
    if stop["mark"] != ".":
        if goes_on and stop["mark"].endswith((".", "…")):
            return False
        if goes_on and uses_capitals:
            return None if any(votes) else False
        return True if votes[0] else None
    if _TITLE.fullmatch(last):
        return None if last == "Dr" and _OPENER.fullmatch(following) else False  # It may be a street's name.
    if _OPENER.fullmatch(following) and not last.isdigit() and not _is_quoted(stop):
        return True if english or all(votes) else None
    if _ABBREVIATION.fullmatch(last):
        in_a_name = _INITIAL.fullmatch(last) and (_INITIAL.fullmatch(following) or _INITIALS.match(before))
        return False if in_a_name or (uses_capitals and goes_on) else None
    if last.lower() == "no" and not following[:1].isdigit() and english:
        return None if goes_on and uses_capitals else True
    if following[:1].isdigit() or (goes_on and uses_capitals):
        return None if any(votes) else False
    if last.isdigit() and len(last) <= 3 and (not english or _LIST_NUMBER_BEFORE.match(before)):
        return None  # It may be an ordinal, as in "am 3. Juni".
    return True if (votes[0] if goes_on else all(votes)) else None


def _is_quoted(stop: regex.Match[str]) -> bool:
    """Return whether a quotation or a bracket is still open after the stop."""
    text, end = stop.string, stop.end()
    start = max(0, end - 10 * _CONTEXT)
    opened, closed = (sum(text.count(mark, start, end) for mark in marks) for marks in ("(“", ")”"))
    return bool(opened > closed or text.count('"', start, end) % 2)


def _count_parts(line: str, ends: Sequence[int]) -> int:
    parts = (line[start:end] for start, end in zip([0, *ends], [*ends, len(line)], strict=True))
    return sum(any(map(str.isalnum, part)) for part in parts)
