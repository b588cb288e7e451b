"""Mends a response before the provider's SDK sees it, so that the SDK's own retries do the right thing."""

import time
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from attnprobe_harness.backends.served import failures

DEADLINE = "attnprobe_deadline"


def response_hooks() -> dict[str, list[Callable[[Any], None]]]:
    return {"request": [_start_the_clock], "response": [_read_in_time, _show_the_failure]}


def _start_the_clock(request: Any) -> None:
    request.extensions[DEADLINE] = time.monotonic() + request.extensions["timeout"]["read"]


def _read_in_time(response: Any) -> None:
    """The HTTP library times each read alone, so a server that drips blank lines would never time out."""
    http = import_module(type(response).__module__.partition(".")[0])  # the SDKs' versions differ in theirs
    request, stream = response.request, response.stream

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


def _show_the_failure(response: Any) -> None:
    if response.status_code == 200:
        response.status_code = failures.status_in_body(response.text) or 200
    if "insufficient_quota" in response.text and "retry-after" not in response.headers:
        response.headers["x-should-retry"] = "false"
