"""The interface that the reader of every log format implements.

A format that has its own way to write a message subclasses `MessageReader`. One that only wraps other formats'
messages subclasses `LogReader` or, if its records are the spans of a trace, `traces.TraceReader`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from attnprobe_harness.logs.message_list import MessageList, find_message_list, thread_id
from attnprobe_harness.logs.records import Fields, UnreadableRecordError, decode_json, normalize_keys
from attnprobe_harness.logs.transcript import Transcript


@dataclass
class LogRecord:
    """One record of a log, as a reader is given it. A wrapper makes an inner one with `dataclasses.replace`."""

    data: Any  # This is the decoded JSON.
    messages_key: str | None  # If set, the user has said that the messages are under this key.
    message_readers: "Sequence[MessageReader]"  # Each message goes to the first of these that recognises it.
    is_request: bool = False  # If true, the record is known to be one request to a model.
    has_failed: bool = False  # If true, that request ended in an error, so it need have no reply.

    @cached_property
    def fields(self) -> Fields:
        """Return the record's top-level fields. A bare list counts as {"messages": [...]}."""
        return {"messages": self.data} if isinstance(self.data, list) else normalize_keys(self.data)

    @cached_property
    def message_list(self) -> MessageList:
        """Return the record's list of messages. Raises UnreadableRecordError if none can be found."""
        return find_message_list(self.fields, self.messages_key, self.is_request)

    @cached_property
    def messages(self) -> list[Fields]:
        """Return the logged messages with their keys normalized, or [] if no list of them can be found."""
        try:
            return [normalize_keys(decode_json(item)) for item in self.message_list.items]
        except UnreadableRecordError:
            return []


class LogReader(ABC):
    """Recognises one log format, and unwraps all of a record or refuses it. Each is listed in `LOG_READERS`."""

    # If true, a conversation is spread over several records. Those with one `conversation_id` are collected
    # to the end of the file, and `split` is given one record whose `data` is the list of them.
    spans_records: ClassVar[bool] = False

    @abstractmethod
    def recognises(self, record: LogRecord) -> bool:
        """Return whether the record is in this format. It must not raise, whatever the record holds."""

    def split(self, record: LogRecord) -> Iterable[Any]:
        """Return the data of each conversation in the record, for `unwrap` to take one at a time."""
        return [record.data]

    def unwrap(self, record: LogRecord) -> LogRecord:
        """Return a record that has a list of messages, and perhaps a system prompt, tools and a response beside it.

        Raise UnreadableRecordError rather than lose part of a reply.
        """
        return record

    def conversation_id(self, fields: Fields) -> str | None:
        """Return the id of the conversation that a record is part of. Only `spans_records` formats are asked."""
        return thread_id(fields)


class MessageReader(LogReader):
    """A format that has its own way to write a message, and whose record holds a list of such messages.

    Real logs mix formats in one list, so each message goes to whichever reader recognises it.
    """

    def recognises(self, record: LogRecord) -> bool:
        return any(map(self.recognises_message, record.messages))

    @abstractmethod
    def recognises_message(self, message: Fields) -> bool:
        """Return whether one message is written in this format. It must not raise."""

    @abstractmethod
    def read_message(self, message: Fields, transcript: Transcript) -> None:
        """Add the message to the transcript, or raise UnreadableRecordError with a phrase like "has no role"."""

    def find_reply(self, response: Fields, request_messages: list[Any]) -> list[Any]:
        """Return the messages in a response body of this format's API, or [] if it is not such a body."""
        return []
