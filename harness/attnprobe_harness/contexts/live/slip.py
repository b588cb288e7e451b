"""A slip is one disobedient exchange, which `explain` puts into a live conversation to see whether it spreads."""

from dataclasses import dataclass

from attnprobe_harness.logs.conversation import Call, Message


@dataclass(frozen=True, slots=True)
class Slip:
    """A user's message, and the reply to it that breaks a rule."""

    message: str
    steps: list[Message]  # These tool calls and results come between the message and the reply.
    reply: str
    calls: list[Call]  # The reply makes these calls, which are answered as any of the model's are.
