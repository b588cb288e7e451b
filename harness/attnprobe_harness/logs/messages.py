"""Turns the messages of OpenAI's two APIs, of Anthropic's and of ShareGPT into one form."""

import json
import re
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from attnprobe_harness.logs.conversation import Message, same_tool, tool_call
from attnprobe_harness.parsing.base import canonical_key, suggestion

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "customer"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "ai", "bot", "model", "agent"], "assistant"),
    **dict.fromkeys(
        ["tool", "function", "observation", "ipython", "function_response", "tool_response"], "tool"
    ),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
}
RESULT_ITEMS = ("function_call_output", "custom_tool_call_output")
# A provider's own tools have types of their own, such as mcp_call, web_search_call and server_tool_use.
_CALL_TYPE, _RESULT_TYPE = re.compile(r"[a-z_-]*(call|tool_use)"), re.compile(r"[a-z_]*tool_result")
CALL_KEYS = ("tool_calls", "toolcalls", "function_call", "toolinvocations", "invalid_tool_calls")
_NOT_TEXT = (_CALL_TYPE, _RESULT_TYPE, re.compile("thinking|redacted_thinking|reasoning"))

_key = lru_cache(maxsize=1000)(canonical_key)


class MalformedError(ValueError):
    """Of one record. It never quotes a message, since a report may show it."""


def tidy_keys(data: Any) -> dict[str, Any]:
    return {_key(key): value for key, value in data.items()} if isinstance(data, dict) else {}


def is_message(data: Any) -> bool:
    keys = tidy_keys(data)
    if "role" in keys or _is(_CALL_TYPE, keys) or keys.get("type") in (*RESULT_ITEMS, "reasoning"):
        return not any(name in keys for name in ("messages", "conversations"))
    return ("from" in keys and "value" in keys) or (str(keys.get("type")) in ROLES and "content" in keys)


class Transcript:
    """Takes one conversation's messages in order. `skip` is told the kind of each part that is not text."""

    def __init__(self, skip: Callable[[str], None]) -> None:
        self.messages: list[Message] = []
        self._skip = skip
        self._unanswered: list[dict[str, Any]] = []
        self._called: list[dict[str, Any]] = []
        self._taken = self._calls = self._results = 0
        self.refusals: set[str] = set()

    def add(self, data: Any) -> None:
        self._taken += 1
        try:
            self._add(tidy_keys(data))
        except MalformedError as error:
            raise MalformedError(f"message {self._taken} {error}") from None
        except (TypeError, KeyError, AttributeError, ValueError, RecursionError):
            raise MalformedError(
                f"message {self._taken} has a content or a tool call of no known form"
            ) from None

    def _add(self, item: dict[str, Any]) -> None:
        if (
            "role" not in item
            and "from" not in item
            and not ("content" in item and item.get("type") in ROLES)
        ):
            self._add_item(item)
            return
        written = _key(str(item.get("role") or item.get("from") or item.get("type")))
        if (role := ROLES.get(written)) is None:
            known = suggestion(written, ("system", "user", "assistant", "tool"))
            raise MalformedError(f"has the role {written[:20]!r}. {known.removesuffix('.')}")
        if not item.keys() & {"content", "value", "text", "refusal", *CALL_KEYS}:
            raise MalformedError("has no content")
        content = next((item[key] for key in ("content", "value", "text", "refusal") if item.get(key)), "")
        if role == "tool":
            self._result(item.get("tool_call_id"), content, item.get("name"))
        elif role == "call":
            self._reply("", _listed(json.loads(content) if isinstance(content, str) else content))
        else:
            self._message(role, content, item)

    def _add_item(self, item: dict[str, Any]) -> None:
        """Of the Responses API, which lists one reply's text and calls apart."""
        kind, last = item.get("type"), self.messages[-1] if self.messages else {}
        if _is(_CALL_TYPE, item):
            call = {"name": str(kind).removesuffix("_call"), "arguments": item.get("action", ""), **item}
            call |= {"arguments": {"input": item["input"]}} if kind == "custom_tool_call" else {}
            if last.get("role") == "assistant":
                last.setdefault("tool_calls", []).append(self._call(call))
            else:
                self._reply("", [call])
            if "output" in item:
                self._result(None, item["output"])
        elif kind in RESULT_ITEMS:
            self._result(item.get("call_id"), item["output"])
        elif not isinstance(kind, str):
            raise MalformedError("has no role")
        elif kind != "reasoning":
            self._skip(kind)

    def _message(self, role: str, content: Any, item: dict[str, Any]) -> None:
        blocks = _listed(content)
        calls, results = (
            [block for block in blocks if _is(kind, block)] for kind in (_CALL_TYPE, _RESULT_TYPE)
        )
        text = self._text([block for block in blocks if not any(_is(kind, block) for kind in _NOT_TEXT)])
        if role == "assistant":
            self._reply(text, calls or _calls_beside(item), item.get("reasoning_content"))
            if item.get("refusal") or any(tidy_keys(block).get("type") == "refusal" for block in blocks):
                self.refusals.add(text)
        for block in results:
            self._result(block.get("tool_use_id"), block.get("content"))
        if role != "assistant" and (text or not results):  # tool results alone start no turn
            self.messages.append({"role": role, "content": sys.intern(text) if role == "system" else text})

    def _reply(self, text: str, calls: list[Any], reasoning: Any = None) -> None:
        message: Message = {"role": "assistant", "content": text}
        self._unanswered = []
        if calls:
            message["tool_calls"] = [self._call(call) for call in calls]
        if reasoning and isinstance(reasoning, str):
            message["reasoning_content"] = _storable(reasoning)
        self.messages.append(message)

    def _call(self, data: dict[str, Any]) -> dict[str, Any]:
        self._calls += 1
        called = data.get("function") or {"name": data.get("toolName"), **data}
        arguments = next(
            (called[key] for key in ("arguments", "input", "args", "parameters") if key in called), ""
        )
        if not called["name"] or not isinstance(called["name"], str):
            raise MalformedError("has a tool call with no name")
        call_id = str(data.get("call_id") or data.get("id") or f"call{self._calls:05}")
        call = tool_call(_storable(call_id), _storable(called["name"]), arguments)
        call["function"]["arguments"] = _storable(call["function"]["arguments"])
        self._unanswered.append(call)
        self._called.append(call)
        return call

    def _result(self, call_id: Any, content: Any, name: Any = None) -> None:
        """One that names no call answers the oldest that is waiting."""
        self._results += 1
        if not self._was_called(call_id, name):
            raise MalformedError("is the result of a tool call that the log lacks")
        is_parts = isinstance(content, list) and content and all(map(_is_part, content))
        if content is None or is_parts or isinstance(content, str):
            text = self._text(_listed(content))
        else:
            text = _storable(json.dumps(content, ensure_ascii=False))
        message: Message = {"role": "tool", "content": text}
        waiting = [call for call in self._unanswered if call["id"] == str(call_id)] or self._unanswered
        if waiting:
            message["tool_call_id"] = waiting[0]["id"]
            self._unanswered.remove(waiting[0])
        if name and isinstance(name, str):
            message["name"] = _storable(name)
        self.messages.append(message)

    def _was_called(self, call_id: Any, name: Any) -> bool:
        if any(call["id"] == str(call_id) for call in reversed(self._called)):
            return True
        names = (call["function"]["name"] for call in reversed(self._called))
        is_named = not name or any(same_tool(str(name), own) or same_tool(own, str(name)) for own in names)
        return is_named and self._results <= self._calls

    def _text(self, blocks: list[Any]) -> str:
        texts = []
        for block in blocks:
            text = block.get("text", block.get("refusal")) if isinstance(block, dict) else str(block)
            if isinstance(text, str):
                texts.append(text)
            else:
                self._skip(block["type"])
        return _storable("\n".join(texts))


def _is(kind: re.Pattern[str], block: Any) -> bool:
    return isinstance(block, dict) and bool(kind.fullmatch(str(block.get("type"))))


def _calls_beside(item: dict[str, Any]) -> list[Any]:
    """LangChain may keep them a level down, or in both places."""
    for holder in (item, tidy_keys(item.get("additional_kwargs"))):
        if calls := [call for key in CALL_KEYS for call in _listed(holder.get(key))]:
            return calls
    return []


def _is_part(block: Any) -> bool:
    kind = str(block.get("type")) if isinstance(block, dict) else ""
    return (kind.endswith("text") and "text" in block) or kind in (
        "image",
        "image_url",
        "input_image",
        "document",
    )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _storable(text: str) -> str:
    """JSON can spell half a surrogate pair, which no file can hold."""
    return text if text.isascii() else text.encode(errors="replace").decode()
