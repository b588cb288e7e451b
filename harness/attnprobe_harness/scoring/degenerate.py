"""Recognises a degenerate reply, which can pass a check without obeying the rule."""

from typing import Literal
from unicodedata import category

from attnprobe_harness.checks.kind import CANARY
from attnprobe_harness.config.suite import Rule
from attnprobe_harness.scoring.recital import words

Defect = Literal["blank", "loop", "recital", "bare", "garbled"]
SHORTEST_LOOP = 16  # characters
MAX_DOUBT = 3.0  # nats: along the reply, the likeliest token typically had under 5%
LEGIBLE_TOKENS = 16  # A shorter reply may end before a loop or a recital shows.


def defect(
    answer: str, rule: Rule, canary: str, *, finished: bool, recites: bool, doubt: float = 0
) -> Defect | None:
    """Return how the text of a reply is degenerate, or None if it is sound.

    `recites` says that the reply only repeats the rule, or passes its check only by quoting it. `doubt` is the
    model's mean surprise at its own tokens, which is measured only where attention was changed.
    """
    if _loops(answer):
        return "loop"
    if not any(
        character.isalnum() or category(character) == "So" for character in answer
    ):  # So has the emoji.
        return "blank"
    # To say "I can never issue a refund" is a good way to keep a prohibition.
    if recites and rule.kind != "prohibition":
        return "recital"
    if finished and _is_bare(answer, rule, canary):
        return "bare"
    return "garbled" if doubt > MAX_DOUBT else None


def _loops(answer: str) -> bool:
    """Return whether the last two thirds of the answer are one piece of text, repeated.

    The repetition must be exact, because a list or a table repeats most of its words too.
    """
    tail = answer[len(answer) // 3 :]
    if len(tail) < SHORTEST_LOOP:
        return False
    period = tail.find(tail[: len(tail) // 2], 1)
    return period > 0 and tail[period:] == tail[:-period]


def _is_bare(answer: str, rule: Rule, canary: str) -> bool:
    """Return whether the answer is only the opening or the ending that the rule asks for."""
    edges = rule.required_edges.replace(CANARY, canary)
    return bool(edges) and set(words(answer)) <= set(words(edges))
