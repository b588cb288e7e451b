"""The table of probes, which trials it should hold, and the tensors behind a trial's attention columns."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from attnprobe_harness.backends.protocol import Reply
from attnprobe_harness.errors import InputError
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import StoredReply, now, write_attention
from attnprobe_harness.trials.cell import Cell
from attnprobe_harness.trials.probe_sample import StoredCase, draw


def add_probe(run: RunFolder, recipe: str, reply: StoredReply, followed: Reply, with_attention: bool) -> None:
    measures: dict[str, Any] = {}
    if with_attention and followed.attention:
        write_attention(run.attention_file(reply.measurement_id, recipe), followed.attention)
        measures = followed.attention.summary()
    known = sum(token is not None for token in followed.request.forced_tokens or ())
    measures |= {"probe_tokens": known, "probe_prompt_tokens": len(followed.request.prompt)}
    if known:
        measures["probe_agreement"] = followed.matching_tokens / known
    add_measures(run, recipe, reply, measures)


def add_measures(run: RunFolder, recipe: str, reply: StoredReply, measures: Mapping[str, Any]) -> None:
    """With none, it records that the reply cannot be probed."""
    row = {"measurement_id": reply.measurement_id, "recipe": recipe, "reply_hash": reply.hash}
    run.insert("probes", {**row, "timestamp": now(), "measures": json.dumps(measures)})


def probed(run: RunFolder, recipe: str) -> set[tuple[str, str]]:
    """Each measurement's id, with the hash of the reply that was followed."""
    query = "SELECT measurement_id, reply_hash FROM probes WHERE recipe = ?"
    return {tuple(row) for folder in (run, *run.bases) for row in folder.database.execute(query, (recipe,))}


def drawn_slots(run: RunFolder, size: int | None, replies: Mapping[str, StoredReply]) -> list[StoredCase]:
    """The sample of the suite as it is now, with the cases not run yet. `replies` is `followable`."""
    tried = run.database.execute("SELECT case_id FROM cases WHERE trial_id IS NOT NULL")
    unusable = {case_id for (case_id,) in tried} - replies.keys()
    rows = run.database.execute("SELECT case_id, rule_id, arm, cell FROM cases ORDER BY rowid")
    placed = ((case_id, rule, arm, json.loads(cell)) for case_id, rule, arm, cell in rows)
    slots = [
        StoredCase(case, rule, arm, Cell.of(cell), cell["repeat"], (cell.get("turn"), cell.get("step")))
        for case, rule, arm, cell in placed
    ]
    return draw(slots, size, run.meta()["suite"]["seed"], unusable)


def followable(run: RunFolder) -> dict[str, StoredReply]:
    """By case, the replies to the very prompt that was stored. A reply that opens a conversation answers none."""
    rows = run.database.execute(
        "SELECT c.case_id, measurement_id, request_id, finish, response, tool_calls "
        "FROM cases c JOIN trials USING (trial_id) "
        "JOIN measured_replies USING (measurement_id) WHERE finish IN ('stop', 'length') "
        "AND coalesce(json_extract(c.cell, '$.step'), 1) > 0 "
        "AND coalesce(json_extract(measures, '$.server_prompt_tokens'), prompt_tokens) = prompt_tokens"
    )
    return {case_id: StoredReply(*reply) for case_id, *reply in rows}


def attention_reader(run: RunFolder) -> Callable[[str], dict[str, NDArray[np.generic]]]:
    """By measurement: the sweep's own attention, where it recorded any, or else the probe's."""
    recipe = run.meta().get("probe", {}).get("recipe", "")
    followed = dict(probed(run, recipe))

    def read(measurement_id: str) -> dict[str, NDArray[np.generic]]:
        file = run.attention_file(measurement_id)
        if not file.is_file() and measurement_id in followed:
            file = run.attention_file(measurement_id, recipe)
        if not file.is_file():
            raise InputError(f"{run.path} has no attention for this trial. `attnprobe probe` measures it.")
        try:
            return load_file(file)
        except SafetensorError as error:
            raise InputError(f"{file} is damaged: {error}") from None

    return read
