"""Stops a sweep that would spend all of its money on replies with no answer in them."""

from __future__ import annotations

from harness.errors import RunStopped
from harness.runs.replies import Stored

FIRST_REPLIES = 20


class ReasoningWatch:
    def __init__(self, max_tokens: int, any_answered: bool) -> None:
        self._max_tokens, self._any_answered = max_tokens, any_answered
        self._cut_off: set[str] = set()

    def reason_to_stop(self, reply: Stored) -> RunStopped | None:
        self._any_answered |= reply.answered
        if self._any_answered or reply.finish != "length":
            return None
        self._cut_off.add(reply.request_id)
        if len(self._cut_off) < FIRST_REPLIES:
            return None
        return RunStopped(
            f"The first {FIRST_REPLIES} replies all reached max_tokens ({self._max_tokens:,}) while the model was "
            "still reasoning, so none holds an answer. Raise max_tokens in the model's entry, to 4k for example, "
            "or turn its reasoning off."
        )
