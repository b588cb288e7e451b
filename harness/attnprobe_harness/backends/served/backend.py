"""The backend for a model behind an HTTP API, and `served_target`, which sets one up from the user's settings.

Requests go several at a time. Those with the same context (a shared prompt prefix) wait for the first of them,
so that the server's prompt cache hits.
"""

import os
import platform
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from importlib.metadata import version
from queue import SimpleQueue
from threading import Thread
from typing import Any
from urllib.parse import urlsplit

from attnprobe_harness.backends.protocol import Backend, Reply, Request, Target
from attnprobe_harness.backends.served.provider import Provider, provider_class
from attnprobe_harness.backends.served.server import Address, Attempt, Server
from attnprobe_harness.backends.served.token_checks import TruncationCheck, refuse_truncation
from attnprobe_harness.config.models import ModelEntry, checked_url
from attnprobe_harness.errors import InputError, RunStopped
from attnprobe_harness.hashing import digest
from attnprobe_harness.prompts.contents_only import TIKTOKEN_PREFIX, TiktokenTokenizer
from attnprobe_harness.prompts.tokenizer import Tokenizer

FAILURES_IN_A_ROW = 10  # A run stops after this many.
SMALLEST_CACHED_PROMPT = 1024  # Providers cache no prompt with fewer tokens.

DEFAULT_TOKENIZER = f"{TIKTOKEN_PREFIX}o200k_base"


class ServedBackend(Backend):
    """Sends each request in a thread of its own. Unlike asyncio, that also works inside a running event loop."""

    def __init__(
        self, server: Server, concurrency: int, preflight: Callable[[Any, Request], None] | None
    ) -> None:
        """Send up to `concurrency` requests at once. `preflight` gets the client and the first request beforehand."""
        self._server = server
        self._preflight = preflight
        self._concurrency = concurrency
        self._max_in_flight = 1  # The first request goes alone, so that a wrong key costs one request.
        # This is kept across calls, since a planner may ask in rounds of a few requests.
        self._failures_in_a_row = 0

    def generate(self, requests: Iterable[Request], follow_ups: deque[Request]) -> Generator[Reply]:
        queue = _CacheAwareQueue(iter(requests), follow_ups)
        outcomes: SimpleQueue[Attempt | Exception] = SimpleQueue()
        in_flight = 0
        # Once this is set, nothing more is sent. It is raised after the replies in flight, which are paid for.
        stop_cause: Exception | None = None
        with self._server.connect() as client:
            while True:
                try:
                    # Storing what has arrived comes before building more.
                    while not stop_cause and self._has_room(in_flight) and outcomes.empty():
                        request = queue.take()
                        if request is None:
                            break
                        self._start(client, request, outcomes)
                        in_flight += 1
                except Exception as error:
                    stop_cause = error
                if not in_flight:
                    break
                outcome = outcomes.get()
                in_flight -= 1
                self._max_in_flight = self._concurrency
                if isinstance(outcome, Exception):
                    stop_cause = stop_cause or outcome
                    continue
                queue.release(outcome.reply.request)
                self._failures_in_a_row = self._failures_in_a_row + 1 if outcome.failed else 0
                stop_cause = stop_cause or outcome.stop or self._outage(outcome.reply)
                yield outcome.reply
        if stop_cause:
            raise stop_cause

    def _has_room(self, in_flight: int) -> bool:
        """Return whether another request may be sent. Each failure in a row lowers the limit, to waste fewer."""
        limit = self._max_in_flight
        if self._failures_in_a_row:
            limit = min(limit, max(FAILURES_IN_A_ROW - self._failures_in_a_row, 1))
        return in_flight < limit

    def _outage(self, last_reply: Reply) -> RunStopped | None:
        """Return the error that ends the run, if too many requests in a row have failed."""
        if self._failures_in_a_row < FAILURES_IN_A_ROW:
            return None
        return RunStopped(f"{self._failures_in_a_row} requests in a row failed. {last_reply.error}")

    def _start(self, client: Any, request: Request, outcomes: SimpleQueue[Attempt | Exception]) -> None:
        """Send the request in a new thread, which puts its attempt or its exception in `outcomes`."""
        if self._preflight:
            self._preflight(client, request)
            self._preflight = None

        def ask() -> None:
            try:
                outcomes.put(self._server.ask(client, request))
            except Exception as error:
                outcomes.put(error)

        Thread(target=ask, daemon=True).start()  # As a daemon, a hung request does not hold up Ctrl-C.


class _CacheAwareQueue:
    """Holds back a context's other requests until its first is answered, so that they find the context cached."""

    def __init__(self, requests: Iterator[Request], follow_ups: deque[Request]) -> None:
        self._requests = requests
        self._follow_ups = follow_ups
        self._released: deque[Request] = deque()
        self._waiting_for: dict[str, list[Request]] = {}  # Its keys are the ids of first requests in flight.
        self._first_of_context: Request | None = None  # This is the first request of the latest context.

    def take(self) -> Request | None:
        """Return the next request to send, or None if all are sent or waiting. Follow-ups come first."""
        while not self._follow_ups and not self._released:
            request = next(self._requests, None)
            if request is None or len(request.prompt) < SMALLEST_CACHED_PROMPT:
                return request
            first = self._first_of_context
            if first is None or first.prompt.context is not request.prompt.context:
                self._first_of_context = request
                self._waiting_for[request.id] = []
                return request
            if first.id not in self._waiting_for:  # It has been answered already.
                return request
            self._waiting_for[first.id].append(request)
        return (self._follow_ups or self._released).popleft()

    def release(self, answered: Request) -> None:
        """Let go of the requests that were waiting for this one."""
        self._released += self._waiting_for.pop(answered.id, ())


def served_target(name: str, entry: ModelEntry) -> Target:
    """Return the `Target` for a served model. The server is contacted only if the entry lacks `context_window`."""
    refuse_truncation(name, entry.params)
    provider_type = provider_class(entry.backend)
    address = _address(entry, provider_type)
    hosted = urlsplit(address.url).hostname == urlsplit(provider_type.hosted_url).hostname
    tokenizer = _tokenizer(name, entry, hosted)
    counts_like_server = tokenizer.exact or (
        hosted and provider_type.counts_in_tiktoken and not entry.tokenizer
    )
    provider = provider_type(entry, hosted, tokenizer.exact)
    server = Server(entry, provider, address, TruncationCheck(tokenizer, stand_in=not counts_like_server))
    may_be_vllm = provider_type.spoken_by_vllm and not hosted
    preflight = partial(server.check_tokens, tokenizer=tokenizer) if may_be_vllm else None
    libraries = {package: version(package) for package in ("attnprobe", provider_type.sdk.__name__)}
    settings = [entry.model, entry.revision, entry.params, entry.chat_template_kwargs]
    return Target(
        name=name,
        entry=entry,
        version=entry.model,
        fingerprint=digest(entry.backend, address.url, settings),
        tokenizer=tokenizer,
        window=entry.context_window or _window(name, server, hosted),
        backend=ServedBackend(server, entry.concurrency, preflight),
        provenance={"server": address.url, "python": platform.python_version(), **libraries},
        memory=lambda tokens: None,
        check_ready=server.check_key,
    )


def _address(entry: ModelEntry, provider_type: type[Provider]) -> Address:
    """Return the server's URL and API key, from the entry or else from the provider's environment variables."""
    prefix = entry.backend.upper()
    url = entry.base_url
    if url is None:
        try:
            url = checked_url(os.environ.get(f"{prefix}_BASE_URL") or provider_type.hosted_url)
        except ValueError as error:
            raise InputError(f"{prefix}_BASE_URL: {error}") from None
    is_custom = entry.base_url not in (None, provider_type.hosted_url)
    key_variable = entry.api_key_env
    if not is_custom:
        key_variable = key_variable or f"{prefix}_API_KEY"
    key = os.environ.get(key_variable, "").strip() if key_variable else None
    return Address(url.removesuffix(provider_type.url_ending), key_variable, key, is_custom)


def _tokenizer(name: str, entry: ModelEntry, hosted: bool) -> Tokenizer:
    """Return the entry's tokenizer. By default that is tiktoken for a provider's API, or else the model's own."""
    declared = entry.tokenizer or (DEFAULT_TOKENIZER if hosted or entry.base_url is None else entry.model)
    if declared.lower().startswith(TIKTOKEN_PREFIX):
        return TiktokenTokenizer(declared.lower().replace(" ", ""))
    if entry.tokenizer is None and "/" not in declared:
        raise InputError(
            f"{name} needs tokenizer: in its entry, to place text at exact depths. Name the served model's "
            f"Hugging Face id or folder, or {DEFAULT_TOKENIZER} if its tokenizer is private."
        )
    from attnprobe_harness.prompts.huggingface import HuggingFaceTokenizer, load_tokenizer

    tokenizer = HuggingFaceTokenizer(load_tokenizer(entry, entry.revision), entry)
    if tokenizer.stop:
        raise InputError(f"The tokenizer of {name} has no chat template. Set chat_template: to the server's.")
    return tokenizer


def _window(name: str, server: Server, hosted: bool) -> int:
    """Return the context window that vLLM or llama.cpp lists for the model, or raise InputError."""
    listing = {} if hosted else server.listing()
    window = listing.get("max_model_len") or (listing.get("meta") or {}).get("n_ctx")
    if not isinstance(window, int):
        raise InputError(f"The server does not give the window of {name}. Set context_window in its entry.")
    return window
