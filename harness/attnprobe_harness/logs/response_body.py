"""Finds the reply in a record that holds a response beside its request."""

import re
from typing import Any

from attnprobe_harness.logs.completeness import (
    holds_reply,
    is_status_word,
    require_finished,
    tools_called_inside,
)
from attnprobe_harness.logs.formats.base import LogRecord
from attnprobe_harness.logs.message_list import (
    as_messages,
    content_of,
    is_message,
    is_reply,
    serialised_fields,
    starts_alike,
)
from attnprobe_harness.logs.records import (
    Fields,
    UnreadableRecordError,
    decode_json,
    first_id,
    normalize_keys,
)

_ENVELOPE_KEYS = ("body", "output", "outputs", "message", "messages")
_BLOCK_TYPES = ("text", "thinking", "tool_use", "tool-call")
# This finds a call in a response that was logged as Python's repr, or as JSON that is cut short.
_PRINTED_CALL = re.compile(
    r"""(?i)(tool_?calls|function_?call)\\?['"]?\s*[:=]\s*[\[{F]|['"]tool_use\\?['"]|ToolUseBlock"""
)


def reply_beside_request(record: LogRecord) -> list[Any]:
    """Return the messages of the response that a record holds beside its request, or [] if it holds none.

    Raises UnreadableRecordError if the reply was broken off, or if a request that succeeded has none.
    """
    fields = record.message_list.fields
    require_finished(fields)
    ends_with_reply = is_reply(record.messages[-1]) and not record.is_request
    if response := fields.get("response") or fields.get("completion"):
        reply = _reply_in(response, record)
        if not reply and isinstance(response, str):
            reply = _text_reply(response, record, ends_with_reply)
    else:
        reply = _reply_in_body(fields, record)
        if not reply:
            reply = _reply_in(fields.get("output") or fields.get("outputs"), record)
            if ends_with_reply and starts_alike(reply, record.messages[-len(reply) :]):
                reply = []
    if record.is_request and not reply and not record.has_failed:
        raise UnreadableRecordError(
            "its response is in no known form" if response else "its reply is not logged"
        )
    return reply


def response_fields(record: LogRecord) -> Fields:
    """Return the fields of the response's body. They may stand beside the request's own."""
    fields = record.message_list.fields
    response = normalize_keys(
        decode_json(fields.get("response") or fields.get("outputs") or fields.get("output"))
    )
    return normalize_keys(decode_json(response.get("body"))) or response or fields


def request_id(record: LogRecord) -> str:
    """Return the ids that tell a request from the others of its session, or "" if it has none."""
    ids = first_id(record.fields, ["request_id", "id"]), first_id(response_fields(record), ["id"])
    return " ".join(filter(None, ids))


def _reply_in(value: Any, record: LogRecord) -> list[Any]:
    """Return the messages in a response, whether it is a body, a message, or a list of messages or of blocks."""
    value = decode_json(value)
    if isinstance(value, list):
        if holds_reply(value) and any(normalize_keys(item).get("type") in _BLOCK_TYPES for item in value):
            return [{"role": "assistant", "content": value}]
        messages = [decode_json(item) for item in as_messages(value) or ()]
        request = record.message_list.items
        return messages[len(request) :] if starts_alike(request, messages) else messages
    body = normalize_keys(value)
    require_finished(body)
    if reply := _reply_in_body(body, record):
        return reply
    if is_message(body):
        return [body]
    for key in _ENVELOPE_KEYS:
        if key in body and (reply := _reply_in(body[key], record)):
            return reply
    return []


def _reply_in_body(body: Fields, record: LogRecord) -> list[Any]:
    for reader in record.message_readers:
        if reply := reader.find_reply(body, record.message_list.items):
            return reply
    return []


def _text_reply(text: str, record: LogRecord, ends_with_reply: bool) -> list[Any]:
    """Return a response that is plain text as a message, unless it repeats the reply that ends the messages."""
    if holds_reply(text) or _PRINTED_CALL.search(text) or (record.is_request and tools_called_inside(text)):
        raise UnreadableRecordError("its response is text that may hold a tool call in no known form")
    if not ends_with_reply:
        return [{"role": "assistant", "content": text}]
    last_reply = record.messages[-1]
    content = content_of(serialised_fields(last_reply) or last_reply)
    blocks = content if isinstance(content, list) else [{"text": content}]
    last_text = "\n".join(str(normalize_keys(block).get("text", "")) for block in blocks)
    if text.strip() not in last_text and not is_status_word(text):
        raise UnreadableRecordError("its messages end with one reply, and its response holds another")
    return []
