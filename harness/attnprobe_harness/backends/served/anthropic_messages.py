"""Anthropic's Messages API."""

import json
import re
from collections.abc import Collection
from typing import Any

import anthropic

from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.backends.served.provider import Completion, Provider, with_cache_mark
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.logs.tools import NO_ARGUMENTS

NO_TEXT = "(no text)"  # the API refuses an empty message
CACHE_MARK = {"cache_control": {"type": "ephemeral"}}


class AnthropicMessages(Provider):
    sdk, client_class = anthropic, anthropic.Anthropic
    hosted_url, url_ending = "https://api.anthropic.com", "/v1"
    chat_path, models_path = "/v1/messages", "/v1/models"
    optional = ("temperature", "top_p", "top_k", "min_p", "output_config")

    def key_header(self, key: str) -> dict[str, str]:
        return {"X-Api-Key": key}

    def body(self, request: Request, refused: Collection[str]) -> dict[str, Any]:
        entry, messages = self._entry, request.prompt.messages
        if entry.cache_marks is not False:
            messages = with_cache_mark(request, CACHE_MARK, may_split=not self._exact)
        body = {
            "model": entry.model,
            "system": messages[0]["content"] if messages[0]["role"] == "system" else None,
            "messages": _converted(messages[1:] if messages[0]["role"] == "system" else messages),
            "tools": [_tool(tool["function"]) for tool in request.prompt.tools or ()] or None,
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
        blocks, usage = response["content"] or [], response.get("usage") or {}
        texts = [block["text"] for block in blocks if block["type"] == "text"]
        thoughts = [block["thinking"] for block in blocks if block["type"] == "thinking"]
        cached, written = usage.get("cache_read_input_tokens"), usage.get("cache_creation_input_tokens")
        fresh = usage.get("input_tokens")  # leaves out the other two
        return Completion(
            "".join(texts) if texts else None,
            response.get("stop_reason"),
            "\n".join(thoughts),
            None if fresh is None else fresh + (cached or 0) + (written or 0),
            cached,
            written,
            usage.get("output_tokens"),
            calls=tuple(
                (block.get("name"), block.get("input")) for block in blocks if block["type"] == "tool_use"
            ),
        )


def _tool(function: dict[str, Any]) -> dict[str, Any]:
    described = {name: function[name] for name in ("name", "description") if function.get(name)}
    return {**described, "input_schema": function.get("parameters") or NO_ARGUMENTS}


def _converted(messages: list[Message]) -> list[Message]:
    """The API wants each call's id unique, and all the results of one reply's calls in one message."""
    converted: list[Message] = []
    used: set[str] = set()
    waiting: dict[str, list[str]] = {}
    for at, message in enumerate(messages):
        content = message["content"]
        if message["role"] == "tool" and (ids := waiting.get(message.get("tool_call_id", ""))):
            if messages[at - 1]["role"] != "tool" or isinstance(converted[-1]["content"], str):
                converted.append({"role": "user", "content": []})
            converted[-1]["content"].append(_result(ids.pop(0), content))
        elif "tool_calls" in message:
            blocks = content if isinstance(content, list) else [{"type": "text", "text": content}]
            blocks, waiting = [block for block in blocks if block["text"].strip()], {}
            for call in message["tool_calls"]:
                call_id, function = re.sub(r"[^a-zA-Z0-9_-]", "_", call["id"]), call["function"]
                used.add(call_id := f"{call_id}_{len(used)}" if call_id in used else call_id)
                waiting.setdefault(call["id"], []).append(call_id)
                arguments = json.loads(function["arguments"])
                blocks.append(
                    {"type": "tool_use", "id": call_id, "name": function["name"], "input": arguments}
                )
            converted.append({"role": "assistant", "content": blocks})
        else:
            role = "assistant" if message["role"] == "assistant" else "user"
            converted.append({"role": role, "content": content if str(content).strip() else NO_TEXT})
    return converted


def _result(call_id: str, content: Any) -> dict[str, Any]:
    """A cache mark goes on the result, and not on the text inside it."""
    result = {"type": "tool_result", "tool_use_id": call_id}
    if isinstance(content, str):
        return {**result, "content": content}
    return {**result, "content": "".join(block["text"] for block in content), **CACHE_MARK}
