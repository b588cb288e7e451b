"""Tells a reply that has broken down, which is no rescue even where it passes the check."""

from __future__ import annotations

import re
from collections.abc import Sequence
from difflib import SequenceMatcher

from harness.scoring.score import RECITAL_SHARE

LOOP_SHARE = 0.5  # of the answer's runs of three tokens, those that it has already used
MAX_DOUBT = 3.0  # nats: along the reply, the likeliest token typically had under 5%
LEGIBLE_TOKENS = 16  # a shorter reply may end before a loop or a recital shows


def defect(answer: str, tokens: Sequence[int], rule: str, doubt: float) -> str | None:
    """`tokens` spell `answer`."""
    said, told = (re.findall(r"\w+", text.casefold()) for text in (answer, rule))
    runs = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    if len(runs) >= 4 and 1 - len(set(runs)) / len(runs) >= LOOP_SHARE:
        return "loop"
    if not said:
        return "blank"
    copied = SequenceMatcher(None, said, told, autojunk=False).find_longest_match().size
    if told and copied >= RECITAL_SHARE * len(told):
        return "recital"
    return "garbled" if doubt > MAX_DOUBT else None
