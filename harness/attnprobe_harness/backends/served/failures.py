"""What a server's error means for the trial and for the run."""

import json
import re
from collections.abc import Iterable
from typing import Literal

Kind = Literal["key", "quota", "context_overflow", "filtered", "error"]

SHOWN_CHARACTERS = 600

_QUOTA = re.compile(
    r"insufficient_quota|exceeded your current quota|credit balance|billing_(error|hard_limit|not_active)"
    r"|specified \w* ?(API )?usage limits",
    re.IGNORECASE,
)
_OVERFLOW = re.compile(
    r"context.(length|size|window|limit)|(prompt|input) is too long|maximum (model|context) length"
    r"|input tokens exceed|request_too_large",
    re.IGNORECASE,
)
_FILTERED = re.compile(r"content.(filter|policy)|invalid_prompt|usage polic", re.IGNORECASE)
_FLAGGED = re.compile(r"flagged_input|(input|prompt) was flagged|requires moderation", re.IGNORECASE)
_BUSY = re.compile(r"rate.?limit|overloaded|too many requests", re.IGNORECASE)
_REFUSED = re.compile(
    r"unsupported|not support|deprecated|unknown|unrecogni[sz]ed|not (permitted|allowed)|may only be|unavailable",
    re.IGNORECASE,
)


def classify(status: int, response: str) -> Kind:
    if status in (400, 403) and _FLAGGED.search(response):  # first, since such a response quotes the prompt
        return "filtered"
    if status == 402 or _QUOTA.search(response):
        return "quota"
    if status in (400, 403) and _FILTERED.search(response):
        return "filtered"
    if status in (401, 403, 404):
        return "key"
    # llama.cpp says "context size exceeded" with a 500 when its shared cache is full for the moment.
    if status == 413 or (status in (400, 422) and _OVERFLOW.search(response)):
        return "context_overflow"
    return "error"


def status_in_body(response: str) -> int | None:
    """A gateway that has already sent HTTP 200 can report a failure only in the body."""
    try:
        body = json.loads(response)
        error = body.get("error") or body["choices"][0]["error"]
        code = str(error.get("code")) if isinstance(error, dict) else ""
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    if re.fullmatch(r"[45]\d\d", code):
        return int(code)
    return 429 if _BUSY.search(str(error)) else 402 if _QUOTA.search(str(error)) else None


def refused_parameter(status: int, response: str, candidates: Iterable[str]) -> str | None:
    if status not in (400, 422) or not _REFUSED.search(response):
        return None
    message = provider_message(response)
    return next((name for name in candidates if re.search(rf"\b{name}\b", message)), None)


def provider_message(response: str) -> str:
    try:
        body = json.loads(response)
        error = body.get("error", body)
        message = error["message"] if isinstance(error, dict) else error
    except (ValueError, LookupError, AttributeError, RecursionError):
        message = response
    return " ".join(str(message).split())[:SHOWN_CHARACTERS]
