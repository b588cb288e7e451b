"""One request to a server, through its provider's SDK, which also does the retries."""

import json
import re
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from attnprobe_harness.backends.protocol import Exchange, Finish, Reply, Request
from attnprobe_harness.backends.served import failures, vllm_server
from attnprobe_harness.backends.served.ending import Ending, ending_of, storable
from attnprobe_harness.backends.served.http_hooks import response_hooks
from attnprobe_harness.backends.served.prompt_count import PromptCount
from attnprobe_harness.backends.served.provider import Completion, Provider
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.errors import InputError, RunStopped
from attnprobe_harness.prompts.tokenizer import Tokenizer

NO_KEY = "none"  # the SDKs insist on one, and would otherwise send the provider's own to any address
SHORTEST_KEY = 8  # a shorter one may be a word, so it is redacted in errors and not in replies
PLAIN_HEADERS = (
    "host",
    "accept",
    "accept-encoding",
    "content-type",
    "content-length",
    "user-agent",
    "anthropic-version",
)


@dataclass(frozen=True, slots=True)
class Attempt:
    reply: Reply
    failed: bool = False  # the server gave no usable completion
    stop: Exception | None = None  # no later request could do better


@dataclass(frozen=True, slots=True)
class Address:
    url: str
    key_variable: str | None
    key: str | None
    own: bool = False  # named by the entry, so the provider's environment variables are not meant for it

    def __repr__(self) -> str:
        return self.url


class Server:
    def __init__(self, entry: ModelEntry, dialect: Provider, address: Address, count: PromptCount) -> None:
        self._entry, self._dialect, self._address, self._prompt_count = entry, dialect, address, count
        self._refused: frozenset[str] = frozenset()
        self._vllm = False
        self._token_check: vllm_server.TokenCheck | None = None

    def connect(self) -> Any:
        address, entry = self._address, self._entry
        self.check_key()
        hooks = response_hooks()
        if address.own:
            hooks["request"].append(self._plain_headers)
        return self._dialect.client_class(
            base_url=address.url,
            api_key=address.key or NO_KEY,
            timeout=entry.timeout,
            max_retries=entry.max_retries,
            # A redirect would carry the key to an address that the user never named.
            http_client=self._dialect.sdk.DefaultHttpxClient(follow_redirects=False, event_hooks=hooks),
        )

    def _plain_headers(self, request: Any) -> None:
        """The SDKs add headers from the environment, which may hold another server's credentials."""
        for name in [name for name in request.headers if name not in PLAIN_HEADERS]:
            del request.headers[name]
        request.headers.update(self._dialect.key_header(self._address.key or NO_KEY))

    def check_key(self) -> None:
        variable, key = self._address.key_variable, self._address.key
        if variable and not key:
            raise InputError(f"The environment variable {variable} is not set. Put the API key in it.")
        if key and not re.fullmatch(r"[!-~]+", key):
            raise InputError(f"{variable} holds a space or a character that no API key has. Copy it again.")

    def listing(self) -> dict[str, Any]:
        """What the server says about this model, or nothing."""
        try:
            with self.connect() as client:
                text = client.with_options(max_retries=0, timeout=30).get(
                    self._dialect.models_path, cast_to=str
                )
            models = json.loads(text)["data"]
            return next((m for m in models if m["id"] == self._entry.model or len(models) == 1), {})
        except (self._dialect.sdk.APIError, ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"Cannot read the window of {self._entry.model} from {self._address.url}: "
                f"{self._redacted(str(error), is_error=True)[:200]} Start the server, or set context_window."
            ) from None

    def check_tokens(self, client: Any, request: Request, tokenizer: Tokenizer) -> None:
        """Learns whether this is vLLM, which can show its tokens, and if so refuses others than ours.

        A server that cannot be asked is left to fail, or not, on the request itself.
        """
        with suppress(InputError):
            self._vllm = vllm_server.is_vllm(self.listing())
        self._token_check = vllm_server.TokenCheck(tokenizer) if self._vllm and tokenizer.exact else None
        if self._token_check and request.prompt.spans:
            body = self._exchange(request, self._refused).request
            try:
                theirs = vllm_server.tokenize(client, self._address.url, body)
            except (self._dialect.sdk.APIError, ValueError, LookupError, TypeError):
                return
            if error := self._token_check.mismatch(request.prompt, theirs):
                raise error

    def ask(self, client: Any, request: Request) -> Attempt:
        sdk, began, refused = self._dialect.sdk, time.perf_counter(), self._refused
        exchange = self._exchange(request, refused)

        def unanswered(finish: Finish, error: str) -> Reply:
            return Reply(request, "", finish, time.perf_counter() - began, error=error, exchange=exchange)

        try:
            response = self._redacted(
                client.post(self._dialect.chat_path, body=exchange.request, cast_to=str)
            )
        except sdk.APIConnectionError as error:
            cause = self._redacted(f"{error} {error.__cause__ or ''}".strip())
            unreachable = type(error.__cause__).__name__ == "ConnectError"
            stop = RunStopped(f"Cannot reach {self._address.url}: {cause}") if unreachable else None
            return Attempt(unanswered("error", cause), failed=True, stop=stop)
        except sdk.APIStatusError as error:
            status, response = error.status_code, self._redacted(error.response.text, is_error=True)
        else:
            exchange = replace(exchange, response=response)
            try:
                return self._outcome(client, request, exchange, time.perf_counter() - began)
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                problem = f"The response is not a completion: {failures.provider_message(response)}"
                return Attempt(unanswered("error", problem), failed=True)
        exchange = replace(exchange, response=response)
        kind, message = (
            failures.classify(status, response),
            f"HTTP {status}: {failures.provider_message(response)}",
        )
        if kind == "context_overflow" or kind == "filtered":
            return Attempt(unanswered(kind, message))
        ours = [
            name
            for name in self._dialect.optional
            if name in exchange.request and name not in self._entry.params
        ]
        if name := failures.refused_parameter(status, response, ours):
            self._refused |= {name}
            return self.ask(client, request)
        return Attempt(unanswered("error", message), failed=True, stop=self._reason_to_stop(kind, message))

    def _exchange(self, request: Request, refused: frozenset[str]) -> Exchange:
        body = self._dialect.body(request, refused)
        if self._vllm:
            body = {**vllm_server.SAMPLING_OFF, "return_token_ids": bool(self._token_check) or None, **body}
        left_out = tuple(sorted(name for name in refused if body.pop(name, None) is not None))
        for name, value in self._entry.params.items():
            ours = body.get(name)
            body[name] = {**value, **ours} if isinstance(value, dict) and isinstance(ours, dict) else value
        return Exchange({name: value for name, value in body.items() if value is not None}, refused=left_out)

    def _outcome(self, client: Any, request: Request, exchange: Exchange, latency_s: float) -> Attempt:
        response = json.loads(exchange.response or "")
        completion = self._dialect.read(response)
        exchange = replace(
            exchange,
            model=storable(response.get("model")),
            prompt_tokens=_count(completion.prompt_tokens) or None,
            cached_tokens=_count(completion.cached_tokens),
            written_tokens=_count(completion.written_tokens),
        )
        ending = self._ending(client, request, completion, exchange)
        text, finish, error = ending.text, ending.finish, ending.error
        tokens, reasoning = _count(completion.completion_tokens), storable(completion.reasoning)
        ids, stop = None, None
        if self._token_check and completion.prompt_token_ids and not error:
            ids = completion.token_ids and [*map(int, completion.token_ids)]
            # Only a prompt with something placed in it has depths to get wrong.
            if request.prompt.spans and (
                stop := self._token_check.mismatch(request.prompt, completion.prompt_token_ids)
            ):
                finish, error = "error", str(stop)
        reply = Reply(request, text, finish, latency_s, tokens, ids, None, error, reasoning, exchange)
        return Attempt(replace(reply, calls=completion.calls), failed=finish == "error", stop=stop)

    def _ending(self, client: Any, request: Request, completion: Completion, exchange: Exchange) -> Ending:
        ending = ending_of(completion, request.max_tokens, request.stop, self._entry)
        ours, theirs = len(request.prompt), exchange.prompt_tokens
        server_count = partial(self._server_count, client)
        if theirs is None or not self._prompt_count.is_shortened(request, theirs, server_count):
            return ending
        return Ending(
            ending.text,
            "context_overflow",
            f"The server counted {theirs:,} of the prompt's {ours:,} tokens. It shortened the prompt, "
            "or the entry's tokenizer is not the server's.",
        )

    def _server_count(self, client: Any, request: Request) -> int | None:
        body = self._exchange(request, self._refused).request
        try:
            response = json.loads(client.post(self._dialect.chat_path, body=body, cast_to=str))
            return _count(self._dialect.read(response).prompt_tokens) or None
        except (self._dialect.sdk.APIError, ValueError, LookupError, TypeError, AttributeError):
            return None

    def _reason_to_stop(self, kind: failures.Kind, message: str) -> Exception | None:
        url, variable = self._address.url, self._address.key_variable
        if kind == "key":
            key = f"the key in {variable}" if variable else "api_key_env"
            return InputError(f"{url} answered {message}\nCheck {key}, the model's name and base_url.")
        return RunStopped(f"{url} answered {message}") if kind == "quota" else None

    def _redacted(self, text: str, is_error: bool = False) -> str:
        key = self._address.key
        if key and len(key) >= SHORTEST_KEY:
            for spelling in (key, json.dumps(key)[1:-1].replace("/", r"\/")):
                text = text.replace(spelling, "[key]")
        elif key and is_error:
            text = re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", "[key]", text)
        return text


def _count(value: Any) -> int | None:
    return None if value is None else int(value)
