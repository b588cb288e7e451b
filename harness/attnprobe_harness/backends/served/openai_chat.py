"""OpenAI's Chat Completions, and the servers that copy it."""

from collections.abc import Collection
from typing import Any

import openai

from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.backends.served.provider import Completion, Provider, with_cache_mark
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.prompts.tokenizer import RawCall

CACHE_MARK = {"prompt_cache_breakpoint": {"mode": "explicit"}}


class OpenAIChat(Provider):
    sdk, client_class = openai, openai.OpenAI
    hosted_url, chat_path, models_path = "https://api.openai.com/v1", "/chat/completions", "/models"
    counts_in_tiktoken = spoken_by_vllm = True

    def __init__(self, entry: ModelEntry, hosted: bool, exact: bool) -> None:
        super().__init__(entry, hosted, exact)
        # OpenAI's reasoning models refuse the old name, and some other servers ignore the new one.
        self._cap, self._other_cap = ("max_completion_tokens", "max_tokens")[:: 1 if hosted else -1]
        self.optional = (
            "temperature",
            "top_p",
            "top_k",
            "min_p",
            "seed",
            "stop",
            "response_format",
            self._cap,
        )

    def key_header(self, key: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"}

    def body(self, request: Request, refused: Collection[str]) -> dict[str, Any]:
        entry, messages = self._entry, request.prompt.messages
        if entry.cache_marks:
            messages = with_cache_mark(request, CACHE_MARK, may_split=not self._exact)
        body = {
            "model": entry.model,
            "messages": messages,
            "tools": request.prompt.tools or None,
            self._other_cap if self._cap in refused else self._cap: request.max_tokens,
            "temperature": 0,
            **request.sampling.as_data(),
            "seed": request.seed,
            "stop": list(request.stop) or None,
            "chat_template_kwargs": entry.chat_template_kwargs or None,
        }
        if request.schema is not None:
            schema = _without_lengths(request.schema) if self._hosted else request.schema
            described = {"name": "verdict", "strict": True, "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": described}
        return body

    @staticmethod
    def read(response: Any) -> Completion:
        choice, usage = response["choices"][0], response.get("usage") or {}
        message, cache = choice["message"], usage.get("prompt_tokens_details") or {}
        text, reasoning = message.get("content"), message.get("reasoning_content") or message.get("reasoning")
        refusal = message.get("refusal")
        if isinstance(text, list):
            refusal = refusal or "".join(part["refusal"] for part in text if part["type"] == "refusal")
            text = "".join(part["text"] for part in text if part["type"] == "text")
        calls = [
            call.get(call.get("type") or "function") or call.get("function")
            for call in message.get("tool_calls") or ()
        ]
        return Completion(
            refusal if refusal and not text else text,
            choice.get("finish_reason"),
            reasoning,
            usage.get("prompt_tokens"),
            cache.get("cached_tokens"),
            cache.get("cache_write_tokens"),
            usage.get("completion_tokens"),
            response.get("prompt_token_ids"),
            choice.get("token_ids"),
            tuple(_raw_call(call or {}) for call in (*calls, *filter(None, [message.get("function_call")]))),
            refused=bool(refusal),
        )


def _raw_call(call: dict[str, Any]) -> RawCall:
    return call.get("name"), {"input": call["input"]} if "input" in call else call.get("arguments")


def _without_lengths(schema: dict[str, Any]) -> dict[str, Any]:
    """Not every OpenAI model accepts maxLength in a strict schema."""
    properties = {
        name: {key: value for key, value in field.items() if key != "maxLength"}
        for name, field in schema["properties"].items()
    }
    return {**schema, "properties": properties}
