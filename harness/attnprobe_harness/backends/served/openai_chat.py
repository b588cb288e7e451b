"""Writes requests for OpenAI's Chat Completions API, and reads its responses."""

from collections.abc import Collection
from typing import Any

from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.backends.served.openai_api import OpenAIApi
from attnprobe_harness.backends.served.provider import CONTINUE_LAST_MESSAGE, Completion
from attnprobe_harness.backends.served.requirements import Requirement
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.prompts.reasoning_state import (
    REASONING_STATE,
    ReasoningState,
    reasoning_state_of,
    without_state,
)
from attnprobe_harness.prompts.tokenizer import RawCall

# These stand in where a reply has none of its own, as when another model wrote it. The first is Google's own.
NO_SIGNATURE = "skip_thought_signature_validator"
NO_REASONING = " "


class OpenAIChat(OpenAIApi):
    """The format of OpenAI's API, and of the servers that copy it, such as vLLM and llama.cpp."""

    chat_path = "/chat/completions"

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

    @property
    def may_prefill(self) -> bool:
        return (
            self._exact
        )  # OpenAI's own API cannot, and only an exact token count shows whether another does.

    def body(
        self, request: Request, refused: Collection[str], required: Collection[Requirement]
    ) -> dict[str, Any]:
        entry = self._entry
        messages = self._messages(request, required)
        uses_tools = request.prompt.tools or any("tool_calls" in message for message in messages)
        if "reasoning_content" in required and uses_tools:
            messages = [_with_reasoning_content(message) for message in messages]
        # A server that signs its replies wants the signatures back, also where it would not refuse to go without.
        is_signing = any(state.get("is_own") for state in request.prompt.reasoning_states.values())
        if is_signing or "thought_signatures" in required:
            messages = [_with_signatures(message) for message in messages]
        limit_name = self._fallback_limit_name if self._limit_name in refused else self._limit_name
        body = {
            "model": entry.model,
            "messages": [without_state(message) for message in messages],
            "tools": request.prompt.tools or None,
            limit_name: request.max_tokens,
            "temperature": 0,
            **request.sampling.as_data(),
            "seed": request.seed,
            "stop": list(request.stop) or None,
            "chat_template_kwargs": entry.chat_template_kwargs or None,
        }
        if request.prompt.prefill:
            body |= CONTINUE_LAST_MESSAGE
        if request.schema is not None:
            described = self._described_schema(request.schema)
            body["response_format"] = {"type": "json_schema", "json_schema": described}
        return body

    @staticmethod
    def read(response: Any) -> Completion:
        choice = response["choices"][0]
        # Gemini leaves the message out where its filter has stopped the reply.
        message = choice["message"] if "message" in choice or not choice["finish_reason"] else {}
        usage = response.get("usage") or {}
        cache_usage = usage.get("prompt_tokens_details") or {}
        text = message.get("content")
        refusal = message.get("refusal")
        if isinstance(text, list):
            refusal = refusal or "".join(part["refusal"] for part in text if part["type"] == "refusal")
            text = "".join(part["text"] for part in text if part["type"] == "text")
        state = reasoning_state_of(message)
        if "signature" in state or "call_signatures" in state:
            state["is_own"] = True
        return Completion(
            text=refusal if refusal and not text else text,
            finish_reason=choice.get("finish_reason"),
            reasoning=message.get("reasoning_content") or message.get("reasoning"),
            prompt_tokens=usage.get("prompt_tokens"),
            cached_tokens=cache_usage.get("cached_tokens"),
            written_tokens=cache_usage.get("cache_write_tokens"),
            completion_tokens=usage.get("completion_tokens"),
            total_tokens=usage.get("total_tokens"),
            prompt_token_ids=response.get("prompt_token_ids"),
            token_ids=choice.get("token_ids"),
            calls=_tool_calls(message),
            refused=bool(refusal),
            reasoning_state=state,
        )


def _with_reasoning_content(message: Message) -> Message:
    if message["role"] != "assistant":
        return message
    reasoning = message.get(REASONING_STATE, {}).get("reasoning_content", NO_REASONING)
    return {**message, "reasoning_content": reasoning}


def _with_signatures(message: Message) -> Message:
    """Return the message with its thought signatures. Of parallel calls, Gemini signs and checks only the first."""
    state: ReasoningState = message.get(REASONING_STATE, {})
    signed = _signed(message, state.get("signature"))
    if "tool_calls" not in message:
        return signed
    signatures = dict(enumerate(state.get("call_signatures", ())))
    signatures[0] = signatures.get(0) or NO_SIGNATURE
    calls = [_signed(call, signatures.get(index)) for index, call in enumerate(message["tool_calls"])]
    return {**signed, "tool_calls": calls}


def _signed(part: dict[str, Any], signature: str | None) -> dict[str, Any]:
    return {**part, "extra_content": {"google": {"thought_signature": signature}}} if signature else part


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
