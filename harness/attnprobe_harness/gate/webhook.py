"""Posts a message to a webhook. Its address is a secret, so no error repeats it."""

import json
import re
import urllib.request
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError

from attnprobe_harness.errors import InputError

SECONDS = 15


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow with a GET and no message, and call that a success."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def check_address(url: str) -> None:
    if not re.fullmatch(r"(?i)https?://[!-~]+", url):
        raise InputError("The webhook must be an http:// or https:// address.")


def post(url: str, message: dict[str, object]) -> str | None:
    """Returns what went wrong."""
    try:
        request = urllib.request.Request(
            url, json.dumps(message).encode(), {"Content-Type": "application/json"}
        )
        urllib.request.build_opener(_NoRedirects).open(request, timeout=SECONDS).close()
    except HTTPError as error:
        error.close()
        return f"it answered {error.code}"
    except (OSError, HTTPException, ValueError) as error:
        return type(getattr(error, "reason", error)).__name__
    return None
