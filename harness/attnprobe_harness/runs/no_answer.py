"""Stops a sweep early if none of its first replies holds an answer."""

from attnprobe_harness.errors import RunStopped
from attnprobe_harness.store.replies import StoredReply

FIRST_REPLIES = 20  # A sweep stops after this many replies, if none of them holds an answer.


class NoAnswerGuard:
    """Stops a sweep that would spend all of its money on replies with no answer in them."""

    def __init__(self, max_tokens: int, any_answered: bool) -> None:
        self._max_tokens = max_tokens
        self._any_answered = any_answered
        self._finishes: dict[str, str] = {}  # This holds each unanswered request's finish reason.

    def reason_to_stop(self, reply: StoredReply) -> RunStopped | None:
        """Count one more reply, and return the error that should end the sweep, if it should end."""
        self._any_answered |= reply.answered
        # A prompt that is filtered or too long says nothing about the next one.
        if self._any_answered or reply.finish not in ("length", "empty", "error"):
            return None
        self._finishes[reply.request_id] = reply.finish
        if len(self._finishes) < FIRST_REPLIES:
            return None
        if set(self._finishes.values()) == {"length"}:
            return RunStopped(
                f"The first {FIRST_REPLIES} replies all reached max_tokens ({self._max_tokens:,}) while the model "
                "was still reasoning, so none holds an answer. Raise max_tokens in the model's entry, to 4k for "
                "example, or turn its reasoning off."
            )
        return RunStopped(
            f"None of the first {FIRST_REPLIES} replies holds an answer. `attnprobe report` on the run says why."
        )
