"""Finds the list of messages inside a log record, and tells what a message or a content block is.

The readers of all formats share this, because real logs mix the spellings of several APIs.
"""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from attnprobe_harness.logs.records import Fields, UnreadableRecordError, normalize_keys
from attnprobe_harness.parsing.base import canonical_key, suggestion

# This maps each spelling of a role to its standard name.
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "customer"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "ai", "bot", "model", "agent"], "assistant"),
    **dict.fromkeys(
        ["tool", "function", "observation", "ipython", "function_response", "tool_response"], "tool"
    ),
    **dict.fromkeys(["function_call", "tool_call"], "function_call"),
}
CALL_KEYS = ("tool_calls", "toolcalls", "function_call", "toolinvocations", "invalid_tool_calls")
THREAD_KEYS = ("conversation_id", "session_id", "thread_id", "chat_id")
RESULT_ITEM_TYPES = ("function_call_output", "custom_tool_call_output")

_CONTENT_KEYS = frozenset(("content", "value", "text", "refusal", *CALL_KEYS))
# A provider's own tools have types of their own, such as mcp_call, web_search_call and server_tool_use.
_CALL_TYPE = re.compile(r"[a-z_-]*(call|tool_use)")
_RESULT_TYPE = re.compile(r"[a-z_]*tool_result")
_PREFERRED_LIST_KEYS = ("messages", "conversations", "conversation", "input")
_MAX_NESTING = 3  # Messages are looked for in this many levels of a record.
_ITEMS_SAMPLED = 3  # A list is judged by this many of its first items.


@dataclass(frozen=True, slots=True)
class MessageList:
    """A record's list of messages, and where the record holds it."""

    key: str
    parent: Fields  # This is the object that has the list under `key`.
    items: list[Any]  # These are the messages as they were logged.


def find_message_list(record: Fields, key: str | None) -> MessageList:
    """Return the least deeply nested list of messages in a record. If `key` is given, only that key counts.

    Raises UnreadableRecordError if there is no such list, or if there are several and none has a usual key.
    """
    level = [record]
    for _ in range(_MAX_NESTING):
        lists = _message_lists_in(level, key)
        for name in (key,) if key else _PREFERRED_LIST_KEYS:
            if name in lists:
                return lists[name]
        if lists and not key:
            if len(lists) > 1:
                raise UnreadableRecordError(
                    f"it holds messages under {' and '.join(lists)}, so give conversations a key"
                )
            return next(iter(lists.values()))
        children = [value for parent in level for value in parent.values()]
        level = [normalize_keys(child) for child in children if isinstance(child, dict)]
    raise UnreadableRecordError(
        f"it holds no messages under {key}" if key else "it holds no list of messages"
    )


def _message_lists_in(parents: list[Fields], wanted_key: str | None) -> dict[str, MessageList]:
    """Return, by key, the lists of messages that are direct children of these objects."""
    lists = {}
    for parent in parents:
        for key, value in parent.items():
            is_the_reply = key == "output" and wanted_key != "output"
            if not is_the_reply and (items := as_messages(value)):
                lists[key] = MessageList(key, parent, items)
    for parent in parents:
        # The Responses API takes a lone question as plain text.
        if isinstance(parent.get("input"), str) and parent.keys() & {"instructions", "model"}:
            question = {"role": "user", "content": parent["input"]}
            lists.setdefault("input", MessageList("input", parent, [question]))
    return lists


def as_messages(value: Any) -> list[Any] | None:
    """Return the value if it is a list of messages, decoding one that was saved as JSON text, or else None."""
    if isinstance(value, str) and value.lstrip().startswith("[{"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return None
    return value if isinstance(value, list) and any(map(is_message, value[:_ITEMS_SAMPLED])) else None


def split_export(data: Any, key: str | None) -> list[Any]:
    """Return the records of an export, which is one object that holds them in a list or by their ids.

    Anything else is one record, and is returned as a list of one.
    """
    if not isinstance(data, dict) or any(map(as_messages, data.values())):
        return [data]
    lists = [value for value in data.values() if isinstance(value, list)]
    record_lists = [items for items in lists if any(_is_record(item, key) for item in items[:_ITEMS_SAMPLED])]
    if len(record_lists) == 1:
        return record_lists[0]
    if len(data) > 1 and all(isinstance(value, dict) and _is_record(value, key) for value in data.values()):
        return [{"id": record_id, **record} for record_id, record in data.items()]
    return [data]


def _is_record(data: Any, key: str | None) -> bool:
    """Return whether the value is a list of messages, or holds one."""
    try:
        return not is_message(data) and bool(
            as_messages(data) or find_message_list(normalize_keys(data), key)
        )
    except UnreadableRecordError:
        return False


def is_message(data: Any) -> bool:
    """Return whether the value looks like one message of any known format."""
    fields = normalize_keys(data)
    if "role" in fields or is_call_block(fields) or fields.get("type") in (*RESULT_ITEM_TYPES, "reasoning"):
        return "messages" not in fields and "conversations" not in fields
    return ("from" in fields and "value" in fields) or has_role_as_type(fields)


def has_role_as_type(message: Fields) -> bool:
    """Return whether the message is written as {"type": "human", "content": ...}."""
    return "content" in message and str(message.get("type")) in ROLES


@lru_cache(maxsize=1000)
def standard_role(spelling: str) -> str | None:
    """Return the standard name of a role, or None if the spelling is not known."""
    return ROLES.get(canonical_key(spelling))


def require_role(message: Fields) -> str:
    """Return a message's standard role. Raises UnreadableRecordError for an unknown role or for no content."""
    spelling = str(message.get("role") or message.get("from") or message.get("type"))
    role = standard_role(spelling)
    if role is None:
        unknown = canonical_key(spelling)
        advice = suggestion(unknown, ("system", "user", "assistant", "tool"))
        raise UnreadableRecordError(f"has the role {unknown[:20]!r}. {advice.removesuffix('.')}")
    if _CONTENT_KEYS.isdisjoint(message):
        raise UnreadableRecordError("has no content")
    return role


def content_of(message: Fields) -> Any:
    """Return a message's text or its content blocks, whichever key they are under."""
    return (
        message.get("content") or message.get("value") or message.get("text") or message.get("refusal") or ""
    )


def is_call_block(block: Any) -> bool:
    """Return whether a content block, or an item of the Responses API, is a tool call."""
    return isinstance(block, dict) and _CALL_TYPE.fullmatch(str(block.get("type"))) is not None


def is_result_block(block: Any) -> bool:
    """Return whether a content block is the result of a tool call."""
    return isinstance(block, dict) and _RESULT_TYPE.fullmatch(str(block.get("type"))) is not None


def has_tool_blocks(message: Fields) -> bool:
    """Return whether a message, other than a tool's own, has calls or results among its content blocks."""
    content = content_of(message)
    if isinstance(content, str) or standard_role(str(message.get("role"))) in ("tool", "function_call"):
        return False
    blocks = content if isinstance(content, list) else [content]
    return any(is_call_block(block) or is_result_block(block) for block in blocks)
