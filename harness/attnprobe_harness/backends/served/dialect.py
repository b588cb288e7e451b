"""What differs between one provider's chat API and another's."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol

from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.prompts.tokenizer import Message
from attnprobe_harness.spec.models import ModelEntry

DIALECTS = {
    "openai": "attnprobe_harness.backends.served.openai_chat:OpenAIChat",
    "anthropic": "attnprobe_harness.backends.served.anthropic_messages:AnthropicMessages",
}


@dataclass(frozen=True, slots=True)
class Completion:
    text: str | None
    finish_reason: str | None  # in the server's own words
    reasoning: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    written_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None
    tools_called: tuple[str, ...] = ()


class Dialect(Protocol):
    sdk: Any  # the module
    client_class: type[Any]
    chat_path: str
    models_path: str
    optional: tuple[str, ...]  # parameters that a trial can do without

    def __init__(self, entry: ModelEntry, hosted: bool, exact: bool) -> None: ...

    def key_header(self, key: str) -> dict[str, str]: ...

    def body(self, request: Request, refused: Collection[str]) -> dict[str, Any]: ...

    @staticmethod
    def read(response: Any) -> Completion:
        """May raise LookupError, TypeError or AttributeError for JSON of another shape."""


def dialect_class(backend: str) -> type[Dialect]:
    """Each SDK takes a second to import, so only the one in use is."""
    module, name = DIALECTS[backend].split(":")
    return getattr(import_module(module), name)


def with_cache_mark(request: Request, mark: dict[str, Any], may_split: bool) -> list[Message]:
    """The messages, with `mark` on the text block that ends their shared context.

    A server that joins blocks with a character of its own would spoil an exact count, hence `may_split`.
    """
    messages = list(request.prompt.messages)
    if request.reused and request.prompt.shared_text:
        index, end = request.prompt.shared_text
        content = messages[index]["content"]
        if may_split or end == len(content):
            rest = [{"type": "text", "text": content[end:]}] if end < len(content) else []
            blocks = [{"type": "text", "text": content[:end], **mark}, *rest]
            messages[index] = {**messages[index], "content": blocks}
    return messages
