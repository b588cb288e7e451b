"""Makes a logged conversation one that a chat template can take, changing no more than it must."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import Message, parse_arguments
from attnprobe_harness.prompts.tokenizer import Tokenizer

_THINK = re.compile(r"(</?think>)")


def defused(tokenizer: Tokenizer, value: Any) -> Any:
    """Every text within JSON data."""
    if isinstance(value, dict):
        return {tokenizer.escape_special_tokens(key): defused(tokenizer, item) for key, item in value.items()}
    if isinstance(value, list):
        return [defused(tokenizer, item) for item in value]
    return tokenizer.escape_special_tokens(value) if isinstance(value, str) else value


def as_text(tokenizer: Tokenizer, message: Message) -> Message:
    """With nothing in it that reads as a control token. A reply keeps its <think>, which templates look for."""
    safe = defused(tokenizer, message)
    if message["role"] == "assistant" and "think>" in message["content"]:
        pieces = _THINK.split(message["content"])
        pieces[::2] = map(tokenizer.escape_special_tokens, pieces[::2])
        safe["content"] = "".join(pieces)
    for call in safe.get("tool_calls", ()):
        if parse_arguments(written := call["function"]["arguments"]) is None:  # templates take only an object
            call["function"]["arguments"] = json.dumps({"unparsed": written}, ensure_ascii=False)
    if not tokenizer.exact:  # a hosted API refuses a key that it does not know
        safe.pop("reasoning_content", None)
    return safe


def for_template(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[Message]:
    """`messages` are those after the system prompt."""
    if not any(message["role"] in ("tool", "system") or "tool_calls" in message for message in messages):
        return list(messages)
    traits = tokenizer.traits
    if traits.tool_results and any(message["role"] == "tool" for message in messages):
        raise InputError(
            f"The conversation holds tool results, and the chat template of {tokenizer.name} has no role for them "
            f"({traits.tool_results}). Use a model that takes tools, or set chat_template: to a file that does."
        )
    fitted = list(messages)
    if not traits.later_system:
        fitted = [
            {**message, "role": "user"} if message["role"] == "system" else message for message in fitted
        ]
    if not traits.parallel_calls:
        fitted = list(_one_call_at_a_time(fitted))
    return fitted if traits.any_call_id else list(_with_short_ids(fitted))


def _one_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    """Each later call of a reply becomes a reply of its own, just before its result."""
    later: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "tool":
            if due := [call for call in later if call["id"] == message.get("tool_call_id")]:
                later.remove(due[0])
                yield {"role": "assistant", "content": "", "tool_calls": due[:1]}
            yield message
        else:
            calls = message.get("tool_calls", [])
            later = calls[1:]
            yield {**message, "tool_calls": calls[:1]} if later else message


def _with_short_ids(messages: list[Message]) -> Iterator[Message]:
    ids: dict[str | None, str] = {}

    def short(call_id: str | None) -> str:
        return ids.setdefault(call_id, f"call{len(ids) + 1:05}")

    for message in messages:
        if message["role"] == "tool":
            yield {**message, "tool_call_id": short(message.get("tool_call_id"))}
        elif "tool_calls" in message:
            yield {
                **message,
                "tool_calls": [{**call, "id": short(call["id"])} for call in message["tool_calls"]],
            }
        else:
            yield message
