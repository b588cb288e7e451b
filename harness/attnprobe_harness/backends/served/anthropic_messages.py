"""Anthropic's Messages API."""

import json
from collections.abc import Collection
from typing import Any

import anthropic

from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.backends.served.dialect import Completion, Dialect, with_cache_mark
from attnprobe_harness.prompts.tokenizer import Message

CACHE_MARK = {"cache_control": {"type": "ephemeral"}}


class AnthropicMessages(Dialect):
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
            "messages": [_converted(message) for message in messages if message["role"] != "system"],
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
            tools_called=tuple(str(block.get("name")) for block in blocks if block["type"] == "tool_use"),
        )


def _converted(message: Message) -> Message:
    if message["role"] == "tool":
        result = {
            "type": "tool_result",
            "tool_use_id": message["tool_call_id"],
            "content": message["content"],
        }
        return {"role": "user", "content": [result]}
    if "tool_calls" not in message:
        return message
    uses = [
        {
            "type": "tool_use",
            "id": call["id"],
            "name": call["function"]["name"],
            "input": json.loads(call["function"]["arguments"]),
        }
        for call in message["tool_calls"]
    ]
    return {"role": "assistant", "content": uses}
