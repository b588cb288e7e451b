"""Where filler may be cut: at a sentence end or a line break, and never inside a word or a character."""

import re
from collections.abc import Iterator

from attnprobe_harness.errors import InputError

LONG_SENTENCE = 400  # characters; past this a sentence is also cut between words
LONGEST_WORD = 4000

_SENTENCE_START = re.compile(r"""(?:[.!?]["'”’)\]]*[ \t]+|\n\s*|[。！？]+[」』”）]*)(?=[^\s」』”）。！？])""")
# Chinese and Japanese have no spaces, so there a clause's comma is the next best place.
_WORD_START = re.compile(r"(?:\s+|[，、；]|[,;](?=\D))(?=[^\s\u0300-\u036f\ufe0f\u200d])")


def next_start(text: str, offset: int) -> int:
    """Of the first sentence after `offset`, or else of the first word. 0 where the text has neither."""
    sentence = _SENTENCE_START.search(text, offset, offset + LONG_SENTENCE)
    found = sentence or _WORD_START.search(text, offset)
    return found.end() if found else 0


def sentence_starts(text: str, source: str) -> Iterator[int]:
    """Offsets, from 0 on, at which a piece of stripped `text` starts. A piece ends with its white space."""
    start = 0
    for stop in (*(match.end() for match in _SENTENCE_START.finditer(text)), len(text)):
        yield start
        while stop - start > LONG_SENTENCE:
            word = _WORD_START.search(text, start + LONG_SENTENCE // 2, stop)
            if (word.start() if word else stop) - start > LONGEST_WORD:
                raise InputError(
                    f"{source} has over {LONGEST_WORD:,} characters with no space, near {text[start : start + 30]!r}, "
                    "so a rule cannot be placed there. Remove that part, or leave the file out."
                )
            if word is None:
                break
            start = word.end()
            yield start
        start = stop
