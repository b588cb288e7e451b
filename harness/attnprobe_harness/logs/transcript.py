"""Builds one conversation's messages in OpenAI's chat form, and pairs each tool result with its call."""

import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from attnprobe_harness.logs.conversation import Message, same_tool, tool_call
from attnprobe_harness.logs.message_list import ARGUMENT_KEYS
from attnprobe_harness.logs.records import (
    Fields,
    UnreadableRecordError,
    as_list,
    decode_json,
    normalize_keys,
    valid_unicode,
)

if TYPE_CHECKING:
    from attnprobe_harness.logs.formats.base import MessageReader

REASONING_BLOCK_TYPES = ("thinking", "redacted_thinking", "reasoning", "reasoning_text", "reasoning_content")
_MEDIA_BLOCK_TYPES = ("image", "image_url", "input_image", "document")
# In a reply, these hold neither words nor a call. Any other block might, as audio does.
_WORDLESS_BLOCK_TYPES = (
    *_MEDIA_BLOCK_TYPES,
    "container_upload",
    "compaction",
    "mcp_tool_listing",
    "step-start",
)
_CALL_METADATA_KEYS = (
    "extra_content",
    "provider_specific_fields",
    "cache_control",
    "caller",
    "extras",
    "view",
)


class Transcript:
    """Collects the messages of one conversation. The readers of the formats call its `add_` methods."""

    def __init__(self, readers: "Sequence[MessageReader]") -> None:
        self.messages: list[Message] = []
        self.refusals: set[str] = set()  # These are the texts of replies that the provider marks as refusals.
        self.skipped_parts: list[str] = []  # This has the type of each part that is not text.
        self._readers = readers
        self._calls: list[dict[str, Any]] = []
        self._unanswered_calls: list[dict[str, Any]] = []  # These are of the latest reply only.
        self._earlier_call_ids: set[str] = set()  # These are the earlier replies' unanswered calls.
        self._result_count = 0
        self._user_call_ids: list[str] = []  # These are the user's own calls that wait for a result.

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
        self._earlier_call_ids.update(call["id"] for call in self._unanswered_calls)
        self._unanswered_calls = []
        self._user_call_ids = []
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

    def skip_user_calls(self, calls: list[Any]) -> None:
        """Leave out calls that the user made, and later their results, since the assistant saw neither."""
        self._user_call_ids += [str(call.get("id")) for call in calls]
        self.skipped_parts += ["a call made by the user"] * len(calls)

    def add_beside_result(self, text: str) -> None:
        """Add text that came in one message with the last tool result. It starts no turn, so it joins that result."""
        result = self.messages[-1]
        if result["role"] == "tool":
            result["content"] = "\n\n".join(filter(None, (result["content"], text)))
        else:
            self.add_text("user", text)

    def add_result(self, content: Any, call_id: Any = None, tool_name: Any = None) -> None:
        """Add a tool's result. If no unanswered call has its id or its tool's name, it answers the oldest one."""
        if self._user_call_ids and (call_id is None or str(call_id) in self._user_call_ids):
            self._user_call_ids.remove(self._user_call_ids[0] if call_id is None else str(call_id))
            return
        self._result_count += 1
        if not self._was_called(call_id, tool_name):
            raise UnreadableRecordError("is the result of a tool call that the log lacks")
        message: Message = {"role": "tool", "content": self._result_text(content)}
        with_that_id = [call for call in self._unanswered_calls if call["id"] == str(call_id)]
        with_that_name = [call for call in self._unanswered_calls if call["function"]["name"] == tool_name]
        if not with_that_id and str(call_id) in self._earlier_call_ids:
            message["tool_call_id"] = str(call_id)
            self._earlier_call_ids.remove(str(call_id))
        elif candidates := with_that_id or with_that_name or self._unanswered_calls:
            answered = candidates[0]
            message["tool_call_id"] = answered["id"]
            self._unanswered_calls.remove(answered)
        if tool_name and isinstance(tool_name, str):
            message["name"] = valid_unicode(tool_name)
        self.messages.append(message)

    def text_of(self, blocks: list[Any], is_reply: bool = False) -> str:
        """Join the text of content blocks. Reasoning is left out, and any other block is counted as skipped.

        In a reply, a block that may hold words or a call raises UnreadableRecordError instead.
        """
        texts = []
        for block in blocks:
            if is_reply and isinstance(block, list):
                raise UnreadableRecordError("has a list among its content blocks")
            if not isinstance(block, dict):
                texts.append(str(block))
            elif block.get("type") in REASONING_BLOCK_TYPES or block.get("thought") is True:
                continue
            elif isinstance(text := block.get("text", block.get("refusal")), str):
                texts.append(text)
            elif is_reply and block["type"] not in _WORDLESS_BLOCK_TYPES:
                raise UnreadableRecordError(f"has a block of the unknown type {str(block['type'])[:30]!r}")
            else:
                self.skipped_parts.append(str(block["type"]))
        return valid_unicode("\n".join(texts))

    def _register_call(self, logged: dict[str, Any]) -> dict[str, Any]:
        """Return a logged call in the standard form, and note that it waits for a result."""
        name, arguments = name_and_arguments(logged)
        call_id = str(logged.get("call_id") or logged.get("id") or f"call{len(self._calls) + 1:05}")
        call = tool_call(valid_unicode(call_id), valid_unicode(name), arguments)
        call["function"]["arguments"] = valid_unicode(call["function"]["arguments"])
        if signature := _thought_signature(logged):
            call["extra_content"] = {"google": {"thought_signature": valid_unicode(signature)}}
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


def name_and_arguments(call: dict[str, Any]) -> tuple[str, Any]:
    """Return the tool's name and the arguments of a call in any API's form, or raise UnreadableRecordError."""
    if call.get("type") == "custom" and "custom" in call:
        function = {"name": call["custom"]["name"], "arguments": {"input": call["custom"]["input"]}}
    else:
        function = decode_json(call.get("function"))
    if not function or isinstance(function, str):  # inspect_ai has the tool's name under `function`.
        function = {"name": function or call.get("toolName"), **call}
    name = function["name"]
    if not name or not isinstance(name, str):
        raise UnreadableRecordError("has a tool call with no name")
    for key in ARGUMENT_KEYS:
        if key in function:
            return name, function[key]
    for key, value in (call | function).items():
        is_known = key in ("function", *_CALL_METADATA_KEYS)
        if not is_known and value and isinstance(decode_json(value), dict):
            raise UnreadableRecordError(f"has a tool call whose arguments may be under {key[:30]!r}")
    return name, ""


def _thought_signature(call: dict[str, Any]) -> str | None:
    """Return the signature that Gemini wants back with a call, as its own API or LiteLLM writes it."""
    holder = normalize_keys(call.get("extra_content")).get("google") or call.get("provider_specific_fields")
    signature = normalize_keys(holder).get("thought_signature")
    return signature if isinstance(signature, str) else None


def _is_text_or_media_block(block: Any) -> bool:
    block_type = str(block.get("type")) if isinstance(block, dict) else ""
    return (block_type.endswith("text") and "text" in block) or block_type in _MEDIA_BLOCK_TYPES
