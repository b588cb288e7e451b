"""The table of replies: each request and what came back, whole."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from attnprobe_harness.backends.attention import Attention
from attnprobe_harness.backends.protocol import Reply, Target
from attnprobe_harness.files import replacing
from attnprobe_harness.hashing import digest
from attnprobe_harness.prompts.tokenizer import TokenIds
from attnprobe_harness.runs.reading import Reading
from attnprobe_harness.store import chunks
from attnprobe_harness.store.folder import RunFolder

RETRIED = ("error", "context_overflow")  # no reply, and perhaps one once the server is mended


@dataclass(frozen=True, slots=True)
class Stored:
    request_id: str
    finish: str
    response: str | None

    @property
    def answered(self) -> bool:
        return has_answer(self.finish, self.response)

    @property
    def hash(self) -> str:
        return digest(self.finish, self.response)


def has_answer(finish: str, response: str | None) -> bool:
    return finish == "stop" or (finish == "length" and bool(response))


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def find_reply(run: RunFolder, request_id: str) -> Stored | None:
    query = (
        f"SELECT request_id, finish, response FROM replies WHERE request_id = ? AND finish NOT IN {RETRIED}"
    )
    row = run.database.execute(query, (request_id,)).fetchone()
    if row:
        return Stored(*row)
    for base in run.bases:
        if stored := find_reply(base, request_id):
            with run.database:
                copy_reply(base, run, request_id, {})
            return stored
    return None


def add_reply(
    run: RunFolder,
    reply: Reply,
    reading: Reading,
    target: Target,
    cost: float | None,
    extra: Mapping[str, object] | None = None,
) -> Stored:
    request, prompt, exchange = reply.request, reply.request.prompt, reply.exchange
    measures: dict[str, Any] = {"cached_tokens": reply.cached_tokens}
    if reply.attention is not None:
        write_attention(run.attention_file(request.id), reply.attention)
        measures = reply.attention.summary()
    elif exchange is not None:
        measures = {
            "served_model": exchange.model,
            "server_prompt_tokens": exchange.prompt_tokens,
            "cached_tokens": exchange.cached_tokens,
            "cost": cost,
            "refused_parameters": ", ".join(exchange.refused) or None,
        }
    row = {
        "request_id": request.id,
        "timestamp": now(),
        "model_version": exchange.model
        if exchange and exchange.model and not target.tagged
        else target.version,
        **asdict(reading),
        "position": prompt.position,
        "prompt_tokens": len(prompt),
        "completion_tokens": reply.completion_tokens,
        "latency_s": reply.latency_s,
        "measures": json.dumps({**measures, **(extra or {})}),
        "detail": json.dumps(_detail(run, reply, target.tokenizer.exact), separators=(",", ":")),
    }
    run.insert("replies", row)
    return Stored(request.id, reading.finish, reading.response)


def write_attention(file: Path, attention: Attention) -> None:
    _write_durably(file, save(attention.tensors()))


def _write_durably(file: Path, data: bytes) -> None:
    """On disk before the row that vouches for it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as output:
        output.write(data)


def read_detail(run: RunFolder, request_id: str) -> dict[str, Any]:
    detail: dict[str, Any] = chunks.unpack(run.database, packed_detail(run, request_id))
    if "token_ids" in detail:
        detail["token_ids"] = prompt_ids(run, detail).tolist()
    return detail


def packed_detail(run: RunFolder, request_id: str) -> dict[str, Any]:
    """With chunk ids in place of the prompt."""
    query = "SELECT detail FROM replies WHERE request_id = ?"
    return json.loads(run.database.execute(query, (request_id,)).fetchone()[0])


def prompt_ids(run: RunFolder, detail: dict[str, Any]) -> TokenIds:
    return np.frombuffer(chunks.get(run.database, detail["token_ids"]), "<i4")


def _detail(run: RunFolder, reply: Reply, exact: bool) -> dict[str, Any]:
    request, prompt = reply.request, reply.request.prompt
    texts = {
        "messages": prompt.messages,
        **({"raw_request": reply.exchange.request} if reply.exchange else {}),
    }
    detail = {
        **chunks.pack(run.database, texts),
        "spans": prompt.spans,
        "ending": prompt.ending,
        "max_tokens": request.max_tokens,
        "sampling": request.sampling.as_data(),
        "stop": request.stop,
        "seed": request.seed,
        "raw_reply": reply.text,
    }
    if reply.exchange:
        detail["raw_response"] = reply.exchange.response
    if reply.token_ids is not None or (exact and prompt.spans):
        parts = (ids.astype("<i4").tobytes() for ids in (prompt.context, prompt.tail))
        detail["token_ids"] = [chunk for part in parts for chunk in chunks.put(run.database, part)]
    if reply.token_ids is not None:
        detail["reply_token_ids"] = reply.token_ids
    return detail


def copy_reply(source: RunFolder, run: RunFolder, request_id: str, known: dict[int, int]) -> None:
    """`known` remembers, for one source, the ids that its chunks have in `run`."""
    row = source.database.execute("SELECT * FROM replies WHERE request_id = ?", (request_id,)).fetchone()
    move = partial(chunks.copy, source.database, run.database, known)
    detail = json.loads(
        row["detail"],
        object_hook=lambda part: (
            {chunks.MARK: move(part[chunks.MARK])} if part.keys() == {chunks.MARK} else part
        ),
    )
    if "token_ids" in detail:
        detail["token_ids"] = move(detail["token_ids"])
    copy_attention(source, run, request_id)
    run.insert("replies", {**row, "detail": json.dumps(detail, separators=(",", ":"))})


def copy_attention(source: RunFolder, run: RunFolder, request_id: str, probe_recipe: str = "") -> None:
    if (file := source.attention_file(request_id, probe_recipe)).is_file():
        _write_durably(run.attention_file(request_id, probe_recipe), file.read_bytes())
