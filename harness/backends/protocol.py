from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

from harness.backends.attention import Attention
from harness.prompts.prompt import Prompt
from harness.prompts.tokenizer import Tokenizer
from harness.spec.models import ModelEntry
from harness.spec.sampling import Sampling

Finish = Literal["stop", "length", "context_overflow", "filtered", "error"]


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    prompt: Prompt
    max_tokens: int
    sampling: Sampling
    stop: tuple[str, ...] = ()
    seed: int | None = None  # None when greedy


@dataclass(frozen=True, slots=True)
class Reply:
    request: Request
    text: str  # as the model wrote it, reasoning included
    finish: Finish
    latency_s: float
    completion_tokens: int | None = None
    token_ids: list[int] | None = None
    attention: Attention | None = None
    error: str | None = None


class Backend(Protocol):
    def generate(self, requests: Iterable[Request]) -> Generator[Reply]:
        """Yields each reply as it ends, in any order.

        Requests arrive so that neighbours share the longest prefixes. They are built as they are asked for,
        so take no more than the work in hand needs.
        """


@dataclass(frozen=True, slots=True)
class Target:
    """A model, known well enough to plan for and not yet loaded."""

    name: str
    entry: ModelEntry
    version: str
    fingerprint: str  # of all that changes a reply to the same request
    tokenizer: Tokenizer
    window: int
    backend: Backend
    provenance: Mapping[str, str]
    memory: Callable[[int], int | None]  # bytes, for a context of this many tokens
    warnings: tuple[str, ...] = ()
