"""The log format of OpenAI's Responses API: {"instructions": ..., "input": [...], "output": [...]}."""

from typing import Any

from attnprobe_harness.logs.formats.base import LogRecord, MessageReader
from attnprobe_harness.logs.message_list import (
    RESULT_ITEM_TYPES,
    as_messages,
    has_role_as_type,
    is_call_block,
)
from attnprobe_harness.logs.records import Fields
from attnprobe_harness.logs.transcript import Transcript


class OpenAIResponsesReader(MessageReader):
    """Reads the items that have a type and no role: tool calls, their results, and reasoning.

    An item that has a role is written as in Chat Completions, and is read by that format's reader.
    """

    def recognises(self, record: LogRecord) -> bool:
        return bool(record.messages) and (record.message_list.key == "input" or super().recognises(record))

    def recognises_message(self, message: Fields) -> bool:
        has_role = "role" in message or "from" in message or has_role_as_type(message)
        return not has_role and isinstance(message.get("type"), str)

    def read_message(self, message: Fields, transcript: Transcript) -> None:
        item_type = message["type"]
        if is_call_block(message):
            transcript.add_call(_as_call(message))
            if "output" in message:  # A provider's own tool has its result in the same item.
                transcript.add_result(message["output"])
        elif item_type in RESULT_ITEM_TYPES:
            transcript.add_result(message["output"], call_id=message.get("call_id"))
        elif item_type != "reasoning":
            transcript.skipped_parts.append(item_type)

    def find_reply(self, response: Fields, request_messages: list[Any]) -> list[Any]:
        output = as_messages(response.get("output"))
        # With `key: output` in the suite, that list has been read already.
        return output if output and output is not request_messages else []


def _as_call(item: Fields) -> dict[str, Any]:
    """Return a call item with a name and arguments. One such as web_search_call is named after its type."""
    call = {"name": item["type"].removesuffix("_call"), "arguments": item.get("action", ""), **item}
    if item["type"] == "custom_tool_call":
        call["arguments"] = {"input": item["input"]}
    return call
