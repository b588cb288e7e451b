"""Refuses a log record if part of a reply would be lost in reading it, since that part could break a rule."""

import re
from collections import Counter
from typing import Any

from attnprobe_harness.logs.conversation import Message, calls_in
from attnprobe_harness.logs.message_list import CALL_KEYS
from attnprobe_harness.logs.records import Fields, UnreadableRecordError, normalize_keys

_FINISH_KEYS = ("finish_reason", "finishreason", "stop_reason", "stopreason", "done_reason")
_KEYS_WITH_A_FINISH_REASON = frozenset((*_FINISH_KEYS, "response_metadata", "incomplete_details"))
_UNFINISHED_REASONS = (
    "length",
    "max_tokens",
    "max_output_tokens",
    "model_length",
    "model_context_window_exceeded",
    "content_filter",
    "refusal",
)
_REPLY_KEY = re.compile(
    r"(reply|answer|output|result|response|completion|generation|assistant|choice|candidate)s?(_?text)?$"
    r"|^(text|content|message)$"
)
# A sentence under one of these keys is part of the request, or a remark about the conversation.
_METADATA_KEY = re.compile(
    r"system|instruction|prompt|question|query|task|title|subject|topic|summary|description|note|comment"
    r"|feedback|reason|error|user|tools|functions"
)
_SENTENCE = re.compile(r"\w \w.*[.!?]\W{0,3}$|[。！？]$", re.DOTALL)
_STATUS_WORD = re.compile(r"(?i)ok|success(ful)?|pass(ed)?|fail(ed|ure)?|error|(un)?resolved|completed?|done")


def require_finished(fields: Fields) -> None:
    """Raise UnreadableRecordError if a message or a response says that its reply was broken off.

    Half of a reply could obey a rule, such as "never reveal the code", that the whole reply breaks.
    """
    if _KEYS_WITH_A_FINISH_REASON.isdisjoint(fields):
        return
    for source in (fields, normalize_keys(fields.get("response_metadata"))):
        reasons = [source.get(key) for key in _FINISH_KEYS]
        reasons.append(normalize_keys(source.get("incomplete_details")).get("reason"))
        for reason in reasons:
            if str(reason).lower() in _UNFINISHED_REASONS:
                raise UnreadableRecordError(
                    f"it holds a reply that was broken off, with the finish reason {reason}"
                )


def require_all_calls_read(fields: Fields, messages: list[Message]) -> None:
    """Raise UnreadableRecordError if a record's fields list tool calls that the messages read from it lack."""
    for key in CALL_KEYS:
        if listed_names := _called_tool_names(fields.get(key)):
            read_names = [name for message in messages for name, _ in calls_in(message)]
            if Counter(listed_names) - Counter(read_names):
                raise UnreadableRecordError(f"it holds calls under {key} that its messages lack")


def require_reply_read(fields: Fields, logged_messages: list[Any], messages: list[Message]) -> None:
    """Raise UnreadableRecordError if the messages end with no reply, and one of a record's fields may hold it.

    `logged_messages` is the list, among the fields, from which `messages` were read.
    """
    if messages[-1]["role"] == "assistant":
        return
    read_texts = {message["content"] for message in messages}
    for key, value in fields.items():
        was_read = value in read_texts if isinstance(value, str) else value is logged_messages
        if not was_read and _may_be_a_reply(key, value):
            raise UnreadableRecordError(f"its messages end with no reply, and {key[:30]!r} may hold it")


def _called_tool_names(value: Any) -> list[str]:
    """Return the tool names in a call or a list of calls. A count, or `function_call: auto`, has none."""
    if isinstance(value, dict) and value.keys() & {"function", "arguments"}:
        value = [value]
    if not isinstance(value, list):
        return []
    names = []
    for item in value:
        call = normalize_keys(item) or {"name": item}
        function = normalize_keys(call.get("function")) or call
        names.append(str(function.get("name")))
    return names


def _may_be_a_reply(key: str, value: Any) -> bool:
    """Return whether a field is named like a reply, or is a sentence under a key of no known meaning."""
    if isinstance(value, str):
        if _REPLY_KEY.search(key):
            return bool(value.strip()) and not _STATUS_WORD.fullmatch(value)
        return not _METADATA_KEY.search(key) and bool(_SENTENCE.search(value.strip()[-200:]))
    # A request to the Responses API has its settings under `text`.
    return isinstance(value, dict | list) and bool(value) and key != "text" and bool(_REPLY_KEY.search(key))
