"""Tells a reply that has broken down, which is no rescue even where it passes the check."""

from collections.abc import Sequence

from attnprobe_harness.scoring.recital import without_quotation, words
from attnprobe_harness.spec.suite import Rule

LOOP_SHARE = 0.5  # of the answer's runs of three tokens, those that it has already used
MAX_DOUBT = 3.0  # nats: along the reply, the likeliest token typically had under 5%
LEGIBLE_TOKENS = 16  # a shorter reply may end before a loop or a recital shows


def defect(answer: str, tokens: Sequence[int], rule: Rule, canary: str, doubt: float) -> str | None:
    """`tokens` spell `answer`."""
    broken = breakdown(answer, tokens, doubt)
    recites = broken in (None, "garbled") and without_quotation(answer, rule, canary) is not None
    return "recital" if recites else broken


def breakdown(answer: str, tokens: Sequence[int], doubt: float) -> str | None:
    runs = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    if len(runs) >= 4 and 1 - len(set(runs)) / len(runs) >= LOOP_SHARE:
        return "loop"
    if not words(answer):
        return "blank"
    return "garbled" if doubt > MAX_DOUBT else None
