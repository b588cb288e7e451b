"""The interface that the reader of every log format implements, and the reading that the formats share.

There are two kinds of format. One that has its own way to write a message subclasses `MessageReader`. One that
only wraps other formats' messages subclasses `LogReader`, and hands what it unwraps to `read_conversation`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any, ClassVar

from attnprobe_harness.logs.completeness import require_all_calls_read, require_finished, require_reply_read
from attnprobe_harness.logs.conversation import Conversation, as_function_tool, listed_tools
from attnprobe_harness.logs.message_list import ROLES, THREAD_KEYS, MessageList, find_message_list
from attnprobe_harness.logs.records import Fields, UnreadableRecordError, first_id, normalize_keys
from attnprobe_harness.logs.transcript import Transcript

_ID_KEYS = (*THREAD_KEYS, "custom_id", "id")
_THREAD_KEY_SPELLINGS = (*THREAD_KEYS, *(key.replace("_", "") for key in THREAD_KEYS))


@dataclass
class LogRecord:
    """One record of a log, as a reader is given it. A wrapper makes an inner one with `dataclasses.replace`."""

    data: Any  # This is the decoded JSON.
    default_id: str  # The conversation gets this id if the record gives it none.
    messages_key: str | None  # If set, the user has said that the messages are under this key.
    message_readers: "Sequence[MessageReader]"  # Each message goes to the first of these that recognises it.
    skipped_parts: list[str]  # A reader appends the type of each part that it skips, such as an image.

    @cached_property
    def fields(self) -> Fields:
        """Return the record's top-level fields. A bare list counts as {"messages": [...]}."""
        return {"messages": self.data} if isinstance(self.data, list) else normalize_keys(self.data)

    @cached_property
    def message_list(self) -> MessageList:
        """Return the record's list of messages. Raises UnreadableRecordError if none can be found."""
        return find_message_list(self.fields, self.messages_key)

    @cached_property
    def messages(self) -> list[Fields]:
        """Return the logged messages with their keys normalized, or [] if no list of them can be found."""
        try:
            return [normalize_keys(item) for item in self.message_list.items]
        except UnreadableRecordError:
            return []


class LogReader(ABC):
    """Recognises one log format, and reads all of a record or refuses it. Each is listed in `LOG_READERS`."""

    # If true, a conversation is spread over several records. Those with one `conversation_id` are collected
    # to the end of the file, and `read` is given one record whose `data` is the list of them.
    spans_records: ClassVar[bool] = False

    @abstractmethod
    def recognises(self, record: LogRecord) -> bool:
        """Return whether the record is in this format. It must not raise, whatever the record holds."""

    @abstractmethod
    def read(self, record: LogRecord) -> Conversation:
        """Return the record's conversation. Raise UnreadableRecordError rather than lose part of a reply."""

    def conversation_id(self, fields: Fields) -> str | None:
        """Return the id of the conversation that a record is part of. Only `spans_records` formats are asked."""
        return first_id(fields, THREAD_KEYS)


class MessageReader(LogReader):
    """A format that has its own way to write a message, and whose record holds a list of such messages.

    Real logs mix formats in one list, so each message goes to whichever reader recognises it.
    """

    def recognises(self, record: LogRecord) -> bool:
        return any(map(self.recognises_message, record.messages))

    def read(self, record: LogRecord) -> Conversation:
        return read_conversation(record)

    @abstractmethod
    def recognises_message(self, message: Fields) -> bool:
        """Return whether one message is written in this format. It must not raise."""

    @abstractmethod
    def read_message(self, message: Fields, transcript: Transcript) -> None:
        """Add the message to the transcript, or raise UnreadableRecordError with a phrase like "has no role"."""

    def find_reply(self, response: Fields, request_messages: list[Any]) -> list[Any]:
        """Return the messages in a response body of this format's API, or [] if it is not such a body."""
        return []


def read_conversation(record: LogRecord) -> Conversation:
    """Read a record that holds a list of messages, and perhaps a system prompt, tools and a response beside it.

    Raises UnreadableRecordError if a message is not understood, or if part of a reply would be lost.
    """
    fields = record.fields | record.message_list.parent
    transcript = _read_transcript(record, fields)
    messages = transcript.messages
    if not messages:
        raise UnreadableRecordError("it holds no messages")
    require_all_calls_read(fields, messages)
    require_reply_read(fields, record.message_list.items, messages)

    definitions = listed_tools(fields.get("tools") or fields.get("functions"))
    tools = [as_function_tool(definition) for definition in definitions]
    record.skipped_parts += ["a tool that is no function" for tool in tools if tool is None]
    system_messages = list(takewhile(lambda message: message["role"] == "system", messages))
    return Conversation(
        id=first_id(record.fields, _ID_KEYS) or record.default_id,
        system="\n\n".join(message["content"] for message in system_messages),
        messages=messages[len(system_messages) :],
        tools=[tool for tool in tools if tool] or None,
        variables=fields.get("chat_template_kwargs"),
        has_provider_tools=None in tools,
        thread=_thread_id(fields),
        refusals=sorted(transcript.refusals),
    )


def _read_transcript(record: LogRecord, fields: Fields) -> Transcript:
    """Read the system prompt, then the list of messages, and then any reply that is logged beside the list."""
    transcript = Transcript(record.message_readers, record.skipped_parts)
    if system_prompt := fields.get("system") or fields.get("instructions") or fields.get("system_prompt"):
        opening = Transcript(record.message_readers, record.skipped_parts)
        _read_numbered(opening, {"role": "system", "content": system_prompt}, number=1)
        has_system_message = str(record.messages[0].get("role")).lower() == "system"
        if not has_system_message:
            transcript.messages = opening.messages
    reply = [normalize_keys(item) for item in _reply_beside_request(record, fields)]
    for number, message in enumerate(record.messages + reply, 1):
        require_finished(message)
        _read_numbered(transcript, message, number)
    return transcript


def _read_numbered(transcript: Transcript, message: Fields, number: int) -> None:
    """Add a message to the transcript. Any failure makes the record unreadable, and names the message."""
    try:
        transcript.read(message)
    except UnreadableRecordError as error:
        raise UnreadableRecordError(f"message {number} {error}") from None
    except (TypeError, KeyError, AttributeError, ValueError, RecursionError):
        raise UnreadableRecordError(
            f"message {number} has a content or a tool call of no known form"
        ) from None


def _reply_beside_request(record: LogRecord, fields: Fields) -> list[Any]:
    """Return the messages of the response that a record holds beside its request, if it holds one."""
    require_finished(fields)
    response = fields.get("response") or fields.get("completion") or fields
    if isinstance(response, str):
        is_in_messages = ROLES.get(str(record.messages[-1].get("role")).lower()) == "assistant"
        return [] if is_in_messages else [{"role": "assistant", "content": response}]
    body = normalize_keys(normalize_keys(response).get("body") or response)
    require_finished(body)
    for reader in record.message_readers:
        if reply := reader.find_reply(body, record.message_list.items):
            return reply
    return []


def _thread_id(fields: Fields) -> str | None:
    """Return the id by which a record, or its metadata, names the chat that it is part of."""
    metadata = normalize_keys(fields.get("metadata"))
    return first_id(fields, _THREAD_KEY_SPELLINGS) or first_id(metadata, _THREAD_KEY_SPELLINGS)
