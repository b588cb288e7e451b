"""The log format of OpenAI's Responses API: {"instructions": ..., "input": [...], "output": [...]}."""

from typing import Any

from attnprobe_harness.logs.formats.base import LogRecord, MessageReader
from attnprobe_harness.logs.message_list import (
    as_messages,
    has_role_as_type,
    is_call_block,
    is_result_item,
    serialised_fields,
    starts_alike,
)
from attnprobe_harness.logs.records import Fields, UnreadableRecordError
from attnprobe_harness.logs.transcript import Transcript

# These items hold nothing that the model said or did.
_BOOKKEEPING_TYPES = (
    "mcp_list_tools",
    "mcp_approval_response",
    "additional_tools",
    "compaction",
    "compaction_trigger",
)
_CALL_TYPES = ("mcp_approval_request", "program")  # These are calls too, although their names do not say so.
_ARGUMENT_FIELDS = (
    "code",
    "queries",
    "operation",
    "actions",
)  # A provider's own tool has its arguments here.


class OpenAIResponsesReader(MessageReader):
    """Reads the items that have a type and no role: tool calls, their results, and reasoning.

    An item that has a role is written as in Chat Completions, and is read by that format's reader.
    """

    def recognises(self, record: LogRecord) -> bool:
        return bool(record.messages) and (record.message_list.key == "input" or super().recognises(record))

    def recognises_message(self, message: Fields) -> bool:
        has_role = (
            "role" in message or "from" in message or has_role_as_type(message) or serialised_fields(message)
        )
        return not has_role and isinstance(message.get("type"), str)

    def read_message(self, message: Fields, transcript: Transcript) -> None:
        item_type = message["type"]
        if is_call_block(message) or item_type in _CALL_TYPES:
            transcript.add_call(_as_call(message))
            if "output" in message:  # A provider's own tool has its result in the same item.
                transcript.add_result(message["output"])
        elif is_result_item(message):
            is_screenshot = item_type == "computer_call_output"
            output = [{"type": "image"}] if is_screenshot else message.get("output", message.get("result"))
            transcript.add_result(output, call_id=message.get("call_id"))
        elif item_type in _BOOKKEEPING_TYPES:
            transcript.skipped_parts.append(item_type)
        elif item_type != "reasoning":
            raise UnreadableRecordError(f"is an item of the unknown type {item_type[:30]!r}")

    def find_reply(self, response: Fields, request_messages: list[Any]) -> list[Any]:
        output = as_messages(response.get("output"))
        if not output:
            return []
        return output[len(request_messages) :] if starts_alike(request_messages, output) else output


def _as_call(item: Fields) -> dict[str, Any]:
    """Return a call item with a name and arguments. One such as web_search_call is named after its type."""
    call = {"name": item["type"].removesuffix("_call"), **item}
    if "name" not in item:
        arguments = item.get("action") or {key: item[key] for key in _ARGUMENT_FIELDS if item.get(key)}
        call.setdefault("arguments", arguments)
    if item["type"] == "custom_tool_call":
        call["arguments"] = {"input": item["input"]}
    return call
