"""An outage stops a sweep after ten failures, however small the rounds in which it asks."""

from collections import deque

import numpy as np
import pytest

import attnprobe
from attnprobe.api.targets import find_target
from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.config.generation import Sampling
from attnprobe_harness.prompts.prompt import Prompt
from tests.support.loopback import Fails, Says, obeys, obeys_in_the_first
from tests.support.sweeps import suite_data


def ask_in_rounds(backend, rounds, size):
    ids = np.arange(3, dtype=np.int32)
    prompt = Prompt([{"role": "user", "content": "Hello."}], ids, ids, None, {}, "")
    for _ in range(rounds):
        list(backend.generate([Request(str(at), prompt, 8, Sampling()) for at in range(size)], deque()))


@pytest.mark.parametrize("fault", [Fails(503), Says("Half a", "error")], ids=["503", "broken off"])
@pytest.mark.parametrize("size", [1, 3, 40])
def test_failures_in_a_row_are_counted_across_calls(server, backend, size, fault):
    server.script, served = lambda call: fault, find_target(server.entry(backend), None).backend
    with pytest.raises(attnprobe.RunStopped, match="10 requests in a row failed"):
        ask_in_rounds(served, 40, size)
    assert server.count == 10
    server.script = obeys
    ask_in_rounds(served, 1, size)
    assert server.count == 10 + size


def test_an_answer_starts_the_count_again(server):
    server.script = lambda call: obeys(call) if call.number % 10 == 9 else Fails(503)
    ask_in_rounds(find_target(server.entry(), None).backend, 21, 1)
    assert server.count == 21


def test_an_adaptive_sweep_stops_at_ten(server):
    server.script = lambda call: obeys(call) if call.number < 30 else Fails(503)
    with pytest.raises(attnprobe.RunStopped, match="10 requests in a row failed"):
        attnprobe.run(suite_data(repeats=20), server.entry(concurrency=1), adaptive=True, progress=False)
    assert server.count == 30 + 10


@pytest.mark.slow
def test_a_comparison_stops_at_ten(server):
    server.script = lambda call: Fails(503) if call.body["model"] == "down" else obeys(call)
    entries = [server.entry(model=name) for name in ("up", "down")]
    with pytest.raises(attnprobe.RunStopped, match="10 requests in a row failed"):
        attnprobe.compare(entries, suite_data(), progress=False)
    assert sum(call.body["model"] == "down" for call in server.calls) == 10


def test_a_search_for_a_fix_stops_at_ten(server, tmp_path):
    server.script = obeys_in_the_first(0.3)
    server.run(suite_data(repeats=6), out=tmp_path)
    server.script, before = lambda call: Fails(503), server.count
    with pytest.raises(attnprobe.RunStopped, match="for examples failed"):
        attnprobe.fix(tmp_path, server.entry(), progress=False)
    examples = server.count - before
    assert examples < 10

    last_answered = server.count + examples
    server.script = lambda call: "Hello." if call.number < last_answered else Fails(503)
    with pytest.raises(attnprobe.RunStopped, match="10 requests in a row failed"):
        attnprobe.fix(tmp_path, server.entry(), progress=False)
    assert server.count - last_answered == 10
