"""The tables of replies and of measurements: each request, what came back, and the spans measured on it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from safetensors.numpy import save

from attnprobe_harness.backends.attention import Attention
from attnprobe_harness.backends.protocol import Reply, Request, Target
from attnprobe_harness.files import replacing
from attnprobe_harness.hashing import digest
from attnprobe_harness.logs.conversation import Message, tool_names
from attnprobe_harness.prompts.tokenizer import TokenIds
from attnprobe_harness.scoring.reading import Reading, has_provider_tools, offered_tools
from attnprobe_harness.scoring.tool_arguments import argument_types
from attnprobe_harness.store import chunks
from attnprobe_harness.store.conversations import add_conversation, read_logged
from attnprobe_harness.store.folder import RunFolder

RETRIED = ("error", "context_overflow")  # no reply, and perhaps one once the server is mended

_compact = partial(json.dumps, separators=(",", ":"))


@dataclass(frozen=True, slots=True)
class StoredReply:
    measurement_id: str
    request_id: str
    finish: str
    response: str | None
    tool_calls: str | None = None  # JSON

    @property
    def answered(self) -> bool:
        return has_answer(self.finish, self.response or self.tool_calls)

    @property
    def hash(self) -> str:
        return answer_hash(self.finish, self.response, self.tool_calls)


def answer_hash(finish: str, response: str | None, tool_calls: str | None) -> str:
    return digest(finish, response, tool_calls) if tool_calls else digest(finish, response)


def has_answer(finish: str, response: str | None) -> bool:
    return finish == "stop" or (finish == "length" and bool(response))


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def find_measured(run: RunFolder, measurement_id: str) -> StoredReply | None:
    """A shard copies it from the folder that has it."""
    if (stored := _measured(run, measurement_id)) and stored.finish not in RETRIED:
        return stored
    for base in run.bases:
        if find_measured(base, measurement_id):
            with run.database:
                copy_measured(base, run, measurement_id, {})
            return _measured(run, measurement_id)
    return None


def find_reply(run: RunFolder, sent: str | None, request_ids: Sequence[str]) -> str | None:
    """The id of a reply to what is `sent`. Format 1 did not store that, so its replies are known by their ids."""
    marks = ", ".join("?" * len(request_ids))
    query = f"SELECT request_id FROM replies WHERE (sent = ? OR request_id IN ({marks})) AND finish NOT IN {RETRIED}"
    for folder in (run, *run.bases):
        if row := folder.database.execute(query, (sent, *request_ids)).fetchone():
            with run.database:
                return row[0] if folder is run else _copy_reply(folder, run, row[0], {})
    return None


def add_reply(run: RunFolder, reply: Reply, reading: Reading, target: Target, cost: float | None) -> None:
    request, exchange = reply.request, reply.exchange
    measures: dict[str, Any] = {"cached_tokens": reply.cached_tokens}
    if exchange is not None:
        measures = {
            "served_model": exchange.model,
            "server_prompt_tokens": exchange.prompt_tokens,
            "cached_tokens": exchange.cached_tokens,
            "cost": cost,
            "refused_parameters": ", ".join(exchange.refused) or None,
        }
    served_as = exchange.model if exchange and not target.tagged else None
    row = {
        "request_id": request.id,
        "sent": request.reply_key,
        "timestamp": now(),
        "model_version": served_as or target.version,
        **{field.name: getattr(reading, field.name) for field in fields(reading)},
        "prompt_tokens": len(request.prompt),
        "completion_tokens": reply.completion_tokens,
        "latency_s": reply.latency_s,
        "measures": json.dumps(measures),
        "detail": _compact(_detail(run, reply, target.tokenizer.exact)),
    }
    run.insert("replies", row)


def add_measurement(
    run: RunFolder,
    request: Request,
    reply_id: str,
    attention: Attention | None = None,
    outcomes: Mapping[str, object] | None = None,
) -> StoredReply:
    if attention:
        write_attention(run.attention_file(request.id), attention)
    measured = json.dumps({**(attention.summary() if attention else {}), **(outcomes or {})})
    place = {"position": request.prompt.position, "spans": json.dumps(request.prompt.spans)}
    ids = {"measurement_id": request.id, "request_id": reply_id}
    run.insert("measurements", {**ids, **place, "measured": measured})
    return cast(StoredReply, _measured(run, request.id))


def _measured(run: RunFolder, measurement_id: str) -> StoredReply | None:
    query = "SELECT request_id, finish, response, tool_calls FROM measured_replies WHERE measurement_id = ?"
    return (row := run.database.execute(query, (measurement_id,)).fetchone()) and StoredReply(
        measurement_id, *row
    )


def write_attention(file: Path, attention: Attention) -> None:
    _write_durably(file, save(attention.tensors()))


def _write_durably(file: Path, data: bytes) -> None:
    """On disk before the row that vouches for it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as output:
        output.write(data)


def read_detail(run: RunFolder, measurement_id: str) -> dict[str, Any]:
    detail: dict[str, Any] = chunks.unpack(run.database, packed_detail(run, measurement_id))
    if "token_ids" in detail:
        detail["token_ids"] = prompt_ids(run, detail).tolist()
    if "logged" in detail:
        logged = read_logged(run, *detail.pop("logged"))
        detail |= {"messages": logged.history(), "tools": logged.conversation.tools}
    return detail


def history_of(run: RunFolder, measurement_id: str) -> list[Message]:
    """The messages that its reply answers."""
    detail = packed_detail(run, measurement_id)
    if "logged" in detail:
        return read_logged(run, *detail["logged"]).history()
    return cast(list[Message], chunks.unpack(run.database, detail["messages"]))


def has_reasoning(run: RunFolder, measurement_id: str) -> bool:
    query = "SELECT 1 FROM measured_replies WHERE measurement_id = ? AND reasoning IS NOT NULL"
    return run.database.execute(query, (measurement_id,)).fetchone() is not None


def packed_detail(run: RunFolder, measurement_id: str) -> dict[str, Any]:
    """With chunk ids in place of the prompt."""
    query = "SELECT detail, spans FROM measured_replies WHERE measurement_id = ?"
    detail, spans = map(json.loads, run.database.execute(query, (measurement_id,)).fetchone())
    return {**detail, "spans": spans}


def prompt_ids(run: RunFolder, detail: dict[str, Any]) -> TokenIds:
    return np.frombuffer(chunks.get(run.database, detail["token_ids"]), "<i4")


def _detail(run: RunFolder, reply: Reply, exact: bool) -> dict[str, Any]:
    request, prompt = reply.request, reply.request.prompt
    served = {"raw_request": reply.exchange.request} if reply.exchange else {}
    # What the reply is read from again. A server's own response holds its calls and its reasoning.
    apart = {"raw_calls": reply.calls, "raw_reasoning": reply.reasoning, "finish": reply.finish}
    offered = offered_tools(prompt)
    read_with = {
        "offered": tool_names(offered),
        "provider_tools": has_provider_tools(prompt),
        "argument_types": argument_types(offered, reply.text),
        **({} if served else apart),
    }
    read_with = {key: value for key, value in read_with.items() if value}
    if reply.text_without_calls is not None:
        read_with["beside_calls"] = reply.text_without_calls
    if prompt.logged:
        add_conversation(run, prompt.logged)
        return {
            "logged": [prompt.logged.key, prompt.logged.index],
            "ending": "",
            "raw_reply": reply.text,
            **read_with,
        }
    tools = {"tools": prompt.tools} if prompt.tools else {}
    detail = {
        **chunks.pack(run.database, {"messages": prompt.messages, **tools, **served}),
        **read_with,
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


def raw_reply(run: RunFolder, request_id: str) -> str | None:
    """As the model wrote it, which is the same however often a folder has read it again."""
    query = f"SELECT detail, tool_calls FROM replies WHERE request_id = ? AND finish NOT IN {RETRIED}"
    if (row := run.database.execute(query, (request_id,)).fetchone()) is None:
        return None
    detail = json.loads(row["detail"])
    return str(detail["raw_reply"] + ((row["tool_calls"] or "") if "raw_response" in detail else ""))


def copy_measured(source: RunFolder, run: RunFolder, measurement_id: str, known: dict[int, int]) -> None:
    """`known` remembers, for one source, the ids that its chunks have in `run`."""
    query = "SELECT * FROM measurements WHERE measurement_id = ?"
    row = source.database.execute(query, (measurement_id,)).fetchone()
    copy_attention(source, run, measurement_id)
    run.insert("measurements", {**row, "request_id": _copy_reply(source, run, row["request_id"], known)})


def _copy_reply(source: RunFolder, run: RunFolder, request_id: str, known: dict[int, int]) -> str:
    """Returns its id in `run`. That is a new one where another rule there has another answer to the same request."""
    row = source.database.execute("SELECT * FROM replies WHERE request_id = ?", (request_id,)).fetchone()
    if (ours := raw_reply(run, request_id)) is not None:
        if (theirs := raw_reply(source, request_id)) in (ours, None):
            return request_id
        request_id = digest(request_id, theirs)
    move = partial(chunks.copy, source.database, run.database, known)
    detail = json.loads(row["detail"], object_hook=lambda part: _moved(part, move))
    if "logged" in detail:
        add_conversation(run, read_logged(source, *detail["logged"]))
    if "token_ids" in detail:
        detail["token_ids"] = move(detail["token_ids"])
    run.insert("replies", {**row, "request_id": request_id, "detail": _compact(detail)})
    return request_id


def _moved(part: dict[str, Any], move: Callable[[list[int]], list[int]]) -> dict[str, Any]:
    return {chunks.MARK: move(part[chunks.MARK])} if part.keys() == {chunks.MARK} else part


def copy_attention(source: RunFolder, run: RunFolder, measurement_id: str, probe_recipe: str = "") -> None:
    if (file := source.attention_file(measurement_id, probe_recipe)).is_file():
        _write_durably(run.attention_file(measurement_id, probe_recipe), file.read_bytes())
