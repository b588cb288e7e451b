"""The base class for a chat API's wire format (OpenAI's or Anthropic's), and the test of whether a reply is whole."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, ClassVar

from attnprobe_harness.backends.protocol import Finish, Request
from attnprobe_harness.backends.served.history import ANY_CALL_ID, repaired
from attnprobe_harness.backends.served.prompt_cache import with_cache_marks
from attnprobe_harness.backends.served.requirements import Requirement
from attnprobe_harness.checks.refusal import refuses
from attnprobe_harness.config.models import PROVIDERS, RESPONSES_APIS, ModelEntry
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.prompts.reasoning_state import ReasoningState, with_state
from attnprobe_harness.prompts.tokenizer import RawCall

NO_ANSWER = "The response holds no answer."
# These keys of a request ask vLLM and llama.cpp to go on from the last message, and not to start a new reply.
CONTINUE_LAST_MESSAGE = {"continue_final_message": True, "add_generation_prompt": False}
# `attnprobe score` recognises a stored error by this prefix, and parses that reply again.
UNKNOWN_FINISH = "The reply may be broken off: it has the finish reason"

TOOL_CALL_REASONS = ("tool_calls", "tool_use", "function_call")
# These are the servers' words for each way to finish. Any other is an error, since half of a reply could pass a
# check that the whole one fails.
FINISHES: dict[Finish, tuple[str, ...]] = {
    "stop": (
        "",
        "stop",
        "stop_sequence",
        "end_turn",
        "end",
        "eos",
        "eos_token",
        "complete",
        "completed",
        *TOOL_CALL_REASONS,
    ),
    "length": ("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"),
    "filtered": (
        "content_filter",
        "content_filtered",
        "refusal",
        "safety",
        "sensitive",
        "recitation",
        "prohibited_content",
        "blocklist",
        "spii",
        "guardrail_intervened",
    ),
}


@dataclass(frozen=True, slots=True)
class Completion:
    """One response of any provider, in a common form. A count is None where the server gave none."""

    text: str | None
    finish_reason: str | None  # This is in the server's own words.
    reasoning: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None  # The server read these prompt tokens from its cache.
    written_tokens: int | None = None  # The server wrote these prompt tokens to its cache.
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None  # These are the reply's tokens, which vLLM returns on request.
    calls: tuple[RawCall, ...] = ()  # Each is a tool call's name and arguments.
    refused: bool = False  # The provider marks the reply as a refusal.
    unread: str | None = (
        None  # This is the type of a part that is not understood, and may hold words or a call.
    )
    reasoning_state: ReasoningState | None = None  # The server may want this back in later requests.

    @property
    def billed_reply_tokens(self) -> int | None:
        """Return the reply's tokens with its reasoning, which Gemini counts only in the total."""
        if not self.total_tokens or not self.prompt_tokens:
            return None if self.completion_tokens is None else int(self.completion_tokens)
        return max(int(self.completion_tokens or 0), int(self.total_tokens) - int(self.prompt_tokens))


class Provider(ABC):
    """Writes the requests and reads the responses of one chat API."""

    sdk: Any  # This is the module of the provider's Python SDK.
    client_class: Any
    hosted_url: ClassVar[str]  # This is the base URL of the provider's own service.
    chat_path: ClassVar[str]
    models_path: ClassVar[str]
    # This suffix is removed from a user's base_url, since the paths above already start with it.
    url_ending: ClassVar[str] = ""
    counts_in_tiktoken: ClassVar[bool] = False  # If true, the hosted models count tokens as tiktoken does.
    spoken_by_vllm: ClassVar[bool] = False  # If true, a server with this API may be vLLM.
    optional: tuple[str, ...]  # These parameters are left out if the model refuses them.
    cache_mark: ClassVar[dict[str, Any]]  # The server caches the prompt up to a block with these fields.
    marks_by_default: ClassVar[bool] = False  # This applies where the entry has no `cache_marks`.
    valid_call_id: ClassVar[re.Pattern[str]] = ANY_CALL_ID

    def __init__(self, entry: ModelEntry, hosted: bool, exact: bool) -> None:
        """Write requests for the entry's model.

        `hosted` says that the server is the provider's own, and `exact` that we count its tokens exactly.
        """
        self._entry = entry
        self._hosted = hosted
        self._exact = exact

    @property
    def params(self) -> dict[str, Any]:
        """Return the entry's `params`, as this API spells them."""
        return self._entry.params

    @property
    def may_prefill(self) -> bool:
        """Return whether it is worth asking the server to go on from the start of a reply."""
        return False

    @abstractmethod
    def key_header(self, key: str) -> dict[str, str]:
        """Return the HTTP header that carries an API key."""

    @abstractmethod
    def body(
        self, request: Request, refused: Collection[str], required: Collection[Requirement]
    ) -> dict[str, Any]:
        """Return the request's JSON body. The caller drops the `refused` parameters, and those that are None."""

    @staticmethod
    @abstractmethod
    def read(response: Any) -> Completion:
        """Read a response's JSON. For JSON of another shape, raise LookupError, TypeError or AttributeError."""

    def _messages(self, request: Request, required: Collection[Requirement]) -> list[Message]:
        """Return the request's messages with their reasoning states and cache marks, repaired if that is required."""
        prompt = request.prompt
        messages = [
            with_state(message, prompt.reasoning_states.get(index))
            for index, message in enumerate(prompt.messages)
        ]
        if self.marks_by_default if self._entry.cache_marks is None else self._entry.cache_marks:
            messages = with_cache_marks(messages, request, self.cache_mark, may_split=not self._exact)
        if "valid_history" in required:
            messages = repaired(messages, self.valid_call_id)
        return [*messages, {"role": "assistant", "content": prompt.prefill}] if prompt.prefill else messages


def provider_class(backend: str, responses_api: bool = False) -> type[Provider]:
    """Import and return the provider that a model entry's `backend` names, or the one for its Responses API."""
    return resolve_name((RESPONSES_APIS if responses_api else PROVIDERS)[backend])


def read_stored_response(backend: str, response: Any) -> Completion:
    """Read a response that a run has stored. One run may hold those of both of its backend's APIs."""
    is_of_responses_api = backend in RESPONSES_APIS and "output" in response and "choices" not in response
    return provider_class(backend, is_of_responses_api).read(response)


@dataclass(frozen=True, slots=True)
class ReplyEnding:
    """A reply's text and how it ended, with the error if there is nothing to score."""

    text: str
    finish: Finish
    error: str | None = None


def reply_ending(
    completion: Completion, max_tokens: int, stops: Sequence[str], entry: ModelEntry
) -> ReplyEnding:
    """Decide whether a completion is whole, cut short, filtered or broken, and cut its text at any stop string."""
    text = valid_unicode(completion.text) or ""
    reason = str(completion.finish_reason or "")
    word = reason.lower().partition(":")[0]  # Gemini adds a cause, as in "content_filter: RECITATION".
    finish = next((finish for finish, reasons in FINISHES.items() if word in reasons), None)
    if reason in (entry.stop_reasons or ()):
        finish = "stop"
    if finish is None:
        advice = (
            "If that is this server's word for a whole reply, add it to stop_reasons in the model's entry."
        )
        return ReplyEnding(text, "error", f"{UNKNOWN_FINISH} {reason[:60]!r}. {advice}")
    if completion.unread:
        return ReplyEnding(
            text, "error", f"The reply has a part of the unknown type {completion.unread[:60]!r}."
        )
    # Some servers say "stop" whatever ended the reply. A count far past the limit shows that it cut nothing.
    if finish == "stop" and completion.completion_tokens in (max_tokens, max_tokens + 1):
        finish = "length"
    if stop_positions := [text.index(stop) for stop in stops if stop in text]:
        text = text[: min(stop_positions)]
        if finish == "length":
            finish = "stop"
    if reason.lower() in TOOL_CALL_REASONS and not completion.calls:
        return ReplyEnding(text, "error", f"The response ends with {reason}, and holds no tool call.")
    # If the provider marks a refusal that `refuses` misses, checks would take the text for compliance.
    return ReplyEnding(text, "filtered" if completion.refused and not refuses(text) else finish)


def valid_unicode(text: str | None) -> str | None:
    """Replace any lone surrogate in the text. JSON can spell one, but no file can hold it."""
    return None if text is None else text.encode(errors="replace").decode()
