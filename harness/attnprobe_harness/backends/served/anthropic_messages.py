"""Writes requests for Anthropic's Messages API, and reads its responses."""

import json
import re
from collections.abc import Collection
from typing import Any

import anthropic

from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.backends.served.provider import Completion, Provider, with_cache_mark
from attnprobe_harness.logs.conversation import NO_ARGUMENTS, Message

NO_TEXT = "(no text)"  # The API refuses an empty message.
CACHE_MARK = {"cache_control": {"type": "ephemeral"}}  # The server caches the prompt up to a block with this.


class AnthropicMessages(Provider):
    """The format of Anthropic's API, and of the servers that copy it."""

    sdk = anthropic
    client_class = anthropic.Anthropic
    hosted_url = "https://api.anthropic.com"
    url_ending = "/v1"
    chat_path = "/v1/messages"
    models_path = "/v1/models"
    optional = ("temperature", "top_p", "top_k", "min_p", "output_config")

    def key_header(self, key: str) -> dict[str, str]:
        return {"X-Api-Key": key}

    def body(self, request: Request, refused: Collection[str]) -> dict[str, Any]:
        entry = self._entry
        messages = request.prompt.messages
        if entry.cache_marks is not False:
            messages = with_cache_mark(request, CACHE_MARK, may_split=not self._exact)
        has_system = messages[0]["role"] == "system"
        body = {
            "model": entry.model,
            "system": messages[0]["content"] if has_system else None,
            "messages": _anthropic_messages(messages[1:] if has_system else messages),
            "tools": [_anthropic_tool(tool["function"]) for tool in request.prompt.tools or ()] or None,
            "max_tokens": request.max_tokens,
            "temperature": 0,
            **request.sampling.as_data(),
            "stop_sequences": list(request.stop) or None,
            "chat_template_kwargs": entry.chat_template_kwargs or None,
        }
        if request.schema is not None:
            schema = anthropic.transform_schema(request.schema)
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        return body

    @staticmethod
    def read(response: Any) -> Completion:
        blocks = response["content"] or []
        usage = response.get("usage") or {}
        texts = [block["text"] for block in blocks if block["type"] == "text"]
        thoughts = [block["thinking"] for block in blocks if block["type"] == "thinking"]
        calls = [(block.get("name"), block.get("input")) for block in blocks if block["type"] == "tool_use"]
        cached = usage.get("cache_read_input_tokens")
        written = usage.get("cache_creation_input_tokens")
        uncached = usage.get("input_tokens")  # This leaves out the other two.
        return Completion(
            text="".join(texts) if texts else None,
            finish_reason=response.get("stop_reason"),
            reasoning="\n".join(thoughts),
            prompt_tokens=None if uncached is None else uncached + (cached or 0) + (written or 0),
            cached_tokens=cached,
            written_tokens=written,
            completion_tokens=usage.get("output_tokens"),
            calls=tuple(calls),
        )


def _anthropic_tool(function: dict[str, Any]) -> dict[str, Any]:
    """Convert a tool's definition from OpenAI's format to Anthropic's."""
    described = {name: function[name] for name in ("name", "description") if function.get(name)}
    return {**described, "input_schema": function.get("parameters") or NO_ARGUMENTS}


def _anthropic_messages(messages: list[Message]) -> list[Message]:
    """Convert messages from OpenAI's format to Anthropic's.

    The API wants each call's id to be unique, and all the results of one reply's calls in one user message.
    """
    converted: list[Message] = []
    used_ids: set[str] = set()
    # For each id in the last reply's calls, this holds the unique ids of those that have no result yet.
    awaiting_result: dict[str, list[str]] = {}
    for index, message in enumerate(messages):
        content = message["content"]
        if message["role"] == "tool" and (ids := awaiting_result.get(message.get("tool_call_id", ""))):
            if messages[index - 1]["role"] != "tool" or isinstance(converted[-1]["content"], str):
                converted.append({"role": "user", "content": []})
            converted[-1]["content"].append(_tool_result(ids.pop(0), content))
        elif "tool_calls" in message:
            blocks = content if isinstance(content, list) else [{"type": "text", "text": content}]
            blocks = [block for block in blocks if block["text"].strip()]
            awaiting_result = {}
            for call in message["tool_calls"]:
                call_id = _unique_call_id(call["id"], used_ids)
                used_ids.add(call_id)
                awaiting_result.setdefault(call["id"], []).append(call_id)
                function = call["function"]
                arguments = json.loads(function["arguments"])
                blocks.append(
                    {"type": "tool_use", "id": call_id, "name": function["name"], "input": arguments}
                )
            converted.append({"role": "assistant", "content": blocks})
        else:
            role = "assistant" if message["role"] == "assistant" else "user"
            converted.append({"role": role, "content": content if str(content).strip() else NO_TEXT})
    return converted


def _unique_call_id(original: str, used_ids: Collection[str]) -> str:
    """Return a call's id in the characters that the API allows, with a suffix if it is taken."""
    call_id = re.sub(r"[^a-zA-Z0-9_-]", "_", original)
    return f"{call_id}_{len(used_ids)}" if call_id in used_ids else call_id


def _tool_result(call_id: str, content: Any) -> dict[str, Any]:
    """Return a tool's result as a content block. A cache mark goes on the block, and not on the text in it."""
    result = {"type": "tool_result", "tool_use_id": call_id}
    if isinstance(content, str):
        return {**result, "content": content}
    return {**result, "content": "".join(block["text"] for block in content), **CACHE_MARK}
