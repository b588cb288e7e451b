"""Reads the conversation in one record, once the reader of its format has unwrapped it."""

from itertools import takewhile
from typing import Any

from attnprobe_harness.logs.completeness import require_all_calls_read, require_finished, require_reply_read
from attnprobe_harness.logs.conversation import Conversation, as_function_tool, listed_tools
from attnprobe_harness.logs.formats.base import LogRecord
from attnprobe_harness.logs.message_list import THREAD_KEYS, thread_id
from attnprobe_harness.logs.records import (
    Fields,
    UnreadableRecordError,
    compact_keys,
    first_id,
    normalize_keys,
)
from attnprobe_harness.logs.transcript import Transcript

ID_KEYS = (*THREAD_KEYS, "custom_id", "id")
# Code that looks inside a record raises these where it holds a value of another type than its format has there.
SHAPE_ERRORS = (TypeError, LookupError, AttributeError, ValueError, RecursionError)


def read_conversation(record: LogRecord, reply: list[Any], default_id: str) -> tuple[Conversation, list[str]]:
    """Return a record's conversation, and the type of each part that is skipped, such as an image.

    `reply` has the messages of the response that the record holds beside its request.
    Raises UnreadableRecordError if a message is not understood, or if part of a reply would be lost.
    """
    fields = record.message_list.fields
    transcript = _read_transcript(record, reply)
    messages = transcript.messages
    if not messages:
        raise UnreadableRecordError("it holds no messages")
    require_all_calls_read(fields, messages)
    if not reply:
        require_reply_read(fields, messages, other_lists_count=not record.messages_key)

    settings = request_settings(record)
    definitions = listed_tools(settings.get("tools") or settings.get("functions"))
    tools = [as_function_tool(definition) for definition in definitions]
    system_messages = list(takewhile(lambda message: message["role"] == "system", messages))
    conversation = Conversation(
        id=first_id(record.fields, ID_KEYS) or default_id,
        system="\n\n".join(message["content"] for message in system_messages),
        messages=messages[len(system_messages) :],
        tools=[tool for tool in tools if tool] or None,
        variables=fields.get("chat_template_kwargs"),
        has_provider_tools=None in tools,
        thread=thread_id(fields),
        refusals=sorted(transcript.refusals),
    )
    return conversation, transcript.skipped_parts + ["a tool that is no function"] * tools.count(None)


def request_settings(record: LogRecord) -> Fields:
    """Return the fields beside a record's messages, with those that Gemini's SDK keeps under `config`."""
    fields = record.message_list.fields
    return fields | compact_keys(fields.get("config")) if record.message_list.key == "contents" else fields


def system_prompt_beside(record: LogRecord) -> Any:
    """Return the text or the blocks of a system prompt that a record holds outside its messages, or None."""
    settings = request_settings(record)
    if prompt := settings.get("system") or settings.get("instructions") or settings.get("system_prompt"):
        return prompt
    instruction = settings.get("systeminstruction") or settings.get("system_instruction")
    return normalize_keys(instruction).get("parts") or instruction


def _read_transcript(record: LogRecord, reply: list[Any]) -> Transcript:
    """Read the system prompt, then the list of messages, and then the reply."""
    transcript = Transcript(record.message_readers)
    if not _repeats_system_prompt(record) and (system_prompt := system_prompt_beside(record)):
        _read_numbered(transcript, {"role": "system", "content": system_prompt}, number=1)
    for number, message in enumerate([*record.messages, *map(normalize_keys, reply)], 1):
        require_finished(message)
        _read_numbered(transcript, message, number)
    return transcript


def _repeats_system_prompt(record: LogRecord) -> bool:
    """Return whether the first message stands for any system prompt that the record holds beside its messages."""
    first = record.messages[0]
    if str(first.get("role")).lower() != "system":
        return False
    # The Responses API shows the model both its `instructions` and a system message in its `input`.
    instructions = (
        request_settings(record).get("instructions") if record.message_list.key == "input" else None
    )
    return not instructions or instructions == first.get("content")


def _read_numbered(transcript: Transcript, message: Fields, number: int) -> None:
    """Add a message to the transcript. Any failure makes the record unreadable, and names the message."""
    try:
        transcript.read(message)
    except UnreadableRecordError as error:
        raise UnreadableRecordError(f"message {number} {str(error).removeprefix('it ')}") from None
    except SHAPE_ERRORS:
        raise UnreadableRecordError(
            f"message {number} has a content or a tool call of no known form"
        ) from None
