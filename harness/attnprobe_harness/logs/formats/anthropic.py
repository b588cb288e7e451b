"""The log format of Anthropic's Messages API, in which tool calls and their results are content blocks."""

from typing import Any

from attnprobe_harness.logs.formats.base import MessageReader
from attnprobe_harness.logs.formats.openai_chat import add_assistant_message, calls_beside_content
from attnprobe_harness.logs.message_list import (
    content_of,
    has_tool_blocks,
    is_call_block,
    is_result_block,
    require_role,
)
from attnprobe_harness.logs.records import Fields, UnreadableRecordError, as_list, normalize_keys
from attnprobe_harness.logs.transcript import Transcript


class AnthropicReader(MessageReader):
    """Reads messages that hold `tool_use` or `tool_result` blocks, and a response that is itself a message.

    A message with no such block is written as in Chat Completions, and is read by that format's reader.
    """

    def recognises_message(self, message: Fields) -> bool:
        return bool(message.get("role")) and has_tool_blocks(message)

    def read_message(self, message: Fields, transcript: Transcript) -> None:
        role = require_role(message)
        calls, results, other_blocks = [], [], []
        for block in as_list(content_of(message)):
            if is_call_block(block):
                calls.append(block)
            elif is_result_block(block):
                results.append(block)
            else:
                other_blocks.append(block)

        if role == "assistant":
            add_assistant_message(message, other_blocks, calls, transcript)
        elif calls or calls_beside_content(message):
            raise UnreadableRecordError("has a tool call, and is not the assistant's")
        for result in results:
            call_id = result.get("tool_use_id") or result.get("tool_call_id")
            transcript.add_result(result.get("content", result.get("output")), call_id, result.get("name"))
        if role != "assistant" and (text := transcript.text_of(other_blocks)):
            transcript.add_beside_result(text)

    def find_reply(self, response: Fields, request_messages: list[Any]) -> list[Any]:
        for candidate in (response, normalize_keys(response.get("output"))):
            if candidate.get("role") == "assistant":
                return [candidate]
        return []
