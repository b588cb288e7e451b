"""Reads and edits the messages and responses of OpenAI's and Anthropic's SDKs, as dicts or as the SDKs' objects."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from io import IOBase
from typing import Any

from pydantic import BaseModel

from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.logs.formats import LOG_READERS
from attnprobe_harness.logs.formats.base import MessageReader
from attnprobe_harness.logs.reading import SHAPE_ERRORS
from attnprobe_harness.logs.records import normalize_keys
from attnprobe_harness.logs.transcript import Transcript

SYSTEM_ROLES = ("system", "developer")


def as_data(value: Any) -> Any:
    """Return a copy as plain dicts and lists, in which an SDK's object has only the fields that are set.

    Anything else stays the object that it is, such as a file that the SDK will read.
    """
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True, exclude_none=True, warnings=False)
    if isinstance(value, Mapping):
        return {key: as_data(item) for key, item in value.items()}
    is_sequence = isinstance(value, list | tuple | deque | Iterator) and not isinstance(value, IOBase)
    return [as_data(item) for item in value] if is_sequence else value


def copy_of_messages(messages: Iterable[Any]) -> list[Message]:
    """Return the messages as new dicts. Raise InputError unless they are a chat."""
    copied = as_data(messages)
    if not (isinstance(copied, list) and all(isinstance(m, dict) and "role" in m for m in copied)):
        raise InputError(
            'messages must be a list of messages, such as [{"role": "user", "content": "Hello"}].'
        )
    return copied


def text_of(message: Message) -> str:
    """Return a message's text. If its content is a list of blocks, those that are text are joined."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n\n".join(block["text"] for block in _texts(content))


def is_from_the_user(message: Message) -> bool:
    """Return whether the user wrote the message. Anthropic's API sends a tool's result in the user's role too."""
    content = message.get("content")
    is_a_result = isinstance(content, list) and any(block.get("type") == "tool_result" for block in content)
    return message["role"] == "user" and not is_a_result


def split_system(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """Return the system messages that open a chat, and the rest."""
    count = next(
        (i for i, message in enumerate(messages) if message["role"] not in SYSTEM_ROLES), len(messages)
    )
    return messages[:count], messages[count:]


def system_text(system_messages: list[Message]) -> str:
    return "\n\n".join(map(text_of, system_messages))


def with_system_text(system_messages: list[Message], text: str) -> Message:
    """Return one message with that text in place of the system messages. Blocks and their cache marks stay apart."""
    last = system_messages[-1] if system_messages else {"role": "system"}
    if len(system_messages) != 1 or not isinstance(last.get("content"), list):
        return {**last, "content": text}
    blocks = []
    changed: dict[str, Any] = {"type": "text"}  # New text takes the fields of the block that it replaces.
    for block in _texts(last["content"]):
        before, found, after = text.partition(block["text"].strip() or "\0")
        is_whole = (not before or before.endswith("\n\n")) and (not after or after.startswith("\n\n"))
        if found and is_whole:
            blocks += [{**changed, "text": before.strip()}, block]
            text, changed = after.strip(), {"type": "text"}
        else:
            changed = {**changed, **block}
    blocks.append({**changed, "text": text})
    return {**last, "content": [block for block in blocks if block["text"]]}


def with_text_before(message: Message, text: str, question: str | None) -> Message:
    """Return the user's message with a paragraph before the `question` in it, or else at its start."""
    content = message.get("content") or ""
    if isinstance(content, str):
        start = content.rindex(question) if question else 0
        return {**message, "content": f"{content[:start]}{text}\n\n{content[start:]}"}
    holding = [block for block in _texts(content) if (question or "") in block["text"]]
    if not holding:
        return {**message, "content": [{"type": "text", "text": text}, *content]}
    block = holding[-1] if question else holding[0]
    edited = {**block, "text": with_text_before({"content": block["text"]}, text, question)["content"]}
    return {**message, "content": [edited if other is block else other for other in content]}


def as_checks_read_them(messages: list[Message]) -> list[Message]:
    """Return the messages in the form that a trial has: OpenAI's, with plain text as each one's content."""
    transcript = Transcript([reader for reader in LOG_READERS.values() if isinstance(reader, MessageReader)])
    try:
        for message in messages:
            transcript.read(normalize_keys(message))
    except SHAPE_ERRORS as error:
        raise InputError(f"A message cannot be read, so the reply cannot be checked: {error}") from None
    return transcript.messages


def with_reply_text(response: Any, text: str, drop_the_rest: bool) -> Any:
    """Return a copy of a response whose reply is that text. With `drop_the_rest`, it has nothing else of the old."""
    response = deepcopy(response)
    if choices := _get(response, "choices"):
        message = _get(choices[0], "message")
        if drop_the_rest:
            for name in as_data(message).keys() - {"role"}:
                _set(message, name, None)
            for name in as_data(choices[0]).keys() - {"index", "message"}:
                _set(choices[0], name, None)
            _set(choices[0], "finish_reason", "stop")
        _set(message, "content", text)
        return response
    from anthropic.types import TextBlock

    block = TextBlock(type="text", text=text)
    others = (
        [] if drop_the_rest else [old for old in _get(response, "content") if _get(old, "type") != "text"]
    )
    _set(response, "content", [as_data(block) if isinstance(response, dict) else block, *others])
    if drop_the_rest:
        _set(response, "stop_reason", "end_turn")
    return response


def _texts(blocks: Iterable[Any]) -> list[dict[str, Any]]:
    return [block for block in blocks if block.get("type") == "text"]


def _get(item: Any, name: str) -> Any:
    return item.get(name) if isinstance(item, dict) else getattr(item, name, None)


def _set(item: Any, name: str, value: Any) -> None:
    if isinstance(item, dict):
        item[name] = value
    else:
        setattr(item, name, value)
