"""The table of replies: each request and what came back, whole."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
from safetensors.numpy import save

from harness.backends.attention import Attention
from harness.backends.protocol import Reply, Target
from harness.runs import chunks
from harness.runs.folder import RunFolder
from harness.scoring.reasoning import split_reasoning

RETRIED = ("error", "context_overflow")  # no reply, and perhaps one once the server is mended


@dataclass(frozen=True, slots=True)
class Stored:
    request_id: str
    finish: str
    response: str | None

    @property
    def answered(self) -> bool:
        return has_answer(self.finish, self.response)


def has_answer(finish: str, response: str | None) -> bool:
    return finish == "stop" or (finish == "length" and bool(response))


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def find_reply(run: RunFolder, request_id: str) -> Stored | None:
    query = (
        f"SELECT request_id, finish, response FROM replies WHERE request_id = ? AND finish NOT IN {RETRIED}"
    )
    row = run.database.execute(query, (request_id,)).fetchone()
    return Stored(*row) if row else None


def add_reply(run: RunFolder, reply: Reply, target: Target, cost: float | None) -> Stored:
    request, prompt, exchange = reply.request, reply.request.prompt, reply.exchange
    reasoning, response = _split(reply)
    stored = Stored(request.id, reply.finish, None if reply.error else response)
    measures: dict[str, Any] = {}
    if reply.attention is not None:
        write_attention(run, request.id, reply.attention)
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
        "finish": reply.finish,
        "response": stored.response,
        "reasoning": reply.reasoning or reasoning or None,
        "error": reply.error,
        "position": prompt.position,
        "prompt_tokens": len(prompt),
        "completion_tokens": reply.completion_tokens,
        "latency_s": reply.latency_s,
        "measures": json.dumps(measures),
        "detail": json.dumps(_detail(run, reply), separators=(",", ":")),
    }
    run.insert("replies", row)
    return stored


def write_attention(run: RunFolder, request_id: str, attention: Attention) -> None:
    """On disk before the row that vouches for it."""
    file = run.attention_file(request_id)
    file.parent.mkdir(exist_ok=True)
    with file.open("wb") as output:
        output.write(save(attention.tensors()))
        output.flush()
        os.fsync(output.fileno())


def read_detail(run: RunFolder, request_id: str) -> dict[str, Any]:
    (packed,) = run.database.execute(
        "SELECT detail FROM replies WHERE request_id = ?", (request_id,)
    ).fetchone()
    detail: dict[str, Any] = chunks.unpack(run.database, json.loads(packed))
    if "token_ids" in detail:
        detail["token_ids"] = np.frombuffer(chunks.get(run.database, detail["token_ids"]), "<i4").tolist()
    return detail


def _split(reply: Reply) -> tuple[str, str]:
    if reply.request.schema is not None and reply.text.lstrip().startswith("{"):
        return "", reply.text.strip()  # constrained from its first token, whatever the template opened
    return split_reasoning(reply.text, "" if reply.reasoning else reply.request.prompt.ending)


def _detail(run: RunFolder, reply: Reply) -> dict[str, Any]:
    request, prompt = reply.request, reply.request.prompt
    texts = {
        "messages": prompt.messages,
        **({"raw_request": reply.exchange.request} if reply.exchange else {}),
    }
    detail = {
        **chunks.pack(run.database, texts),
        "spans": prompt.spans,
        "max_tokens": request.max_tokens,
        "sampling": request.sampling.as_data(),
        "stop": request.stop,
        "seed": request.seed,
        "raw_reply": reply.text,
    }
    if reply.exchange:
        detail["raw_response"] = reply.exchange.response
    if reply.token_ids is not None:
        parts = (ids.astype("<i4").tobytes() for ids in (prompt.context, prompt.tail))
        detail["token_ids"] = [chunk for part in parts for chunk in chunks.put(run.database, part)]
        detail["reply_token_ids"] = reply.token_ids
    return detail
