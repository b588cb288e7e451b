"""Finds what a record holds of a reply beside the messages that were read. It could hide a broken rule."""

import re
from collections import Counter
from typing import Any

from attnprobe_harness.logs.conversation import Message, calls_in
from attnprobe_harness.logs.messages import CALL_KEYS, MalformedError, tidy_keys

FINISH_KEYS = ("finish_reason", "finishreason", "stop_reason", "stopreason", "done_reason")
BROKEN_OFF = (
    *("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"),
    *("content_filter", "refusal"),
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
_STATUS = re.compile(r"(?i)ok|success(ful)?|pass(ed)?|fail(ed|ure)?|error|(un)?resolved|completed?|done")


def refuse_broken_off(data: Any) -> None:
    """Half of a reply would keep a prohibition that the whole one breaks."""
    fields = tidy_keys(data)
    for holder in (fields, tidy_keys(fields.get("response_metadata"))):
        reasons = [holder.get(key) for key in FINISH_KEYS]
        reasons.append(tidy_keys(holder.get("incomplete_details")).get("reason"))
        if reason := next((reason for reason in reasons if str(reason).lower() in BROKEN_OFF), None):
            raise MalformedError(f"it holds a reply that was broken off, with the finish reason {reason}")


def refuse_unread(fields: dict[str, Any], items: list[Any], messages: list[Message]) -> None:
    """`fields` are the record's own, `items` is its list of messages, and `messages` is what was read."""
    for key in CALL_KEYS:
        if Counter(_names_called(fields.get(key))) - Counter(n for m in messages for n, _ in calls_in(m)):
            raise MalformedError(f"it holds calls under {key} that its messages lack")
    if messages[-1]["role"] == "assistant":
        return
    read = {message["content"] for message in messages}
    for key, value in fields.items():
        is_read = value in read if isinstance(value, str) else value is items
        if not is_read and _may_be_a_reply(key, value):
            raise MalformedError(f"its messages end with no reply, and {key[:30]!r} may hold it")


def _names_called(value: Any) -> list[str]:
    """A count of calls is none, and neither is a request's `function_call: auto`."""
    if isinstance(value, dict) and value.keys() & {"function", "arguments"}:
        value = [value]
    calls = [tidy_keys(call) or {"name": call} for call in value] if isinstance(value, list) else []
    return [str((tidy_keys(call.get("function")) or call).get("name")) for call in calls]


def _may_be_a_reply(key: str, value: Any) -> bool:
    if isinstance(value, str):
        if _REPLY_KEY.search(key):
            return bool(value.strip()) and not _STATUS.fullmatch(value)
        return not _METADATA_KEY.search(key) and bool(_SENTENCE.search(value.strip()[-200:]))
    # A Responses request has its settings under `text`.
    return isinstance(value, dict | list) and bool(value) and key != "text" and bool(_REPLY_KEY.search(key))
