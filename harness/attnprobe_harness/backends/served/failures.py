"""Classifies a server's errors, and adjusts HTTP responses so that the SDK's own retries treat them correctly."""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from typing import Any, Literal

# "key" covers a wrong API key, model name or address. It stops the run, and so does "quota".
FailureKind = Literal["key", "quota", "context_overflow", "filtered", "error"]

SHOWN_CHARACTERS = 600  # A provider's message is cut to this length.

_QUOTA = re.compile(
    r"insufficient_quota|exceeded your current quota|credit balance|billing_(error|hard_limit|not_active)"
    r"|specified \w* ?(API )?usage limits|credits are depleted",
    re.IGNORECASE,
)
# Gemini words a rate limit as OpenAI does a spent quota. Only its details say which limit was passed.
_PER_MINUTE = re.compile(r"per.?minute|retryDelay|please retry in", re.IGNORECASE)
_NOT_OVER_SOON = re.compile(r"per.?day|limit: 0\b", re.IGNORECASE)
_RETRY_DELAY = re.compile(r'"retryDelay":\s*"(\d+(?:\.\d+)?)s"')
_BAD_KEY = re.compile(r"API_KEY_INVALID|API key (not valid|expired)|pass a valid API key", re.IGNORECASE)
_OVERFLOW = re.compile(
    r"context.(length|size|window|limit)|(prompt|input) is too long|maximum (model|context) length"
    r"|input tokens exceed|request_too_large|exceeds the maximum number of tokens",
    re.IGNORECASE,
)
_FILTERED = re.compile(r"content.(filter|policy)|invalid_prompt|bio_policy|usage polic", re.IGNORECASE)
_FLAGGED = re.compile(r"flagged_input|(input|prompt) was flagged|requires moderation", re.IGNORECASE)
_BUSY = re.compile(r"rate.?limit|overloaded|too many requests", re.IGNORECASE)
_REFUSED = re.compile(
    r"unsupported|not support|deprecated|unknown|unrecogni[sz]ed|not (permitted|allowed)|may only be|unavailable",
    re.IGNORECASE,
)

DEADLINE = "attnprobe_deadline"  # An HTTP request's extensions hold its deadline under this key.


def classify(status: int, response: str) -> FailureKind:
    """Return the kind of failure that an HTTP status and its response body show."""
    # This comes first, since such a response quotes the prompt, which may match any other pattern.
    if status in (400, 403) and _FLAGGED.search(response):
        return "filtered"
    if status == 402 or _is_out_of_quota(response):
        return "quota"
    if status in (400, 403) and _FILTERED.search(response):
        return "filtered"
    if status in (401, 403, 404) or (status == 400 and _BAD_KEY.search(response)):
        return "key"
    # llama.cpp says "context size exceeded" with a 500 when its shared cache is full for the moment.
    if status == 413 or (status in (400, 422) and _OVERFLOW.search(response)):
        return "context_overflow"
    return "error"


def _is_out_of_quota(response: str) -> bool:
    """Return whether the response says that waiting a minute would not help."""
    is_rate_limit = _PER_MINUTE.search(response) and not _NOT_OVER_SOON.search(response)
    return bool(_QUOTA.search(response)) and not is_rate_limit


def status_in_body(response: str) -> int | None:
    """Return the HTTP status of a failure that a response's body reports, or None.

    A gateway that has already sent HTTP 200 can report a failure only in the body.
    """
    try:
        body = json.loads(response)
        error = body.get("error") or body["choices"][0]["error"]
        code = str(error.get("code")) if isinstance(error, dict) else ""
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    if re.fullmatch(r"[45]\d\d", code):
        return int(code)
    if _BUSY.search(str(error)):
        return 429
    if "output" in body and _FILTERED.search(code):  # The Responses API says so of a prompt that it blocks.
        return 400
    return 402 if _QUOTA.search(str(error)) else None


def refused_parameter(status: int, response: str, candidates: Iterable[str]) -> str | None:
    """Return the one of `candidates` that an error response calls unsupported, or None."""
    if status not in (400, 422) or not _REFUSED.search(response):
        return None
    # OpenAI may name the parameter only in a field of its own.
    message = " ".join([provider_message(response), *re.findall(r'"param":\s*"(\w+)"', response)])
    return next((name for name in candidates if re.search(rf"\b{name}\b", message)), None)


def provider_message(response: str) -> str:
    """Return the message in an error response, or else the response itself, as one short line."""
    return " ".join(_message_in(response).split())[:SHOWN_CHARACTERS]


def _message_in(response: str) -> str:
    try:
        body = json.loads(response)
        if isinstance(body, list):  # Gemini wraps its error in a list.
            body = body[0]
        error = body.get("error", body)
        match error:
            # OpenRouter has a message of its own, and passes on the response of the provider behind it.
            case {"message": message, "metadata": {"raw": raw}} if raw:
                return f"{message}: {_message_in(raw if isinstance(raw, str) else json.dumps(raw))}"
            case dict():
                return str(error["message"])
        return str(error)
    except (ValueError, LookupError, AttributeError, RecursionError):
        return response


def http_hooks() -> dict[str, list[Callable[[Any], None]]]:
    """Return the event hooks for the SDK's HTTP client."""
    return {"request": [_set_deadline], "response": [_read_before_deadline, _expose_failure]}


def _set_deadline(request: Any) -> None:
    """Record on an HTTP request the time by which its whole response must have arrived."""
    request.extensions[DEADLINE] = time.monotonic() + request.extensions["timeout"]["read"]


def _read_before_deadline(response: Any) -> None:
    """Read the whole response, and raise a timeout if that goes past the request's deadline.

    The HTTP library times each read alone, so a server that drips blank lines would never time out.
    """
    # The HTTP library is found from the response, since versions of the SDKs use different ones.
    http = import_module(type(response).__module__.partition(".")[0])
    request = response.request
    stream = response.stream

    class Timed(http.SyncByteStream):  # type: ignore[name-defined,misc]
        def __iter__(self) -> Iterator[bytes]:
            for chunk in stream:
                if time.monotonic() > request.extensions[DEADLINE]:
                    raise http.ReadTimeout("The response was not whole in time.", request=request)
                yield chunk

        def close(self) -> None:
            stream.close()

    response.stream = Timed()
    response.read()


def _expose_failure(response: Any) -> None:
    """Give a failure in an HTTP 200's body its real status, and tell the SDK whether and when to retry."""
    if response.status_code == 200:
        response.status_code = status_in_body(response.text) or 200
    if response.status_code == 200 or "retry-after" in response.headers:
        return
    if _is_out_of_quota(response.text):
        response.headers["x-should-retry"] = "false"
    elif delay := _RETRY_DELAY.search(response.text):
        # Gemini rounds its delay down to whole seconds.
        response.headers["retry-after"] = str(float(delay[1]) + 1)
