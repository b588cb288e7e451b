"""The table of probes, which trials it should hold, and the tensors behind a trial's attention columns."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from harness.backends.protocol import Followed
from harness.errors import InputError
from harness.runs.folder import RunFolder
from harness.runs.replies import now, write_attention
from harness.runs.sample import Slot


def add_probe(run: RunFolder, recipe: str, followed: Followed, with_attention: bool) -> None:
    request = followed.request
    measures: dict[str, Any] = {}
    if with_attention:
        write_attention(run.attention_file(request.id, recipe), followed.attention)
        measures = followed.attention.summary()
    measures |= {"probe_tokens": len(request.given)}
    if request.given:
        measures["probe_agreement"] = followed.same_tokens / len(request.given)
    row = {"request_id": request.id, "recipe": recipe, "timestamp": now(), "measures": json.dumps(measures)}
    run.insert("probes", row)


def probed(run: RunFolder, recipe: str) -> set[str]:
    query = "SELECT request_id FROM probes WHERE recipe = ?"
    return {row[0] for folder in (run, *run.bases) for row in folder.database.execute(query, (recipe,))}


def followable(run: RunFolder, slots: Iterable[Slot]) -> dict[str, Slot]:
    """By request id, those with a reply to the very prompt that was stored."""
    rows = run.database.execute(
        "SELECT c.case_id, request_id FROM cases c JOIN trials USING (trial_id) JOIN replies USING (request_id) "
        "WHERE finish IN ('stop', 'length') "
        "AND coalesce(json_extract(measures, '$.server_prompt_tokens'), prompt_tokens) = prompt_tokens"
    )
    requests, found = dict(rows), dict[str, Slot]()
    for slot in slots:
        if slot.case_id in requests:
            found.setdefault(requests[slot.case_id], slot)
    return found


def read_attention(run: RunFolder, request_id: str) -> dict[str, NDArray[np.generic]]:
    """The sweep's own, where it recorded any."""
    file, recipe = run.attention_file(request_id), run.meta().get("probe", {}).get("recipe", "")
    if not file.is_file() and request_id in probed(run, recipe):
        file = run.attention_file(request_id, recipe)
    if not file.is_file():
        raise InputError(f"{run.path} has no attention for this trial. `attnprobe probe` measures it.")
    try:
        return load_file(file)
    except SafetensorError as error:
        raise InputError(f"{file} is damaged: {error}") from None
