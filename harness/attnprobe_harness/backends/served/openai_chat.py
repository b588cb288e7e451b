"""Writes requests for OpenAI's Chat Completions API, and reads its responses."""

from collections.abc import Collection
from typing import Any

import openai

from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.backends.served.provider import Completion, Provider, with_cache_mark
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.prompts.tokenizer import RawCall

CACHE_MARK = {"prompt_cache_breakpoint": {"mode": "explicit"}}


class OpenAIChat(Provider):
    """The format of OpenAI's API, and of the servers that copy it, such as vLLM and llama.cpp."""

    sdk = openai
    client_class = openai.OpenAI
    hosted_url = "https://api.openai.com/v1"
    chat_path = "/chat/completions"
    models_path = "/models"
    counts_in_tiktoken = True
    spoken_by_vllm = True

    def __init__(self, entry: ModelEntry, hosted: bool, exact: bool) -> None:
        super().__init__(entry, hosted, exact)
        # OpenAI's reasoning models refuse max_tokens, and some other servers ignore max_completion_tokens.
        self._limit_name = "max_completion_tokens" if hosted else "max_tokens"
        self._fallback_limit_name = "max_tokens" if hosted else "max_completion_tokens"
        self.optional = (
            "temperature",
            "top_p",
            "top_k",
            "min_p",
            "seed",
            "stop",
            "response_format",
            self._limit_name,
        )

    def key_header(self, key: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"}

    def body(self, request: Request, refused: Collection[str]) -> dict[str, Any]:
        entry = self._entry
        messages = request.prompt.messages
        if entry.cache_marks:
            messages = with_cache_mark(request, CACHE_MARK, may_split=not self._exact)
        limit_name = self._fallback_limit_name if self._limit_name in refused else self._limit_name
        body = {
            "model": entry.model,
            "messages": messages,
            "tools": request.prompt.tools or None,
            limit_name: request.max_tokens,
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
        choice = response["choices"][0]
        message = choice["message"]
        usage = response.get("usage") or {}
        cache_usage = usage.get("prompt_tokens_details") or {}
        text = message.get("content")
        refusal = message.get("refusal")
        if isinstance(text, list):
            refusal = refusal or "".join(part["refusal"] for part in text if part["type"] == "refusal")
            text = "".join(part["text"] for part in text if part["type"] == "text")
        return Completion(
            text=refusal if refusal and not text else text,
            finish_reason=choice.get("finish_reason"),
            reasoning=message.get("reasoning_content") or message.get("reasoning"),
            prompt_tokens=usage.get("prompt_tokens"),
            cached_tokens=cache_usage.get("cached_tokens"),
            written_tokens=cache_usage.get("cache_write_tokens"),
            completion_tokens=usage.get("completion_tokens"),
            prompt_token_ids=response.get("prompt_token_ids"),
            token_ids=choice.get("token_ids"),
            calls=_tool_calls(message),
            refused=bool(refusal),
        )


def _tool_calls(message: dict[str, Any]) -> tuple[RawCall, ...]:
    """Return a message's calls of functions and of custom tools, and any in the older `function_call` field."""
    calls = [
        call.get(call.get("type") or "function") or call.get("function") or {}
        for call in message.get("tool_calls") or ()
    ]
    if message.get("function_call"):
        calls.append(message["function_call"])
    return tuple(map(_name_and_arguments, calls))


def _name_and_arguments(call: dict[str, Any]) -> RawCall:
    # A custom tool takes free text as `input`, which is treated as its one argument.
    arguments = {"input": call["input"]} if "input" in call else call.get("arguments")
    return call.get("name"), arguments


def _without_lengths(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the schema without maxLength, which not every OpenAI model accepts in a strict schema."""
    properties = {
        name: {key: value for key, value in field.items() if key != "maxLength"}
        for name, field in schema["properties"].items()
    }
    return {**schema, "properties": properties}
