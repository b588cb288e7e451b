"""Runs stored prompts again to read what a run does not keep: the last row's attention by token, or by value.

The last row is the attention of the prompt's last token, where the reply starts. "By value" weighs each token by the
norm of its value vector. A span is a named part of the prompt, and its mass is the share of attention on it. A case
is one planned question, and a `Target` is the model to run.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnprobe.attention.layer import LayerCall
from attnprobe.attention.spans import SpanTable
from attnprobe_harness.backends.protocol import Request, Target
from attnprobe_harness.errors import InputError
from attnprobe_harness.explain.interventions import HeadGrid
from attnprobe_harness.explain.settings import Heads
from attnprobe_harness.runs.probing import LoggedRequests
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.probes import probe_sample_cases, probeable_replies
from attnprobe_harness.store.requests import teacher_forcing_requests

# Where spans overlap, a token takes the name of the later one here.
SPAN_ORDER = ("filler", "payload", "question", "sink", "rule")

LayerReader = Callable[[Request, LayerCall], Tensor]


@runtime_checkable
class LastRowBackend(Protocol):
    """A backend that can show each layer's attention call for a prompt's last row."""

    def last_rows(
        self, requests: Iterable[Request], read: LayerReader
    ) -> Iterator[tuple[Request, dict[int, Tensor]]]:
        """Yield each request with what `read` returned for each layer."""

    def close(self) -> None:
        """Let go of the model."""


@runtime_checkable
class TokenDecoder(Protocol):
    """A tokenizer that can spell a single token."""

    def decode(self, token: int, /) -> str:
        """Return the token's text."""


def span_masses(
    run: RunFolder, target: Target, case_ids: Collection[str], span: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each case's measurement id, with `layers` and the value-weighted `prompt/SPAN`, [layers, heads]."""

    def read(request: Request, call: LayerCall) -> Tensor:
        members = SpanTable({span: request.prompt.spans[span]}).members(call.mask.keys, call.key.device)
        rows = call.query.shape[2]
        return call.span_mass(slice(rows - 1, rows), members, by_value=True)[0, :, 0, 0].cpu()

    requests = (
        request for request in _stored_requests(run, target, case_ids) if span in request.prompt.spans
    )
    for request, by_layer in _read_last_rows(target, requests, read):
        masses = torch.stack(list(by_layer.values())).numpy()
        yield request.id, {"layers": np.array(list(by_layer)), f"prompt/{span}": masses}


def token_table(
    run: RunFolder, target: Target, case_id: str, heads: Heads | None, by_value: bool
) -> pd.DataFrame:
    """Return one row for each token of a trial's prompt, with the mean attention that the last row pays to it.

    The mean is over `heads`, which are (layer, head) pairs, or over all heads.
    """
    tokenizer = target.tokenizer
    if not isinstance(tokenizer, TokenDecoder):
        raise _needs_local_weights(target)
    requests = list(_stored_requests(run, target, [case_id]))
    if not requests:
        raise InputError(
            "This trial's prompt cannot be read again: it has no reply, or does not fit the model."
        )
    heads_per_layer = 0

    def read(_: Request, call: LayerCall) -> Tensor:
        nonlocal heads_per_layer
        heads_per_layer = call.query.shape[1]
        chosen = [head for head in range(heads_per_layer) if heads is None or (call.layer, head) in heads]
        # The heads are summed here, so that a layer leaves only one number for each token.
        return call.last_row(by_value)[0][chosen].sum(dim=0).cpu()

    ((request, by_layer),) = _read_last_rows(target, requests, read)
    if heads:
        head_count = len(HeadGrid(list(by_layer), heads_per_layer).indices(heads))
    else:
        head_count = len(by_layer) * heads_per_layer
    ids = request.prompt.token_ids
    mean_mass = sum(by_layer.values(), torch.zeros(len(ids))) / head_count
    return pd.DataFrame(
        {
            "position": np.arange(len(ids)),
            "token_id": ids,
            "text": pd.Series(ids).map({token: tokenizer.decode(token) for token in set(ids.tolist())}),
            "span": _span_names(request),
            "mass": mean_mass.numpy().astype(float),
        }
    )


def _span_names(request: Request) -> NDArray[Any]:
    """Return the name of the span that each of the prompt's tokens is in, or "other"."""
    names = np.full(len(request.prompt), "other", dtype=object)
    for name in SPAN_ORDER:
        for start, stop in request.prompt.spans.get(name, ()):
            names[start:stop] = name
    return names


def _stored_requests(run: RunFolder, target: Target, case_ids: Collection[str]) -> Iterator[Request]:
    """Rebuild the requests of those of the cases that have a stored reply."""
    replies = probeable_replies(run)
    slots = {
        replies[slot.case_id]: slot
        for slot in probe_sample_cases(run, None, replies)
        if slot.case_id in case_ids and slot.case_id in replies
    }
    if run.description().entry.logged:
        return iter(LoggedRequests(run, slots, target))
    return teacher_forcing_requests(run, slots, target.tokenizer)


def _read_last_rows(
    target: Target, requests: Iterable[Request], read: LayerReader
) -> Iterator[tuple[Request, dict[int, Tensor]]]:
    """Run each prompt, yield its request with what `read` returns for each layer, and then unload the model."""
    backend = target.backend
    if not isinstance(backend, LastRowBackend):
        raise _needs_local_weights(target)
    with closing(backend):
        yield from backend.last_rows(requests, read)


def _needs_local_weights(target: Target) -> InputError:
    return InputError(f"{target.name} shows no attention. Name a model with local weights.")
