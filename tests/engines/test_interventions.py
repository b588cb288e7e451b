"""Interventions that share a cache, against `AttentionProbe` on each whole prompt alone."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from attnprobe import AttentionProbe
from attnprobe_harness.backends.protocol import Intervention
from tests.engines.test_engine import as_tensor, make_requests, replies
from tests.tiny_models import FAMILIES, build

EXPECT = (11, 12, 13)


pytestmark = pytest.mark.usefixtures("small_chunks")


def intervened(layers):
    """Plain, hidden and plain again on overlapping contexts, so that a wrongly reused prefix shows."""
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


@pytest.mark.parametrize("family", FAMILIES)
def test_each_branch_gets_its_own_intervention_and_no_other(family):
    assert_interventions_equal_the_probe(build(family), intervened(2))


def assert_interventions_equal_the_probe(model, requests):
    found = replies(model, requests)
    for request in requests:
        reply, ids, plan = found[request.id], request.prompt.token_ids.tolist(), request.intervention
        with probe_for(model, request) as probe:
            logits = model(as_tensor(ids + reply.token_ids[:-1])).logits[0, len(ids) - 1 :]
        assert reply.token_ids == logits.argmax(-1).tolist()
        assert reply.doubt == pytest.approx(-logits.log_softmax(-1).amax(-1).mean().item(), abs=1e-4)
        mass = probe.mass["rule"][0, ..., : max(plan.rows, 1)]
        np.testing.assert_allclose(reply.attention.prompt["rule"], mass[..., -1], atol=1e-5)
        if plan.traced:
            np.testing.assert_allclose(reply.attention.rows["rule"], mass, atol=1e-5)
        with probe_for(model, request):
            chances = model(as_tensor(ids + list(EXPECT[:-1]))).logits[0, -3:].softmax(-1)
        assert reply.expect_probability == pytest.approx(chances[range(3), EXPECT].prod().item(), rel=1e-3)


def moving():
    """Branches of one pack that move other spans, or none, or that bias some heads alone."""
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


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_each_branch_reads_its_own_moved_keys(family):
    assert_interventions_equal_the_probe(build(family), moving())
