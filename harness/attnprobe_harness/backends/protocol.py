from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypedDict, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from attnprobe_harness.backends.attention import Attention
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.prompts.tokenizer import TokenIds, Tokenizer
from attnprobe_harness.spec.models import ModelEntry
from attnprobe_harness.spec.sampling import Sampling

Finish = Literal["stop", "length", "context_overflow", "filtered", "error"]


@dataclass(frozen=True, slots=True, eq=False)
class Intervention:
    """A change to the attention on one span. Reply rows keep the bias of the prompt's last row."""

    span: str = "rule"
    rows: int = 0  # the prompt's last rows, which lie in its tail
    bias: float = 0
    target: NDArray[np.float32] | None = None  # the mass to reach, [layers, heads, rows]; NaN is no change
    hidden: bool = False  # from every row, in place of all the above
    traced: bool = False  # whether to record the mass on the rule at each of `rows`
    expect: tuple[int, ...] = ()  # the tokens whose probability as the reply's start is wanted


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    prompt: Prompt
    max_tokens: int
    sampling: Sampling
    stop: tuple[str, ...] = ()
    seed: int | None = None  # None when greedy
    schema: dict[str, Any] | None = None  # the JSON schema to constrain the reply to
    reused: bool = False  # whether other requests start with its context
    label: str = ""  # its cell, for messages
    given: tuple[int | None, ...] = ()  # for `Follower`: the reply's tokens, of which the last may be unknown
    intervention: Intervention | None = None  # for `Intervener`

    @property
    def hidden(self) -> str | None:
        return self.intervention.span if self.intervention and self.intervention.hidden else None


@dataclass(frozen=True, slots=True)
class Exchange:
    """What passed between us and a server."""

    request: dict[str, Any]
    response: str | None = None
    model: str | None = None
    prompt_tokens: int | None = None  # the server's count, with the cached and written tokens
    cached_tokens: int | None = None
    written_tokens: int | None = None  # to its cache
    refused: tuple[str, ...] = ()  # parameters that were left out because the model refuses them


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
    reasoning: str | None = None  # where a server gives it apart from the text
    exchange: Exchange | None = None
    cached_tokens: int | None = None  # by a local engine's own count
    expect_probability: float | None = None  # under an intervention
    doubt: float | None = None  # likewise: the mean of -ln(the likeliest token's probability) along the reply


class Backend(Protocol):
    def generate(self, requests: Iterable[Request], follow_ups: deque[Request]) -> Generator[Reply]:
        """Yields each reply as it ends, in any order.

        Requests arrive so that neighbours share the longest prefixes. They are built as they are asked for,
        so take no more than the work in hand needs. The caller may answer a reply by adding to `follow_ups`:
        run those next, while their context is still cached, and leave none behind.
        """


@dataclass(frozen=True, slots=True)
class Followed:
    request: Request
    attention: Attention
    same_tokens: int  # of those given, how many were this engine's own first choice


@runtime_checkable
class Follower(Protocol):
    def follow(self, requests: Iterable[Request]) -> Generator[Followed]:
        """Measures attention along each request's `given` reply, and writes none of its own."""


# Answers requests in order. The second argument is the context that will be asked for next.
Answerer = Callable[[Sequence[Request], TokenIds | None], Iterator[Reply]]


@runtime_checkable
class Intervener(Protocol):
    def opened(self) -> AbstractContextManager[Answerer]:
        """For requests that are built from earlier replies. The model is loaded when it is first needed."""


class Weights(TypedDict):
    """What a rerun on another engine must have in common with the sweep."""

    revision: str
    shape: dict[str, Any]
    adapter: str | None  # a hash of its files
    rope: list[dict[str, Any]]
    quantisation: dict[str, Any]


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
    check_ready: Callable[[], None] = lambda: None  # refuses what would stop it later, such as a missing key
    tagged: bool = False  # whether `version` is the user's own tag, which outranks the server's name
    weights: Weights | None = None  # a server does not tell
    hooks: str = ""  # describes a user's own code on a loaded model, which no fingerprint can cover
    expect: Callable[[int], None] = lambda _: None  # told a context's length before loading, to leave it room
