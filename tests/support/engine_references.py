"""Requests for the transformers engine, and the references that its replies and attention must equal."""

import math
from collections import deque
from dataclasses import replace

import numpy as np
import pytest
import torch

from attnprobe import AttentionProbe
from attnprobe.engines.transformers_engine import TransformersEngine
from attnprobe_harness.backends.protocol import Intervention, Request
from attnprobe_harness.config.generation import Sampling
from attnprobe_harness.prompts.prompt import Prompt
from tests.support.tiny_models import DEVICE, WINDOW, eager_mass

GREEDY = Sampling()


class Numbers:
    """A tokenizer that spells each token as its number."""

    eos_token_id = 2

    def __init__(self, names=None):
        self.names = names or {}

    def decode(self, tokens, **_):
        return "".join(self.names.get(token, f"[{token}]") for token in tokens)


def make_requests(forks=(3, 20, 18, 33, 5), length=40, max_tokens=WINDOW + 3, sampling=GREEDY):
    """Return three questions on each of several contexts, which leave one shared prefix at `forks`."""
    random = np.random.default_rng(1)
    prefix, requests = random.integers(3, 97, length), []
    for fork in forks:
        context = np.concatenate([prefix[:fork], random.integers(3, 97, length - fork)]).astype(np.int32)
        for size in (4, 1, 9):
            spans = {"rule": [(fork, fork + 4)], "question": [(length - 1, length + size)], "sink": [(0, 1)]}
            prompt = Prompt([], context, random.integers(3, 97, size).astype(np.int32), fork, spans, "")
            requests.append(Request(str(len(requests)), prompt, max_tokens, sampling, seed=len(requests)))
    return requests


def replies(model, requests, tokenizer=None, **settings):
    """Run the requests on a fresh engine, and return the replies by request id."""
    engine = TransformersEngine(lambda: model, tokenizer or Numbers(), **settings)
    return {reply.request.id: reply for reply in engine.generate(requests, deque())}


def as_tensor(ids):
    return torch.tensor([list(ids)], dtype=torch.long, device=DEVICE)


def assert_mass(recorded, expected):
    assert recorded.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(recorded[name], expected[name], atol=1e-5, rtol=0)


def assert_replies_equal_the_references(model, requests):
    """Check the engine's tokens against `generate`, and its mass against eager attention."""
    found = replies(model, requests)
    for request in requests:
        reply, ids = found[request.id], as_tensor(request.prompt.token_ids)
        whole = model.generate(ids, max_new_tokens=request.max_tokens, do_sample=False)
        assert reply.token_ids == whole[0, ids.shape[1] :].tolist()
        assert reply.finish == ("stop" if reply.token_ids[-1] == 2 else "length")
        mass, last = eager_mass(model, whole[:, :-1], request.prompt.spans)[0], ids.shape[1] - 1
        assert_mass(reply.attention.prompt, {name: rows[0, ..., last] for name, rows in mass.items()})
        during = {name: rows[0, ..., last + 1 :].mean(-1) for name, rows in mass.items()}
        assert_mass(reply.attention.reply, during if len(reply.token_ids) > 1 else {})


def teacher_forced(model, requests):
    """Return the replies with every request teacher-forced, on no tokens if it gives none."""
    return replies(
        model, [replace(request, forced_tokens=request.forced_tokens or ()) for request in requests]
    )


def assert_teacher_forcing_equals_eager_attention(model):
    random, requests = np.random.default_rng(2), make_requests(forks=(20, 3))
    own = replies(model, requests)
    for at, size in enumerate([WINDOW + 3, 1, 7, 2, 0, 9]):
        # It starts as the model would, goes its own way, and has an end token in the middle.
        given = [*own[str(at)].token_ids[:3], *random.integers(3, 97, 3), 2, *random.integers(3, 97, 9)]
        requests[at] = replace(requests[at], forced_tokens=tuple(map(int, given[:size])))
    found = teacher_forced(model, requests)
    for request in requests:
        result, last = found[request.id], len(request.prompt) - 1
        ids = as_tensor([*request.prompt.token_ids, *request.forced_tokens[:-1]])
        mass, logits = eager_mass(model, ids, request.prompt.spans)
        choices = logits[0, last:].argmax(-1).tolist()
        assert result.matching_tokens == sum(
            a == b for a, b in zip(choices, request.forced_tokens, strict=False)
        )
        assert_mass(result.attention.prompt, {name: rows[0, ..., last] for name, rows in mass.items()})
        during = {name: rows[0, ..., last + 1 :].mean(-1) for name, rows in mass.items()}
        assert_mass(result.attention.reply, during if len(request.forced_tokens) > 1 else {})


def passes_made(model, requests):
    """Return each reply's tokens by request id, and the number of rows in each forward pass."""
    sizes = []
    with model.get_input_embeddings().register_forward_hook(lambda _, ids, out: sizes.append(ids[0].numel())):
        return {name: reply.token_ids for name, reply in replies(model, requests).items()}, sizes


EXPECT = (11, 12, 13)


def requests_with_interventions(layers):
    """Return requests that hide nothing, a span, and nothing again, so that a wrongly reused prefix shows."""
    random, requests = np.random.default_rng(0), []
    for index, request in enumerate(make_requests(forks=(33, 34, 20, 35), max_tokens=4)):
        fork, rows = request.prompt.position, len(request.prompt.tail)
        spans = {
            **request.prompt.spans,
            "placebo": [(fork - 4, fork)],
            "filler": [(2, fork - 1), (fork + 4, 40 + (rows > 1))],
        }
        target = random.uniform(0.01, 0.9, (layers, 4, rows)).astype(np.float32)
        target[0, 1] = np.nan
        plans = {
            0: [Intervention(rows=rows, traced=True), Intervention("placebo", rows, target=target)],
            3: [Intervention("rule", rows, target=target), Intervention("placebo", rows, bias=-math.inf)],
        }.get(index % 9, [Intervention("rule", rows, bias=3.0)])
        if index // 3 in (1, 2):
            plans = [Intervention("rule" if rows == 9 else "filler", hidden=True)]
        elif rows == 9:
            plans = [
                *plans,
                Intervention("rule", 5, target=target[..., 4:]),
                Intervention(rows=7, traced=True),
            ]
        for plan in plans:
            prompt, plan = replace(request.prompt, spans=spans), replace(plan, expect=EXPECT)
            requests.append(replace(request, id=str(len(requests)), prompt=prompt, intervention=plan))
    return requests


def probe_for(model, request):
    """Return the `AttentionProbe` that applies the request's intervention to its whole prompt."""
    plan, length = request.intervention, len(request.prompt)
    settings = {"bias": {plan.span: plan.bias}, "bias_from": length - plan.rows}
    if plan.heads:
        settings["bias"][plan.span] = torch.zeros(2, 4).index_put(
            tuple(torch.tensor(plan.heads).T), torch.tensor(plan.bias)
        )
    if plan.moved:
        settings["near"] = dict([plan.moved])
    if plan.hidden:
        settings = {"bias": {plan.span: -math.inf}}
    elif plan.target is not None:
        settings = {"target": {plan.span: torch.from_numpy(plan.target)}}
    return AttentionProbe(model, request.prompt.spans, max(plan.rows, 1), prompt_length=length, **settings)


def assert_interventions_equal_the_probe(model, requests):
    """Check interventions that share a cache against the probe on each prompt alone."""
    found = replies(model, requests)
    for request in requests:
        reply, ids, plan = found[request.id], request.prompt.token_ids.tolist(), request.intervention
        with probe_for(model, request) as probe:
            logits = model(as_tensor(ids + reply.token_ids[:-1])).logits[0, len(ids) - 1 :]
        assert reply.token_ids == logits.argmax(-1).tolist()
        assert reply.min_entropy == pytest.approx(-logits.log_softmax(-1).amax(-1).mean().item(), abs=1e-4)
        mass = probe.mass["rule"][0, ..., : max(plan.rows, 1)]
        np.testing.assert_allclose(reply.attention.prompt["rule"], mass[..., -1], atol=1e-5)
        if plan.traced:
            np.testing.assert_allclose(reply.attention.rows["rule"], mass, atol=1e-5)
        with probe_for(model, request):
            chances = model(as_tensor(ids + list(EXPECT[:-1]))).logits[0, -3:].softmax(-1)
        assert reply.expect_probability == pytest.approx(chances[range(3), EXPECT].prod().item(), rel=1e-3)


def requests_with_moved_keys():
    """Return requests of one prefix group that move different spans, or none, or that bias only some heads."""
    requests = []
    for request in make_requests(forks=(9, 20), max_tokens=4):
        fork, rows = request.prompt.position, len(request.prompt.tail)
        prompt = replace(request.prompt, spans={**request.prompt.spans, "placebo": [(fork - 4, fork)]})
        for plan in (
            Intervention(rows=rows, moved=("rule", 11)),
            Intervention("placebo", rows, bias=-math.inf, moved=("rule", 7)),
            Intervention(rows=rows, moved=("placebo", 11)),
            Intervention(rows=rows, bias=3.0, heads=((0, 1), (1, 3))),
        ):
            requests.append(
                replace(
                    request, id=str(len(requests)), prompt=prompt, intervention=replace(plan, expect=EXPECT)
                )
            )
    return requests
