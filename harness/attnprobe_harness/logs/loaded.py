"""What was read from a set of log files, and how that is told to the user."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from attnprobe_harness.logs.conversation import Conversation, calls_in, tool_names
from attnprobe_harness.logs.grouping import count_turns

MAX_SKIPS_SHOWN = 5


@dataclass(slots=True)
class LoadedLogs:
    """The conversations in a set of log files, and what was skipped. Each skip names its file, line and cause."""

    conversations: list[Conversation] = field(default_factory=list)
    # By the index of a conversation, this many of its first messages are counted in another one.
    repeated: dict[int, int] = field(default_factory=dict)
    formats: list[str] = field(default_factory=list)
    skipped_records: list[str] = field(default_factory=list)
    # These are parts, such as images, of records that were otherwise read.
    skipped_parts: list[str] = field(default_factory=list)
    other_spans: int = 0  # This many spans of traces are no call of a model.

    @property
    def notes(self) -> Iterator[str]:
        """Yield a sentence about the skipped records and one about the skipped parts, where there are any."""
        for heading, skips in (
            ("Records of the logs that could not be read, and are skipped", self.skipped_records),
            ("Parts of the logs that are not text, and are skipped", self.skipped_parts),
        ):
            if skips:
                more = f"; and {len(skips) - MAX_SKIPS_SHOWN:,} more" if len(skips) > MAX_SKIPS_SHOWN else ""
                yield f"{heading}: {len(skips):,} ({'; '.join(skips[:MAX_SKIPS_SHOWN])}{more})."

    def counts(self) -> dict[str, int]:
        """Return how much was read. What several records repeat counts once."""
        unrepeated = [
            conversation.messages[self.repeated.get(index, 0) :]
            for index, conversation in enumerate(self.conversations)
        ]
        replies = [
            message for messages in unrepeated for message in messages if message["role"] == "assistant"
        ]
        return {
            "conversations": len(self.conversations) - len(self.repeated),
            "turns": sum(map(count_turns, unrepeated)),
            "replies": len(replies),
            "calls": sum(len(calls_in(reply)) for reply in replies),
            "tools": len(
                {name for conversation in self.conversations for name in tool_names(conversation.tools)}
            ),
        }

    def describe(self) -> str:
        """Return the formats and the counts on one line, for `plan`."""
        left_out = {
            "unreadable records": len(self.skipped_records),
            "spans with no model call": self.other_spans,
        }
        counts = self.counts() | {name: count for name, count in left_out.items() if count}
        return (
            f"{', '.join(self.formats)} ({', '.join(f'{name}: {count:,}' for name, count in counts.items())})"
        )
