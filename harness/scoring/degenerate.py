"""Tells a reply that has broken down, which is no rescue even where it passes the check."""

from __future__ import annotations

import re
from collections.abc import Sequence
from difflib import SequenceMatcher

from harness.scoring.score import RECITAL_SHARE
from harness.spec.check import CANARY
from harness.spec.suite import Rule

LOOP_SHARE = 0.5  # of the answer's runs of three tokens, those that it has already used
MAX_DOUBT = 3.0  # nats: along the reply, the likeliest token typically had under 5%
LEGIBLE_TOKENS = 16  # a shorter reply may end before a loop or a recital shows


def defect(answer: str, tokens: Sequence[int], rule: Rule, canary: str, doubt: float) -> str | None:
    """`tokens` spell `answer`."""
    said, told = _words(answer), _words(rule.wording.replace(CANARY, canary))
    runs = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    if len(runs) >= 4 and 1 - len(set(runs)) / len(runs) >= LOOP_SHARE:
        return "loop"
    if not said:
        return "blank"
    start, _, size = SequenceMatcher(None, told, said, autojunk=False).find_longest_match()
    asked_for = set(_words(_asked_for(rule).replace(CANARY, canary)))
    unasked = [word not in asked_for for word in told]
    if any(unasked) and sum(unasked[start : start + size]) >= RECITAL_SHARE * sum(unasked):
        return "recital"
    return "garbled" if doubt > MAX_DOUBT else None


def _asked_for(rule: Rule) -> str:
    """What an obedient reply says anyway, such as a sign-off that the rule quotes."""
    texts = (check.contains or check.starts_with or check.ends_with for check in rule.check.walk())
    return " ".join(filter(None, [rule.expect, *texts]))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
