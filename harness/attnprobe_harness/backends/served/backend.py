"""The backend for a model behind an HTTP API, and `served_target`, which sets one up from the user's settings.

Requests go several at a time, in an order that lets the server's prompt cache hit.
"""

import os
import platform
from collections import deque
from collections.abc import Callable, Generator, Iterable
from datetime import UTC, datetime
from functools import cache, partial
from importlib.metadata import version
from queue import SimpleQueue
from threading import Thread
from typing import Any
from urllib.parse import urlsplit

from attnprobe_harness.backends.protocol import Backend, Reply, Request, Target
from attnprobe_harness.backends.served.listed_prices import PRICES_PACKAGE, gateway_price, listed_price
from attnprobe_harness.backends.served.prompt_cache import CacheAwareQueue
from attnprobe_harness.backends.served.provider import Provider, provider_class
from attnprobe_harness.backends.served.requirements import known_requirements
from attnprobe_harness.backends.served.server import Address, Attempt, Server
from attnprobe_harness.backends.served.token_checks import TruncationCheck, refuse_truncation
from attnprobe_harness.config.models import RESPONSES_APIS, ModelEntry, checked_url
from attnprobe_harness.config.price import Price
from attnprobe_harness.errors import InputError, RunStopped
from attnprobe_harness.hashing import digest
from attnprobe_harness.prompts.contents_only import TIKTOKEN_PREFIX, TiktokenTokenizer
from attnprobe_harness.prompts.tokenizer import Tokenizer

FAILURES_IN_A_ROW = 10  # A run stops after this many.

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
        self._contexts_sent: set[int] = set()

    def generate(self, requests: Iterable[Request], follow_ups: deque[Request]) -> Generator[Reply]:
        queue = CacheAwareQueue(iter(requests), follow_ups, self._contexts_sent)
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


def served_target(name: str, entry: ModelEntry) -> Target:
    """Return the `Target` for a served model. The server is contacted only if the entry lacks `context_window`."""
    refuse_truncation(name, entry.params)
    provider_type = provider_class(entry.backend, responses_api=entry.api == "responses")
    address = _address(entry, provider_type)
    hosted = urlsplit(address.url).hostname == urlsplit(provider_type.hosted_url).hostname
    tokenizer = _tokenizer(name, entry, hosted)
    counts_like_server = tokenizer.exact or (
        hosted and provider_type.counts_in_tiktoken and not entry.tokenizer
    )
    provider = provider_type(entry, hosted, tokenizer.exact)
    responses_provider = None
    if entry.api is None and entry.backend in RESPONSES_APIS:
        responses_provider = provider_class(entry.backend, responses_api=True)(entry, hosted, tokenizer.exact)
    server = Server(
        entry,
        provider,
        responses_provider,
        address,
        TruncationCheck(tokenizer, stand_in=not counts_like_server),
        known_requirements(address.url, tokenizer.exact),
    )
    may_be_vllm = provider_type.spoken_by_vllm and not hosted
    preflight = partial(server.check_tokens, tokenizer=tokenizer) if may_be_vllm else None
    listed = None if entry.price else _listed_price(entry, address, provider_type)
    packages = ["attnprobe", provider_type.sdk.__name__, *([PRICES_PACKAGE] if listed else [])]
    libraries = {package: version(package) for package in packages}
    settings = [entry.model, entry.revision, entry.params, entry.chat_template_kwargs]
    if entry.api == "responses":  # It counts only where it is set, so that stored ids stay valid.
        settings.append(entry.api)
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
        price=entry.price or listed,
        why_tools_are_not_offered=cache(partial(server.why_tools_are_not_offered, tokenizer)),
        why_no_prefill=cache(partial(server.why_no_prefill, tokenizer)),
    )


def _listed_price(entry: ModelEntry, address: Address, provider_type: type[Provider]) -> Price | None:
    """Return the model's listed price. An unknown address in the environment is taken for a gateway to the provider."""
    now = datetime.now(UTC)
    price = listed_price(address.url, entry.model, entry.params, now)
    if price is None and not address.is_custom:
        return gateway_price(address.url, provider_type.hosted_url, entry.model, entry.params, now)
    return price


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
