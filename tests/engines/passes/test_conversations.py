"""Live conversations advance together, each on a cache that keeps its replies, and equal `generate`."""

from collections import deque

import numpy as np
import pytest

from attnprobe.engines.passes import self_check
from attnprobe.engines.transformers_engine import TransformersEngine
from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.prompts.prompt import Prompt
from tests.support.engine_references import GREEDY, Numbers, as_tensor, assert_mass
from tests.support.tiny_models import HYBRIDS, SHARED_KEYS, build, eager_mass

SPANS = {"rule": [(2, 6)]}


def request_for(name, tokens, conversation=None):
    ids = np.array(tokens, np.int32)
    return Request(name, Prompt([], ids[:-2], ids[-2:], 2, SPANS, ""), 7, GREEDY, conversation=conversation)


def hold(model, with_branches, conversations=3, turns=4):
    """Return every reply, the finished conversations' tokens, and the number of tokens that were computed."""
    random = np.random.default_rng(0)
    engine, computed, replies = TransformersEngine(lambda: model, Numbers()), [], []
    list(engine.generate([request_for("load", [5] * 9)], deque()))
    engine.report_work(computed.append)
    system = random.integers(3, 97, 10).tolist()
    histories = {f"chat {number}": system.copy() for number in range(conversations)}
    for turn in range(turns):
        requests = []
        for name, history in histories.items():
            if with_branches and turn == 2:
                del history[12:16]  # This is what compaction does.
            if with_branches:
                requests.append(request_for("question", [*history, 7, 8, 9]))
            history += random.integers(3, 97, random.integers(3, 9)).tolist()
            requests.append(request_for(name, history, conversation=name))
        for reply in engine.generate(requests, deque()):
            replies.append(reply)
            if reply.request.conversation:
                histories[reply.request.id] += reply.token_ids
    return replies, sum(map(len, histories.values())), sum(computed)


def assert_equal_to_generate(model, replies):
    for reply in replies:
        ids = as_tensor(reply.request.prompt.token_ids)
        whole = model.generate(ids, max_new_tokens=7, do_sample=False)
        assert reply.token_ids == whole[0, ids.shape[1] :].tolist()
        mass = eager_mass(model, ids, SPANS)[0]
        assert_mass(reply.attention.prompt, {"rule": mass["rule"][0, ..., -1]})


@pytest.mark.parametrize("family", ["llama", "gemma3", next(iter(SHARED_KEYS)), next(iter(HYBRIDS))])
def test_conversations_with_branches_and_compaction_equal_generate(family):
    model = build(family)
    assert_equal_to_generate(model, hold(model, with_branches=True)[0])


@pytest.mark.parametrize(("family", "conversations"), [("llama", 3), ("gemma3", 3), (next(iter(HYBRIDS)), 1)])
def test_no_token_of_a_conversation_is_computed_twice(family, conversations):
    model = build(family)
    replies, finished, computed = hold(model, with_branches=False, conversations=conversations)
    assert computed <= finished
    assert_equal_to_generate(model, replies)


@pytest.mark.parametrize("slots", [40, 120])
def test_conversations_that_outgrow_the_room_for_caches_still_equal_generate(monkeypatch, slots):
    monkeypatch.setattr(self_check, "MAX_BATCH_SLOTS", slots)
    model = build("llama")
    assert_equal_to_generate(model, hold(model, with_branches=True)[0])
