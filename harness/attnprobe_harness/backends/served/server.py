"""Sends one request to a server through its provider's SDK, which also does the retries."""

import json
import re
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from attnprobe_harness.backends.protocol import Exchange, Finish, Reply, Request
from attnprobe_harness.backends.served import failures, token_checks
from attnprobe_harness.backends.served.failures import http_hooks
from attnprobe_harness.backends.served.provider import (
    Completion,
    Provider,
    ReplyEnding,
    reply_ending,
    valid_unicode,
)
from attnprobe_harness.backends.served.requirements import Requirement, shown_by_refusal
from attnprobe_harness.backends.served.token_checks import TruncationCheck
from attnprobe_harness.config.generation import Sampling
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.errors import InputError, RunStopped
from attnprobe_harness.prompts.continuation import with_prefill
from attnprobe_harness.prompts.prompt import plain_prompt
from attnprobe_harness.prompts.template_probing import SAMPLE_QUESTION, SAMPLE_TOOL
from attnprobe_harness.prompts.tokenizer import Tokenizer

# The SDKs insist on a key, and would otherwise send the one in the environment to any address.
NO_KEY = "none"
SHORTEST_KEY = 8  # A shorter key may be an ordinary word, so it is redacted in errors and not in replies.
# Only these headers, and the entry's own key, are sent to a custom address.
PLAIN_HEADERS = (
    "host",
    "accept",
    "accept-encoding",
    "content-type",
    "content-length",
    "user-agent",
    "anthropic-version",
)
SAMPLE_PREFILL = "Well"
SHORTEST_REPLY_LIMIT = 16  # The Responses API takes no lower limit on a reply's tokens.

# vLLM fills a setting that is left out from the model's generation config, a repetition penalty included.
VLLM_SAMPLING_OFF = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


@dataclass(frozen=True, slots=True)
class Attempt:
    """The reply to one request, and what it means for the rest of the run."""

    reply: Reply
    failed: bool = False  # If true, the server gave no usable completion.
    stop: Exception | None = None  # This ends the run, since no later request could do better.


@dataclass(frozen=True, slots=True)
class Address:
    """A server's URL and its API key. The repr leaves the key out."""

    url: str
    key_variable: str | None  # This names the environment variable that the key is read from.
    key: str | None
    # If true, the user gave a `base_url` of their own, which must not get credentials such as OPENAI_API_KEY.
    is_custom: bool = False

    def __repr__(self) -> str:
        return self.url


class Server:
    """One model on one server. It remembers what the model refuses and requires, and whether the server is vLLM."""

    def __init__(
        self,
        entry: ModelEntry,
        provider: Provider,
        responses_provider: Provider | None,
        address: Address,
        truncation_check: TruncationCheck,
        required: frozenset[Requirement],
    ) -> None:
        """Speak through `provider`, or through `responses_provider` where the server asks for the Responses API."""
        self._entry = entry
        self._provider = provider
        self._responses_provider = responses_provider
        self._required = required
        self._address = address
        self._truncation_check = truncation_check
        self._refused: frozenset[str] = frozenset()
        self._is_vllm = False
        self._token_check: token_checks.VllmTokenCheck | None = None

    def connect(self) -> Any:
        """Return a new SDK client for the server. Use it in a `with` block."""
        address = self._address
        entry = self._entry
        self.check_key()
        hooks = http_hooks()
        if address.is_custom:
            hooks["request"].append(self._strip_headers)
        return self._provider.client_class(
            base_url=address.url,
            api_key=address.key or NO_KEY,
            timeout=entry.timeout,
            max_retries=entry.max_retries,
            # A redirect would carry the key to an address that the user never named.
            http_client=self._provider.sdk.DefaultHttpxClient(follow_redirects=False, event_hooks=hooks),
        )

    def _strip_headers(self, request: Any) -> None:
        """Remove the headers that the SDK took from the environment, which may be another server's credentials."""
        for name in [name for name in request.headers if name not in PLAIN_HEADERS]:
            del request.headers[name]
        request.headers.update(self._provider.key_header(self._address.key or NO_KEY))

    def check_key(self) -> None:
        """Raise InputError if the API key is missing or malformed."""
        variable, key = self._address.key_variable, self._address.key
        if variable and not key:
            raise InputError(f"The environment variable {variable} is not set. Put the API key in it.")
        if key and not re.fullmatch(r"[!-~]+", key):
            raise InputError(f"{variable} holds a space or a character that no API key has. Copy it again.")

    def listing(self) -> dict[str, Any]:
        """Return this model's entry in the server's list of models, or an empty one if it is not listed."""
        try:
            with self.connect() as client:
                text = client.with_options(max_retries=0, timeout=30).get(
                    self._provider.models_path, cast_to=str
                )
            models = json.loads(text)["data"]
            return next(
                (model for model in models if model["id"] == self._entry.model or len(models) == 1), {}
            )
        except (self._provider.sdk.APIError, ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"Cannot read the window of {self._entry.model} from {self._address.url}: "
                f"{self._redacted(str(error), is_error=True)[:200]} Start the server, or set context_window."
            ) from None

    def check_tokens(self, client: Any, request: Request, tokenizer: Tokenizer) -> None:
        """Find out whether the server is vLLM, and if so raise InputError unless it tokenizes the request as we do.

        If the server cannot list its models or tokenize, the check is skipped.
        """
        with suppress(InputError):
            self._is_vllm = token_checks.is_vllm(self.listing())
        self._token_check = (
            token_checks.VllmTokenCheck(tokenizer) if self._is_vllm and tokenizer.exact else None
        )
        if self._token_check and request.prompt.spans:
            body = self._prepare_exchange(request, self._required).request
            try:
                server_ids = token_checks.vllm_tokenize(client, self._address.url, body)
            except (self._provider.sdk.APIError, ValueError, LookupError, TypeError):
                return
            if error := self._token_check.mismatch(request.prompt, server_ids):
                raise error

    def why_tools_are_not_offered(self, tokenizer: Tokenizer) -> str | None:
        """Send one word with a tool and without, and return why the model would not see tools, or None if it would.

        A server may accept tools and then drop them, and a model that never sees a tool passes for never calling it.
        """
        prompt = plain_prompt(tokenizer, [SAMPLE_QUESTION])
        requests = [
            Request("", replace(prompt, tools=tools), SHORTEST_REPLY_LIMIT, Sampling())
            for tools in (None, [SAMPLE_TOOL])
        ]
        try:
            with self.connect() as client:
                replies = [self.ask(client, request).reply for request in requests]
        except InputError as error:
            return f"its server cannot be asked whether it adds them. {error}"
        without_tool, with_tool = (
            reply.exchange.prompt_tokens if reply.exchange else None for reply in replies
        )
        if with_tool is None:
            failure = replies[-1].error
            return f"a request with a tool to its server failed. {failure}" if failure else None
        is_dropped = with_tool <= (without_tool or len(prompt))
        return "so does its server. Use a model that takes tools." if is_dropped else None

    def why_no_prefill(self, tokenizer: Tokenizer) -> str | None:
        """Send one word with a prefill and without, and return why the server would not go on from it, or None.

        A server may accept a reply's start and then write a new reply after it, which only its token count shows.
        """
        if not self._provider.may_prefill:
            return "its API does not go on from the start of a reply."
        plain = plain_prompt(tokenizer, [SAMPLE_QUESTION])
        prompts = [plain, with_prefill(plain, SAMPLE_PREFILL, tokenizer)]
        with self.connect() as client:
            attempts = [self.ask(client, Request("", p, SHORTEST_REPLY_LIMIT, Sampling())) for p in prompts]
        if stop := attempts[0].stop:
            raise stop
        if attempts[1].failed:
            return f"its server refused a request with a prefill. {attempts[1].reply.error}"
        without, started = (
            attempt.reply.exchange and attempt.reply.exchange.prompt_tokens for attempt in attempts
        )
        if tokenizer.exact and (started or 0) - (without or 0) != len(prompts[1]) - len(plain):
            return "by its token count, its server does not go on from the start of a reply."
        return None

    def ask(self, client: Any, request: Request) -> Attempt:
        """Send one request. A failure is not raised, and comes back as a reply that has an error."""
        sdk = self._provider.sdk
        began = time.perf_counter()
        required = self._required  # Another thread may add to it while this request is in flight.
        provider = self._provider_for(request, required)
        exchange = self._prepare_exchange(request, required)
        try:
            response = self._redacted(client.post(provider.chat_path, body=exchange.request, cast_to=str))
        except sdk.APIConnectionError as error:
            cause = self._redacted(f"{error} {error.__cause__ or ''}".strip())
            unreachable = type(error.__cause__).__name__ == "ConnectError"
            stop = RunStopped(f"Cannot reach {self._address.url}: {cause}") if unreachable else None
            return Attempt(_unanswered(request, exchange, began, cause), failed=True, stop=stop)
        except sdk.APIStatusError as error:
            status = error.status_code
            response = self._redacted(error.response.text, is_error=True)
        else:
            exchange = replace(exchange, response=response)
            try:
                return self._read_completion(client, provider, request, exchange, time.perf_counter() - began)
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                problem = f"The response is not a completion: {failures.provider_message(response)}"
                return Attempt(_unanswered(request, exchange, began, problem), failed=True)
        if (
            missing := shown_by_refusal(status, failures.provider_message(response), request.prompt)
            - required
        ):
            self._required |= missing
            return self.ask(client, request)
        exchange = replace(exchange, response=response)
        return self._handle_http_error(client, provider, request, exchange, status, began)

    def _provider_for(self, request: Request, required: frozenset[Requirement]) -> Provider:
        """Return the API for a request. One that Chat Completions takes stays there, with its seed and its stops."""
        is_refused = "responses_api" in required or (
            "responses_api_for_tools" in required and request.prompt.tools
        )
        return self._responses_provider if is_refused and self._responses_provider else self._provider

    def _handle_http_error(
        self, client: Any, provider: Provider, request: Request, exchange: Exchange, status: int, began: float
    ) -> Attempt:
        """Return the attempt for an error response, or ask again without an optional parameter that it refuses."""
        response = exchange.response or ""
        kind = failures.classify(status, response)
        message = f"HTTP {status}: {failures.provider_message(response)}"
        if kind == "context_overflow" or kind == "filtered":
            return Attempt(_unanswered(request, exchange, began, message, finish=kind))
        # A parameter that the user set in `params` is never dropped.
        droppable = [
            name for name in provider.optional if name in exchange.request and name not in provider.params
        ]
        if name := failures.refused_parameter(status, response, droppable):
            self._refused |= {name}
            return self.ask(client, request)
        reply = _unanswered(request, exchange, began, message)
        return Attempt(reply, failed=True, stop=self._reason_to_stop(kind, message))

    def _prepare_exchange(self, request: Request, required: frozenset[Requirement]) -> Exchange:
        """Return an exchange with the body to send: the provider's, less what is refused, with the entry's params."""
        provider = self._provider_for(request, required)
        refused = self._refused
        body = provider.body(request, refused, required)
        if self._is_vllm:
            body = {**VLLM_SAMPLING_OFF, "return_token_ids": True if self._token_check else None, **body}
        left_out = []
        for name in sorted(refused):
            if body.pop(name, None) is not None:
                left_out.append(name)
        for name, value in provider.params.items():
            built = body.get(name)
            body[name] = {**value, **built} if isinstance(value, dict) and isinstance(built, dict) else value
        return Exchange(
            {name: value for name, value in body.items() if value is not None}, refused=tuple(left_out)
        )

    def _read_completion(
        self, client: Any, provider: Provider, request: Request, exchange: Exchange, latency_s: float
    ) -> Attempt:
        """Return the attempt for a successful response, after checking that the server read the whole prompt."""
        response = json.loads(exchange.response or "")
        completion = provider.read(response)
        exchange = replace(
            exchange,
            model=valid_unicode(response.get("model")),
            prompt_tokens=_int_or_none(completion.prompt_tokens) or None,
            cached_tokens=_int_or_none(completion.cached_tokens),
            written_tokens=_int_or_none(completion.written_tokens),
        )
        ending = self._ending(client, request, completion, exchange)
        token_ids = None
        mismatch = None
        if self._token_check and completion.prompt_token_ids and not ending.error:
            token_ids = completion.token_ids and [int(token) for token in completion.token_ids]
            if request.prompt.spans:  # Token positions matter only where a span, such as the rule, is marked.
                mismatch = self._token_check.mismatch(request.prompt, completion.prompt_token_ids)
        if mismatch:
            ending = ReplyEnding(ending.text, "error", str(mismatch))
        reply = Reply(
            request=request,
            text=ending.text,
            finish=ending.finish,
            latency_s=latency_s,
            completion_tokens=completion.billed_reply_tokens,
            token_ids=token_ids,
            error=ending.error,
            reasoning=valid_unicode(completion.reasoning),
            exchange=exchange,
            calls=completion.calls,
        )
        return Attempt(reply, failed=ending.finish == "error", stop=mismatch)

    def _ending(
        self, client: Any, request: Request, completion: Completion, exchange: Exchange
    ) -> ReplyEnding:
        """Return how the reply ended. If the server shortened the prompt, that is a context overflow."""
        ending = reply_ending(completion, request.max_tokens, request.stop, self._entry)
        our_count = len(request.prompt)
        their_count = exchange.prompt_tokens
        server_count = partial(self._server_count, client)
        if their_count is None or not self._truncation_check.is_shortened(request, their_count, server_count):
            return ending
        return ReplyEnding(
            ending.text,
            "context_overflow",
            f"The server counted {their_count:,} of the prompt's {our_count:,} tokens. It shortened the prompt, "
            "or the entry's tokenizer is not the server's.",
        )

    def _server_count(self, client: Any, request: Request) -> int | None:
        """Send a request only to learn how many tokens the server counts in it. Return None on any failure."""
        required = self._required
        provider = self._provider_for(request, required)
        body = self._prepare_exchange(request, required).request
        try:
            response = json.loads(client.post(provider.chat_path, body=body, cast_to=str))
            return _int_or_none(provider.read(response).prompt_tokens) or None
        except (self._provider.sdk.APIError, ValueError, LookupError, TypeError, AttributeError):
            return None

    def _reason_to_stop(self, kind: failures.FailureKind, message: str) -> Exception | None:
        """Return the error that ends the run, for a failure that every later request would meet too."""
        url = self._address.url
        variable = self._address.key_variable
        if kind == "key":
            key = f"the key in {variable}" if variable else "api_key_env"
            return InputError(f"{url} answered {message}\nCheck {key}, the model's name and base_url.")
        return RunStopped(f"{url} answered {message}") if kind == "quota" else None

    def _redacted(self, text: str, is_error: bool = False) -> str:
        """Return the text without the API key, in case the server has echoed it."""
        key = self._address.key
        if key and len(key) >= SHORTEST_KEY:
            for spelling in (key, json.dumps(key)[1:-1].replace("/", r"\/")):
                text = text.replace(spelling, "[key]")
        elif key and is_error:
            text = re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", "[key]", text)
        return text


def _unanswered(
    request: Request, exchange: Exchange, began: float, error: str, finish: Finish = "error"
) -> Reply:
    """Return the empty reply to a request that was sent at the time `began`, and got no completion."""
    return Reply(request, "", finish, latency_s=time.perf_counter() - began, error=error, exchange=exchange)


def _int_or_none(value: Any) -> int | None:
    return None if value is None else int(value)
