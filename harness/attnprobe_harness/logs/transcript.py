"""Builds one conversation's messages in OpenAI's chat form, and pairs each tool result with its call."""

import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from attnprobe_harness.logs.conversation import Message, same_tool, tool_call
from attnprobe_harness.logs.records import Fields, UnreadableRecordError, as_list, valid_unicode

if TYPE_CHECKING:
    from attnprobe_harness.logs.formats.base import MessageReader

_ARGUMENT_KEYS = ("arguments", "input", "args", "parameters")
_REASONING_BLOCK_TYPES = ("thinking", "redacted_thinking", "reasoning")
_MEDIA_BLOCK_TYPES = ("image", "image_url", "input_image", "document")


class Transcript:
    """Collects the messages of one conversation. The readers of the formats call its `add_` methods."""

    def __init__(self, readers: "Sequence[MessageReader]", skipped_parts: list[str]) -> None:
        """Start an empty transcript. The type of each part that is not text is appended to `skipped_parts`."""
        self.messages: list[Message] = []
        self.refusals: set[str] = set()  # These are the texts of replies that the provider marks as refusals.
        self.skipped_parts = skipped_parts
        self._readers = readers
        self._calls: list[dict[str, Any]] = []
        self._unanswered_calls: list[dict[str, Any]] = []  # These are of the latest reply only.
        self._result_count = 0

    def read(self, message: Fields) -> None:
        """Add a logged message of any known format, through the first reader that recognises it."""
        for reader in self._readers:
            if reader.recognises_message(message):
                reader.read_message(message, self)
                return
        if "content" in message and isinstance(message.get("type"), list | dict):
            raise UnreadableRecordError("has a content or a tool call of no known form")
        raise UnreadableRecordError("has no role")

    def add_text(self, role: str, text: str) -> None:
        """Add a user's or a system message."""
        # Most records of a log repeat one system prompt, which is then held in memory once.
        self.messages.append({"role": role, "content": sys.intern(text) if role == "system" else text})

    def add_reply(self, text: str, calls: list[Any], reasoning: Any = None) -> None:
        """Add an assistant's message. Its `calls` may be in any API's form."""
        message: Message = {"role": "assistant", "content": text}
        self._unanswered_calls = []
        if calls:
            message["tool_calls"] = [self._register_call(call) for call in calls]
        if reasoning and isinstance(reasoning, str):
            message["reasoning_content"] = valid_unicode(reasoning)
        self.messages.append(message)

    def add_call(self, call: dict[str, Any]) -> None:
        """Add a tool call to the last message if that is the assistant's, and otherwise as a new reply."""
        if self.messages and self.messages[-1]["role"] == "assistant":
            self.messages[-1].setdefault("tool_calls", []).append(self._register_call(call))
        else:
            self.add_reply("", [call])

    def add_result(self, content: Any, call_id: Any = None, tool_name: Any = None) -> None:
        """Add a tool's result. If its id matches no unanswered call, it answers the oldest such call."""
        self._result_count += 1
        if not self._was_called(call_id, tool_name):
            raise UnreadableRecordError("is the result of a tool call that the log lacks")
        message: Message = {"role": "tool", "content": self._result_text(content)}
        with_that_id = [call for call in self._unanswered_calls if call["id"] == str(call_id)]
        if candidates := with_that_id or self._unanswered_calls:
            answered = candidates[0]
            message["tool_call_id"] = answered["id"]
            self._unanswered_calls.remove(answered)
        if tool_name and isinstance(tool_name, str):
            message["name"] = valid_unicode(tool_name)
        self.messages.append(message)

    def text_of(self, blocks: list[Any]) -> str:
        """Join the text of content blocks. Reasoning is left out, and any other block is counted as skipped."""
        texts = []
        for block in blocks:
            if not isinstance(block, dict):
                texts.append(str(block))
            elif block.get("type") in _REASONING_BLOCK_TYPES:
                continue
            elif isinstance(text := block.get("text", block.get("refusal")), str):
                texts.append(text)
            else:
                self.skipped_parts.append(str(block["type"]))
        return valid_unicode("\n".join(texts))

    def _register_call(self, logged: dict[str, Any]) -> dict[str, Any]:
        """Return a logged call in the standard form, and note that it waits for a result."""
        function = logged.get("function") or {"name": logged.get("toolName"), **logged}
        arguments = next((function[key] for key in _ARGUMENT_KEYS if key in function), "")
        name = function["name"]
        if not name or not isinstance(name, str):
            raise UnreadableRecordError("has a tool call with no name")
        call_id = str(logged.get("call_id") or logged.get("id") or f"call{len(self._calls) + 1:05}")
        call = tool_call(valid_unicode(call_id), valid_unicode(name), arguments)
        call["function"]["arguments"] = valid_unicode(call["function"]["arguments"])
        self._unanswered_calls.append(call)
        self._calls.append(call)
        return call

    def _was_called(self, call_id: Any, tool_name: Any) -> bool:
        """Return whether an earlier call can account for a result with this id and this tool name."""
        if any(call["id"] == str(call_id) for call in reversed(self._calls)):
            return True
        if self._result_count > len(self._calls):
            return False
        if not tool_name:
            return True
        called_names = (call["function"]["name"] for call in reversed(self._calls))
        return any(
            same_tool(str(tool_name), name) or same_tool(name, str(tool_name)) for name in called_names
        )

    def _result_text(self, content: Any) -> str:
        """Return a result as text. One that is neither text nor content blocks is written as JSON."""
        is_blocks = isinstance(content, list) and content and all(map(_is_text_or_media_block, content))
        if content is None or is_blocks or isinstance(content, str):
            return self.text_of(as_list(content))
        return valid_unicode(json.dumps(content, ensure_ascii=False))


def _is_text_or_media_block(block: Any) -> bool:
    block_type = str(block.get("type")) if isinstance(block, dict) else ""
    return (block_type.endswith("text") and "text" in block) or block_type in _MEDIA_BLOCK_TYPES
