"""Gemini's and OpenRouter's own ways to fail each get their right status and message."""

import json
import time

import pytest

from attnprobe import InputError, RunStopped
from tests.support.loopback import Fails, obeys
from tests.support.sweeps import small

SUITE = small({"questions": "The door code?"}, depths="0%", controls=False)
OUT_OF_QUOTA = "You exceeded your current quota, please check your plan and billing details."


def gemini(status, message, *details):
    return Fails(status, body=[{"error": {"code": status, "message": message, "details": details}}])


def over_limit(*periods):
    violations = [{"quotaId": f"GenerateRequestsPer{period}PerProjectPerModel"} for period in periods]
    return gemini(429, OUT_OF_QUOTA, {"violations": violations}, {"retryDelay": "0s"})


def openrouter(message):
    raw = json.dumps({"error": {"message": message}})
    return Fails(
        400, body={"error": {"message": "Provider returned error", "code": 400, "metadata": {"raw": raw}}}
    )


def test_geminis_limit_for_a_minute_is_waited_out_and_never_stops_the_run(server):
    times = []

    def script(call):
        times.append(time.monotonic())
        return over_limit("Minute") if call.number < 2 else obeys(call)

    server.script = script
    assert server.run(SUITE, max_retries=1)["status"].tolist() == ["error", "ok"]
    assert times[1] - times[0] >= 1  # The SDK's own first wait is at most half a second.


@pytest.mark.parametrize(
    ("failure", "stop"),
    [
        (over_limit("Minute", "Day"), RunStopped),
        (
            gemini(400, "API key not valid. Please pass a valid API key.", {"reason": "API_KEY_INVALID"}),
            InputError,
        ),
    ],
)
def test_geminis_limit_for_a_day_and_a_bad_key_stop_the_run_at_once(server, failure, stop):
    server.script = lambda call: failure
    with pytest.raises(stop) as raised:
        server.run(SUITE, max_retries=2)
    assert server.count == 1
    assert f"HTTP {failure.status}: {failure.body[0]['error']['message']}" in str(raised.value)


@pytest.mark.parametrize(
    ("failure", "status"),
    [
        (
            gemini(400, "The input token count (9) exceeds the maximum number of tokens allowed (8)."),
            "context_overflow",
        ),
        ({"choices": [{"index": 0, "finish_reason": "content_filter: PROHIBITED_CONTENT"}]}, "filtered"),
    ],
)
def test_geminis_overflow_and_filter_are_no_plain_errors(server, failure, status):
    server.script = lambda call: failure
    assert set(server.run(SUITE)["status"]) == {status}


def test_the_cause_behind_openrouter_is_shown_and_acted_on(server):
    server.script = lambda call: openrouter(
        "Unsupported parameter: temperature" if "temperature" in call.body else "Region closed."
    )
    assert set(server.run(SUITE)["error"]) == {"HTTP 400: Provider returned error: Region closed."}
