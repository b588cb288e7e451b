"""The log format of inspect_ai: an eval log as JSON, or one of its samples."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from attnprobe_harness.logs.completeness import require_finished, tools_called_inside
from attnprobe_harness.logs.formats.base import LogReader, LogRecord
from attnprobe_harness.logs.records import Fields, UnreadableRecordError, as_list

_ATTACHMENT_PREFIXES = ("attachment://", "tc://")


class InspectReader(LogReader):
    """Reads each sample's `messages`. Its events give the tools, and show whether a reply is missing."""

    def recognises(self, record: LogRecord) -> bool:
        keys = record.fields.keys()
        return keys >= {"eval", "plan"} or keys >= {"epoch", "messages", "output"}

    def split(self, record: LogRecord) -> Iterable[Any]:
        if "eval" not in record.fields:
            return [record.data]
        if not record.fields.get("samples"):
            raise UnreadableRecordError("it is an eval log with no samples")
        return as_list(record.fields["samples"])

    def unwrap(self, record: LogRecord) -> LogRecord:
        sample = record.fields
        attachments = sample.get("attachments") or {}
        messages = _resolved(sample["messages"], attachments)
        events = list(_solver_model_events(sample))
        read_replies = {_reply_key(message) for message in messages if message["role"] == "assistant"}
        called = tools_called_inside(messages)
        read_ids = {message.get("id") for message in messages} - {None}
        for output in (*(event.get("output") for event in events), sample.get("output")):
            for choice in (output or {}).get("choices") or ():
                require_finished(choice)
                reply = _resolved(choice["message"], attachments)
                text, call_ids = _reply_key(reply)
                is_read = (text, call_ids) in read_replies or (reply.get("id") in read_ids and not call_ids)
                if ((text or call_ids) and not is_read) or not tools_called_inside(reply) <= called:
                    raise UnreadableRecordError(
                        "its events or output hold a reply that its messages lack, as a sub-agent's"
                    )
        for message in messages:
            if message["role"] == "tool" and not message.get("content") and message.get("error"):
                message["content"] = message["error"]["message"]  # The model is shown this as the result.
        tools = {tool["name"]: tool for event in events for tool in event.get("tools") or ()}
        data = {
            "id": sample.get("id"),
            "messages": messages,
            "tools": _resolved(list(tools.values()), attachments),
        }
        return replace(record, data=data)


def _solver_model_events(sample: Fields) -> Iterator[Fields]:
    """Yield the calls of a model up to the scorers, whose models only grade the sample."""
    for event in sample.get("events") or ():
        if event.get("type") in ("scorer", "scorers"):
            return
        if event.get("event") == "model":
            yield event
        else:  # Older logs keep the events of a tool or a subtask inside its own.
            yield from _solver_model_events(event)


def _reply_key(message: Fields) -> tuple[str, tuple[str, ...]]:
    """Return a reply's text and the ids of its calls."""
    texts = (
        block if isinstance(block, str) else block.get("text", "")
        for block in as_list(message.get("content"))
    )
    return "".join(texts).strip(), tuple(call.get("id") for call in message.get("tool_calls") or ())


def _resolved(value: Any, attachments: dict[str, str]) -> Any:
    """Return a copy of the value, with the content of each attachment in place of the reference to it."""
    if isinstance(value, dict):
        return {key: _resolved(item, attachments) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolved(item, attachments) for item in value]
    if isinstance(value, str) and value.startswith(_ATTACHMENT_PREFIXES):
        if (name := value.partition("://")[2]) not in attachments:
            raise UnreadableRecordError("it refers to an attachment that it lacks")
        return attachments[name]
    return value
