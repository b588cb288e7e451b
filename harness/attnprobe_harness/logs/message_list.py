"""Finds the list of messages inside a log record, and tells what a message or a content block is.

The readers of all formats share this, because real logs mix the spellings of several APIs.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from attnprobe_harness.logs.records import (
    Fields,
    UnreadableRecordError,
    compact_keys,
    decode_json,
    first_id,
    normalize_keys,
)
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
ARGUMENT_KEYS = ("arguments", "input", "args", "parameters", "kwargs", "params", "tool_input")

_CONTENT_KEYS = frozenset(("content", "value", "text", "refusal", *CALL_KEYS))
# A provider's own tools have types of their own, such as mcp_call, web_search_call and server_tool_use.
_CALL_TYPE = re.compile(r"[a-z_-]*(call|tool_use)")
_RESULT_TYPE = re.compile(r"[a-z_]*tool_result")
_RESULT_ITEM_TYPE = re.compile(r"[a-z_]*(call|program|tool_search)_output")
_LANGCHAIN_CLASS = re.compile(r"(AI|Human|System|Tool|Function|Chat)Message(Chunk)?")
_THREAD_KEY_SPELLINGS = (*THREAD_KEYS, *(key.replace("_", "") for key in THREAD_KEYS))
_PREFERRED_LIST_KEYS = ("messages", "conversations", "conversation", "input", "contents")
_REQUEST_KEYS = (
    "request",
    "body",
    "input",
    "inputs",
)  # These may hold a request that was saved as JSON text.
_CALL_ID_KEYS = frozenset(("id", "call_id", "tool_use_id", "toolCallId"))
_RESPONSE_KEYS = ("response", "completion", "output", "outputs")
_SAVED_MESSAGES = re.compile(r'\s*"?[\[{].*?"role\\?"\s*:', re.DOTALL)
_MAX_NESTING = 3  # Messages are looked for in this many levels of a record.
_ITEMS_SAMPLED = 3  # A list is judged by this many of its first items.


_Nested = tuple[Fields, Fields]  # These are the fields around an object, and its own.


class SeveralListsError(UnreadableRecordError):
    """A record holds several lists of messages, and nothing says which one is the conversation."""


@dataclass(frozen=True, slots=True)
class MessageList:
    """A record's list of messages, and where the record holds it."""

    key: str
    fields: (
        Fields  # These are the other fields of the objects around the list. An inner one hides an outer one.
    )
    items: list[Any]  # These are the messages as they were logged.


def find_message_list(record: Fields, key: str | None, is_request: bool = False) -> MessageList:
    """Return the least deeply nested list of messages in a record. If `key` is given, only that key counts.

    Raises UnreadableRecordError if there is no such list, or if there are several and none has a usual key.
    """
    found = _search(record, key, passed_over=() if key else _RESPONSE_KEYS)
    if (
        not found and not key and not is_request
    ):  # With no request beside it, a response may be the whole chat.
        found = _search(record, key, passed_over=())
    if not found:
        raise UnreadableRecordError(
            f"it holds no messages under {key}" if key else "it holds no list of messages"
        )
    return found


def _search(record: Fields, key: str | None, passed_over: tuple[str, ...]) -> MessageList | None:
    """Look for the messages one level at a time, and not under the keys that are `passed_over`."""
    level: list[_Nested] = [({}, record)]
    for _ in range(_MAX_NESTING):
        lists = _message_lists_in(level, key, passed_over)
        for name in (key,) if key else _PREFERRED_LIST_KEYS:
            if name in lists:
                return lists[name]
        if lists and not key:
            if len(lists) > 1:
                raise SeveralListsError(
                    f"it holds messages under {' and '.join(lists)}, so give conversations a key"
                )
            return next(iter(lists.values()))
        level = [child for outer, parent in level for child in _children(outer, parent, passed_over)]
    return None


def _children(outer: Fields, parent: Fields, passed_over: tuple[str, ...]) -> list[_Nested]:
    """Return the objects that are direct children of `parent`."""
    children = {key: decode_json(value) if key in _REQUEST_KEYS else value for key, value in parent.items()}
    return [
        (outer | _without(parent, key), normalize_keys(child))
        for key, child in children.items()
        if isinstance(child, dict) and key not in passed_over
    ]


def _without(fields: Fields, unwanted_key: str) -> Fields:
    return {key: value for key, value in fields.items() if key != unwanted_key}


def _message_lists_in(
    level: list[_Nested], wanted_key: str | None, passed_over: tuple[str, ...]
) -> dict[str, MessageList]:
    """Return, by key, the lists of messages that are direct children of these objects."""
    lists: dict[str, MessageList] = {}
    for outer, parent in level:
        for key, value in parent.items():
            is_the_reply = key in passed_over or (key == "output" and wanted_key != "output")
            if is_the_reply or not (items := as_messages(value)):
                continue
            if key in lists and not starts_alike(lists[key].items, items):
                raise UnreadableRecordError(f"it holds two different lists of messages under {key}")
            lists[key] = MessageList(key, outer | _without(parent, key), items)
    for outer, parent in level:
        # The Responses API and Gemini's SDK take a lone question as plain text.
        for key in ("input", "contents"):
            if is_plain_text(parent.get(key)) and parent.keys() & {"instructions", "model"}:
                question = {"role": "user", "content": parent[key]}
                lists.setdefault(key, MessageList(key, outer | _without(parent, key), [question]))
    return lists


def is_plain_text(value: Any) -> bool:
    """Return whether the value is text, and not messages that were saved as JSON, whether whole or cut short."""
    return isinstance(value, str) and not _SAVED_MESSAGES.match(value)


def starts_alike(shorter: list[Any], longer: list[Any]) -> bool:
    """Return whether the second list of logged messages starts with the first, however each spells its roles."""
    return len(shorter) <= len(longer) and all(
        _content_or_whole(first) == _content_or_whole(second) and is_reply(first) == is_reply(second)
        for first, second in zip(shorter, longer, strict=False)
    )


def is_reply(logged: Any) -> bool:
    """Return whether a logged message names the assistant as its speaker."""
    message = normalize_keys(logged)
    message = serialised_fields(message) or message
    return (
        standard_role(str(message.get("role") or message.get("from") or message.get("type"))) == "assistant"
    )


def _content_or_whole(logged: Any) -> Any:
    message = normalize_keys(logged)
    return content_of(serialised_fields(message) or message) or logged


def as_messages(value: Any) -> list[Any] | None:
    """Return the value if it is a list of messages, decoding one that was saved as JSON text, or else None."""
    value = decode_json(value)
    if not isinstance(value, list):
        return None
    if len(value) == 1 and isinstance(value[0], list):  # LangChain logs a batch of one prompt.
        value = value[0] if any(map(serialised_fields, map(normalize_keys, value[0]))) else value
    return value if any(is_message(decode_json(item)) for item in value[:_ITEMS_SAMPLED]) else None


def split_export(data: Any, key: str | None, is_known: Callable[[Any], bool]) -> list[Any] | None:
    """Return the records of an export, which is one object that holds them in a list or by their ids, or else None.

    A record is what holds messages, or what `is_known` accepts.
    """
    if not isinstance(data, dict) or any(map(as_messages, data.values())):
        return None

    def is_record(item: Any) -> bool:
        return _holds_messages(item, key) or is_known(item)

    lists = [value for value in data.values() if isinstance(value, list)]
    if record_lists := [items for items in lists if any(map(is_record, items[:_ITEMS_SAMPLED]))]:
        return record_lists[0] if len(record_lists) == 1 else None
    is_one_exchange = not normalize_keys(data).keys().isdisjoint(_REQUEST_KEYS)
    values = data.values()
    if len(data) > 1 and not is_one_exchange and all(isinstance(v, dict) and is_record(v) for v in values):
        return [{"id": record_id, **record} for record_id, record in data.items()]
    return None


def _holds_messages(data: Any, key: str | None) -> bool:
    """Return whether the value is a list of messages, or holds one."""
    try:
        return not is_message(data) and bool(
            as_messages(data) or find_message_list(normalize_keys(data), key)
        )
    except UnreadableRecordError:
        return False


def thread_id(fields: Fields) -> str | None:
    """Return the id by which a record, or its metadata, names the chat that it is part of."""
    metadata = normalize_keys(fields.get("metadata"))
    return first_id(fields, _THREAD_KEY_SPELLINGS) or first_id(metadata, _THREAD_KEY_SPELLINGS)


def is_message(data: Any) -> bool:
    """Return whether the value looks like one message of any known format."""
    fields = normalize_keys(data)
    if (
        "role" in fields
        or is_call_block(fields)
        or is_result_item(fields)
        or fields.get("type") == "reasoning"
    ):
        return "messages" not in fields and "conversations" not in fields
    if "parts" in fields and len(compact_keys(fields)) == 1:  # Gemini's role is optional.
        return True
    return (
        ("from" in fields and "value" in fields)
        or has_role_as_type(fields)
        or bool(serialised_fields(fields))
    )


def serialised_fields(message: Fields) -> Fields | None:
    """Return the fields and the role of a message that LangChain wrote with its class or under `data`, or else None."""
    kind = message.get("type")
    if not isinstance(kind, str):
        return None
    if kind == "constructor" and isinstance(path := message.get("id"), list) and path:
        kind, fields = str(path[-1]), normalize_keys(message.get("kwargs"))
    elif "content" not in message and "content" in (fields := normalize_keys(message.get("data"))):
        if kind in ROLES or kind == "chat":
            return {**fields, "role": fields.get("role") or kind}
    else:
        fields = message
    match = _LANGCHAIN_CLASS.fullmatch(kind)
    return {"content": "", **fields, "type": None, "role": fields.get("role") or match[1]} if match else None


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
    content = message.get("content") or message.get("value") or message.get("text") or message.get("refusal")
    if (
        isinstance(content, str)
        and content.startswith("[")
        and isinstance(blocks := decode_json(content), list)
    ):
        # A reply may itself be JSON, so only blocks that name a call by its id are taken for saved content.
        is_saved_content = any(
            (is_call_block(block) or is_result_block(block) or "function" in normalize_keys(block))
            and not _CALL_ID_KEYS.isdisjoint(block)
            for block in blocks
        )
        if is_saved_content and standard_role(str(message.get("role"))) in ("user", "assistant"):
            return blocks
    return content or ""


def is_call_block(block: Any) -> bool:
    """Return whether a content block, or an item of the Responses API, is a tool call."""
    return isinstance(block, dict) and _CALL_TYPE.fullmatch(str(block.get("type"))) is not None


def is_result_block(block: Any) -> bool:
    """Return whether a content block is the result of a tool call."""
    return isinstance(block, dict) and _RESULT_TYPE.fullmatch(str(block.get("type"))) is not None


def is_result_item(item: Fields) -> bool:
    """Return whether an item of the Responses API is the result of a tool call."""
    return _RESULT_ITEM_TYPE.fullmatch(str(item.get("type"))) is not None


def has_parts(message: Fields) -> bool:
    """Return whether a message has its content under `parts`, as Gemini and OpenTelemetry write it."""
    return "parts" in message and not content_of(message)


def has_tool_blocks(message: Fields) -> bool:
    """Return whether a message, other than a tool's own, has calls or results among its content blocks."""
    content = content_of(message)
    if isinstance(content, str) or standard_role(str(message.get("role"))) in ("tool", "function_call"):
        return False
    blocks = content if isinstance(content, list) else [content]
    return any(is_call_block(block) or is_result_block(block) for block in blocks)
