from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

from attnprobe_harness.backends.attention import Attention
from attnprobe_harness.config.backends import Ability
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.config.sampling import Sampling
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.prompts.tokenizer import RawCall, TokenIds, Tokenizer

Finish = Literal["stop", "length", "context_overflow", "filtered", "error"]
# The provenance of a hooked model has this under "passes". A run with hooks and without it has wrong replies.
ONE_TRIAL_AT_A_TIME = "one trial at a time"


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
    moved: tuple[str, int] | None = (
        None  # a span whose keys `rows` and the reply read as so many positions later
    )
    heads: tuple[tuple[int, int], ...] | None = None  # to which `bias` and `moved` are kept; None is all

    @property
    def key(self) -> dict[str, Any]:
        """What is hashed of it. A newer field counts only where it is set, so that stored ids stay."""
        return {
            name: value for name, value in asdict(self).items() if value or name not in ("moved", "heads")
        }


@dataclass(frozen=True, slots=True)
class Request:
    id: str  # hashes the prompt with its spans, and all else that decides the reply
    prompt: Prompt
    max_tokens: int
    sampling: Sampling
    stop: tuple[str, ...] = ()
    seed: int | None = None  # None when greedy
    schema: dict[str, Any] | None = None  # the JSON schema to constrain the reply to
    has_shared_prefix: bool = False  # whether other requests start with its context
    label: str = ""  # its cell, for messages
    forced_tokens: tuple[int | None, ...] | None = None  # a reply to follow, whose last token may be unknown
    intervention: Intervention | None = None
    next_context: TokenIds | None = (
        None  # the context that the next call will start with, where that is known
    )
    reply_key: str | None = None  # the same hash without the spans. Requests that agree in it share one reply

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
    min_entropy: float | None = (
        None  # likewise: the mean of -ln(the likeliest token's probability) along the reply
    )
    calls: Sequence[RawCall] = ()  # where a server, a log or the tokenizer gives them apart from the text
    text_without_calls: str | None = None  # the text without them, where `text` still holds them
    matching_tokens: int = 0  # of those given, how many were this engine's own first choice


class Backend(ABC):
    """It loads its model for the first request, and keeps it until it is closed."""

    abilities: ClassVar[frozenset[Ability]] = frozenset()
    # It raises these where the loaded model turns out not to support a request.
    unsupported_errors: ClassVar[tuple[type[Exception], ...]] = ()

    def report_work(self, listener: Callable[[int], None]) -> None:  # noqa: B027
        """Has `listener` told how many tokens each pass computes, where replies may be minutes apart."""

    @abstractmethod
    def generate(self, requests: Iterable[Request], follow_ups: deque[Request]) -> Generator[Reply]:
        """Yields each reply as it ends, in any order.

        Requests arrive so that neighbours share the longest prefixes. They are built as they are asked for,
        so take no more than the work in hand needs. The caller may answer a reply by adding to `follow_ups`:
        run those next, while their context is still cached, and leave none behind.
        """

    def why_immovable(self, request: Request) -> str | None:
        """Load the model for that request, and return why its keys cannot be given other positions, or None."""
        return None

    def close(self) -> None:  # noqa: B027
        """Lets go of the model, where it holds one."""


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
    why_immovable: str | None = None  # It says why the config does not let keys be given other positions.
    rope_depends_on_length: bool = False
    hooks: str = ""  # describes a user's own code on a loaded model, which no fingerprint can cover
    reserve_context: Callable[[int], None] = lambda _: (
        None
    )  # told a context's length before loading, to leave it room
