"""What differs between one provider's chat API and another's."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, ClassVar

from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.config.backends import PROVIDERS
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.prompts.tokenizer import RawCall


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
    calls: tuple[RawCall, ...] = ()
    refused: bool = False  # The provider marks the reply as a refusal.


class Provider(ABC):
    sdk: Any  # the module
    client_class: Any
    hosted_url: ClassVar[str]
    chat_path: ClassVar[str]
    models_path: ClassVar[str]
    url_ending: ClassVar[str] = ""  # what people type after the address, though the paths start with it
    counts_in_tiktoken: ClassVar[bool] = False  # the hosted models do
    spoken_by_vllm: ClassVar[bool] = False
    optional: tuple[str, ...]  # parameters that a trial can do without

    def __init__(self, entry: ModelEntry, hosted: bool, exact: bool) -> None:
        self._entry, self._hosted, self._exact = entry, hosted, exact

    @abstractmethod
    def key_header(self, key: str) -> dict[str, str]: ...

    @abstractmethod
    def body(self, request: Request, refused: Collection[str]) -> dict[str, Any]: ...

    @staticmethod
    @abstractmethod
    def read(response: Any) -> Completion:
        """May raise LookupError, TypeError or AttributeError for JSON of another shape."""


def provider_class(backend: str) -> type[Provider]:
    return resolve_name(PROVIDERS[backend])


def with_cache_mark(request: Request, mark: dict[str, Any], may_split: bool) -> list[Message]:
    """The messages, with `mark` on the text block that ends their shared context.

    A server that joins blocks with a character of its own would spoil an exact count, hence `may_split`.
    """
    messages = list(request.prompt.messages)
    if request.has_shared_prefix and request.prompt.shared_text:
        index, end = request.prompt.shared_text
        content = messages[index]["content"]
        if content.strip() and (may_split or end == len(content)):
            rest = [{"type": "text", "text": content[end:]}] if end < len(content) else []
            blocks = [{"type": "text", "text": content[:end], **mark}, *rest]
            messages[index] = {**messages[index], "content": blocks}
    return messages
