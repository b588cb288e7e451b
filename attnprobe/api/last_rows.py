"""Reads what a run did not store of the attention where a reply starts: by token, or weighted by value."""

from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnprobe.attention.layer import LayerCall
from attnprobe.attention.spans import SpanTable
from attnprobe.engines.transformers_engine import TransformersEngine
from attnprobe_harness.backends.protocol import Request, Target
from attnprobe_harness.errors import InputError
from attnprobe_harness.explain.interventions import HeadGrid
from attnprobe_harness.explain.settings import Heads
from attnprobe_harness.prompts.huggingface import HuggingFaceTokenizer
from attnprobe_harness.runs.logged_requests import LoggedRequests
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.probes import drawn_slots, followable
from attnprobe_harness.store.requests import requests_to_follow

# Where spans overlap, a token takes the name of the later one here.
SPAN_ORDER = ("filler", "payload", "question", "sink", "rule")


def span_masses(
    run: RunFolder, target: Target, case_ids: Collection[str], span: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    """By measurement, as `load_attention` would give them, but weighted by value."""

    def read(request: Request, call: LayerCall) -> Tensor:
        members = SpanTable({span: request.prompt.spans[span]}).members(call.mask.keys, call.key.device)
        rows = call.query.shape[2]
        return call.span_mass(slice(rows - 1, rows), members, by_value=True)[0, :, 0, 0].cpu()

    requests = (request for request in _requests(run, target, case_ids) if span in request.prompt.spans)
    for request, layers in _last_rows(target, requests, read):
        yield (
            request.id,
            {"layers": np.array([*layers]), f"prompt/{span}": torch.stack([*layers.values()]).numpy()},
        )


def token_table(
    run: RunFolder, target: Target, case_id: str, heads: Heads | None, by_value: bool
) -> pd.DataFrame:
    if not (requests := list(_requests(run, target, [case_id]))):
        raise InputError(
            "This trial's prompt cannot be read again: it has no reply, or does not fit the model."
        )
    width = 0

    def read(_: Request, call: LayerCall) -> Tensor:
        nonlocal width
        rows, width = call.last_row(by_value)[0], call.query.shape[1]
        chosen = [head for head in range(width) if heads is None or (call.layer, head) in heads]
        return rows[chosen].sum(dim=0).cpu()  # so that a layer leaves one number a token

    ((request, layers),) = _last_rows(target, iter(requests), read)
    count = len(HeadGrid([*layers], width).indices(heads)) if heads else len(layers) * width
    ids, tokenizer = request.prompt.token_ids, target.tokenizer
    assert isinstance(tokenizer, HuggingFaceTokenizer)
    return pd.DataFrame(
        {
            "position": np.arange(len(ids)),
            "token_id": ids,
            "text": pd.Series(ids).map({token: tokenizer.decode(token) for token in set(ids.tolist())}),
            "span": _span_names(request),
            "mass": (sum(layers.values(), torch.zeros(len(ids))) / count).numpy().astype(float),
        }
    )


def _span_names(request: Request) -> NDArray[Any]:
    names = np.full(len(request.prompt), "other", dtype=object)
    for name in SPAN_ORDER:
        for start, stop in request.prompt.spans.get(name, ()):
            names[start:stop] = name
    return names


def _requests(run: RunFolder, target: Target, case_ids: Collection[str]) -> Iterator[Request]:
    replies = followable(run)
    slots = {
        replies[slot.case_id]: slot
        for slot in drawn_slots(run, None, replies)
        if slot.case_id in case_ids and slot.case_id in replies
    }
    if run.description().entry.logged:
        return iter(LoggedRequests(run, slots, target))
    return requests_to_follow(run, slots, target.tokenizer)


def _last_rows(
    target: Target, requests: Iterator[Request], read: Callable[[Request, LayerCall], Tensor]
) -> Iterator[tuple[Request, dict[int, Tensor]]]:
    assert isinstance(target.backend, TransformersEngine)
    with closing(target.backend):
        yield from target.backend.last_rows(requests, read)
