"""Reads a chat file: a list of messages, or a request that holds one, in OpenAI's or Anthropic's form."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attnprobe_harness.errors import InputError
from attnprobe_harness.schema.base import MAX_CHARACTERS, canonical_key, read_text, suggestion

ROLES = ("system", "user", "assistant", "tool")
OTHER_NAMES = {"developer": "system", "human": "user"}
EXAMPLE = '[{"role": "user", "content": "Hello"}]'


@dataclass(frozen=True, slots=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[Any] | None  # a template writes them into the prompt
    variables: Any  # a request's chat_template_kwargs


def load_chat(path: Path) -> Chat:
    data = _parse(path)
    request = _tidy_keys(data) if isinstance(data, dict) else {"messages": data}
    messages = [request] if "role" in request else request.get("messages")
    if not isinstance(messages, list) or not messages:
        raise InputError(f"{path} holds no messages. Write a list such as {EXAMPLE}.")
    read = [_message(message, f"{path}, message {number}") for number, message in enumerate(messages, 1)]
    if request.get("system"):
        read.insert(0, _message({"role": "system", "content": request["system"]}, f"{path}, system"))
    return Chat(read, request.get("tools") or None, request.get("chat_template_kwargs"))


def _parse(path: Path) -> Any:
    text = read_text(path)
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path} is over the limit of {MAX_CHARACTERS:,} characters. Shorten the chat.")
    try:
        # strict=False lets a text keep the line breaks that it was typed with.
        try:
            data = json.loads(text, strict=False)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
            data = [json.loads(line) for line in text.split("\n") if line.strip()]
        json.dumps(data, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Write {EXAMPLE}."
        ) from None
    except (RecursionError, UnicodeEncodeError):
        raise InputError(f"{path} is nested too deeply, or holds half of a \\u surrogate pair.") from None
    return data


def _tidy_keys(data: dict[str, Any]) -> dict[str, Any]:
    return {canonical_key(key): value for key, value in data.items()}


def _message(data: Any, where: str) -> dict[str, Any]:
    message = _tidy_keys(data) if isinstance(data, dict) else {}
    if "role" not in message or not ("content" in message or message.get("tool_calls")):
        raise InputError(f"{where} needs a role and a content, as in {EXAMPLE}. The file holds one chat.")
    role = str(message["role"]).strip().lower()
    role = OTHER_NAMES.get(role, role)
    if role not in ROLES:
        raise InputError(f"{where} has the role {role!r}. {suggestion(role, ROLES)}")
    read = {**message, "role": role, "content": _text(message.get("content"), where)}
    calls = read.pop("tool_calls", None)
    return {**read, "tool_calls": _tool_calls(calls, where)} if calls else read


def _text(content: Any, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    try:
        return "\n".join(block["text"] for block in content)
    except (TypeError, KeyError):
        raise InputError(f"{where} has a content that is not text. Keep only text, and tool_calls.") from None


def _tool_calls(calls: Any, where: str) -> list[dict[str, Any]]:
    def as_text(arguments: Any) -> str:
        return json.dumps(
            json.loads(arguments) if isinstance(arguments, str) else arguments, ensure_ascii=False
        )

    try:
        return [
            {**call, "function": {**call["function"], "arguments": as_text(call["function"]["arguments"])}}
            for call in calls
        ]
    except (TypeError, KeyError, ValueError):
        raise InputError(f"{where} has tool_calls without a function and its arguments in JSON.") from None
