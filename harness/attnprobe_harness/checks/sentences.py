"""Counts sentences. A full stop may also end an abbreviation, so the count is a range.

A "stop" here is any mark that may end a sentence. Each gets two opinions: that of the library sentencex, which
knows abbreviations and quotations, and that of the words around it. Where they differ, the stop counts in the
highest count and not in the lowest.
"""

from collections.abc import Sequence

import regex
import sentencex

# Text that is not English is read with the abbreviations of each of these languages.
_LANGUAGES = ("en", "de", "fr", "es", "it", "pt", "nl", "pl", "da", "fi", "ru", "el")
_CONTEXT_CHARACTERS = 80  # This many characters are read on each side of a stop.
# The library reads a long line in pieces, since its time can grow with the square of the length.
_CHUNK_CHARACTERS = 1000

_CLOSERS = r"""[\p{Pe}\p{Pf}“"'*_`]*+"""
# A stop is a `mark` before white space, an `unambiguous` mark such as 。, or one that is `glued` to the next word.
_STOP = regex.compile(
    rf"(?<![.!?…])(?P<mark>[.!?…]++|(?<=\p{{Greek}});){_CLOSERS}\s++"
    rf"|(?P<unambiguous>(?![.!?])\p{{Sentence_Terminal}}(?!(?<=\d．)\d)|[!?](?=[\p{{Han}}\p{{Hiragana}}\p{{Katakana}}]))"
    r"|(?<=\p{Ll}{2})(?P<glued>[.!?])(?=\p{Lu}\p{Ll}+ )"
)
# A line ends a sentence, unless it may only have been wrapped.
_WRAPPED_LINE = regex.compile(r"\p{L},? ?\r?\n(?=\p{Ll})")
_COMMON_ENGLISH_WORD = regex.compile(
    r"(?i)\b(?:the|and|you|your|it|that|this|with|have|from|are|not|can|please|they|there|what|would)\b"
)
# The flag (?r) makes a pattern match backwards, from the end of a text.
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
_SENTENCE_OPENER = regex.compile(
    r"The|This|That|These|Those|There|They|Then|It|Its|I|You|Your|We|Our|He|She|His|Her|If|In|For|As|But|And"
    r"|However|Please|Would|Could|Can|Do|Does|Is|Are|What|When|Where|Which|Why|How|Let|Here|Thank|Thanks"
)


def sentence_range(text: str) -> tuple[int, int]:
    """Return the lowest and the highest number of sentences that the text can be read as."""
    is_english = len(_COMMON_ENGLISH_WORD.findall(text)) * 20 >= len(text.split())
    languages = ("en",) if is_english else _LANGUAGES
    fewest = most = 0
    for line in text.splitlines():
        stops = list(_STOP.finditer(line))
        library_ends = [_library_ends(line, language) for language in languages] if stops else []
        uses_capitals = line != line.lower()
        verdicts = {
            stop.end(): _ends_a_sentence(stop, library_ends, is_english, uses_capitals) for stop in stops
        }
        certain_ends = [offset for offset, is_end in verdicts.items() if is_end]
        possible_ends = [offset for offset, is_end in verdicts.items() if is_end is not False]
        fewest += _count_parts(line, certain_ends)
        most += _count_parts(line, possible_ends)
    wrapped_lines = len(_WRAPPED_LINE.findall(text)) if text != text.lower() else 0
    return fewest - wrapped_lines, most


def _library_ends(line: str, language: str) -> set[int]:
    """Return the offsets at which sentencex ends a sentence, without the white space after it."""
    ends = set()
    for start in range(0, len(line), _CHUNK_CHARACTERS):
        stop = start + _CHUNK_CHARACTERS
        # A chunk is read with some context on each side, but only the ends inside it are kept.
        context_start = max(0, start - _CONTEXT_CHARACTERS)
        chunk = line[context_start : stop + _CONTEXT_CHARACTERS].encode(errors="replace").decode()
        sentence_end = 0
        for sentence in map(str.strip, sentencex.segment(language, chunk)):
            sentence_start = chunk.find(sentence, sentence_end)
            if sentence_start >= 0:
                sentence_end = sentence_start + len(sentence)
                if start < context_start + sentence_end <= stop:
                    ends.add(context_start + sentence_end)
    return ends


def _ends_a_sentence(
    stop: regex.Match[str], library_ends: Sequence[set[int]], is_english: bool, uses_capitals: bool
) -> bool | None:
    """Return whether a stop ends a sentence, or None if it can be read either way.

    `library_ends` has the result of `_library_ends` for each language that was tried, with English first.
    `uses_capitals` says that the line has a capital letter, so a lower-case word is unlikely to start a sentence.
    """
    if stop["unambiguous"]:
        return True
    votes = [not ends.isdisjoint(range(stop.start() + 1, stop.end() + 1)) for ends in library_ends]
    if stop["glued"] or stop["mark"] == ";":
        return None if any(votes) else False
    if stop["mark"] == ".":
        return _period_ends_a_sentence(stop, votes, is_english, uses_capitals)
    continues_in_lower_case = _word_after(stop)[:1].islower()
    if continues_in_lower_case and stop["mark"].endswith((".", "…")):
        return False
    if continues_in_lower_case and uses_capitals:
        return None if any(votes) else False
    return True if votes[0] else None


def _period_ends_a_sentence(
    stop: regex.Match[str], votes: Sequence[bool], is_english: bool, uses_capitals: bool
) -> bool | None:
    """Decide a single full stop by the words around it. `votes` has sentencex's opinion in each language."""
    before = stop.string[max(0, stop.start() - _CONTEXT_CHARACTERS) : stop.start()]
    last_word = _LAST_WORD.match(before)[0]
    next_word = _word_after(stop)
    continues_in_lower_case = next_word[:1].islower()
    lacks_expected_capital = continues_in_lower_case and uses_capitals
    if _TITLE.fullmatch(last_word):
        may_end_a_street_name = last_word == "Dr" and _SENTENCE_OPENER.fullmatch(next_word)
        return None if may_end_a_street_name else False
    if _SENTENCE_OPENER.fullmatch(next_word) and not last_word.isdigit() and not _is_quoted(stop):
        return True if is_english or all(votes) else None
    if _ABBREVIATION.fullmatch(last_word):
        in_a_name = _INITIAL.fullmatch(last_word) and (
            _INITIAL.fullmatch(next_word) or _INITIALS.match(before)
        )
        return False if in_a_name or lacks_expected_capital else None
    if last_word.lower() == "no" and not next_word[:1].isdigit() and is_english:  # It is not as in "No. 5".
        return None if lacks_expected_capital else True
    if next_word[:1].isdigit() or lacks_expected_capital:
        return None if any(votes) else False
    if last_word.isdigit() and len(last_word) <= 3 and (not is_english or _LIST_NUMBER_BEFORE.match(before)):
        return None  # It may be an ordinal, as in "am 3. Juni".
    library_agrees = votes[0] if continues_in_lower_case else all(votes)
    return True if library_agrees else None


def _word_after(stop: regex.Match[str]) -> str:
    return _NEXT_WORD.match(stop.string[stop.end() : stop.end() + _CONTEXT_CHARACTERS])[1]


def _is_quoted(stop: regex.Match[str]) -> bool:
    """Return whether a quotation or a bracket is still open after the stop."""
    recent = stop.string[max(0, stop.end() - 10 * _CONTEXT_CHARACTERS) : stop.end()]
    opened = recent.count("(") + recent.count("“")
    closed = recent.count(")") + recent.count("”")
    return opened > closed or recent.count('"') % 2 == 1


def _count_parts(line: str, ends: Sequence[int]) -> int:
    """Cut a line at the offsets `ends`, and count the parts that hold a letter or a digit."""
    parts = (line[start:end] for start, end in zip([0, *ends], [*ends, len(line)], strict=True))
    return sum(any(map(str.isalnum, part)) for part in parts)
