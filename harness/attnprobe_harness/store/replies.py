"""Stores replies and measurements.

A reply is one request with what came back. A measurement is a reply with one set of spans (named token ranges,
such as the rule's) and the attention on them. So rules that share a prompt have one reply and a measurement each.
A logged conversation is stored once, and its replies point into it.
"""

import json
import zlib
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
from attnprobe_harness.files import atomic_write
from attnprobe_harness.hashing import digest
from attnprobe_harness.logs.conversation import Conversation, Message, tool_names
from attnprobe_harness.prompts.prompt import LoggedReply
from attnprobe_harness.prompts.tokenizer import TokenIds
from attnprobe_harness.scoring.reading import Reading, has_provider_tools, offered_tools
from attnprobe_harness.scoring.toolset import argument_types
from attnprobe_harness.store import chunks
from attnprobe_harness.store.folder import RunFolder

# This caches the last conversation, since its replies are read one after another. A key hashes the content, so
# it is valid in any run.
_last_read: dict[str, Conversation] = {}

# These mean that there was no reply. A resumed run asks again, since the server may be put right by then.
RETRIED_STATUSES = ("error", "context_overflow")

_compact_json = partial(json.dumps, separators=(",", ":"))


def add_conversation(run: RunFolder, logged: LoggedReply) -> None:
    """Store the conversation that a logged reply is part of, unless it is stored already."""
    if not run.database.execute("SELECT 1 FROM conversations WHERE key = ?", (logged.key,)).fetchone():
        data = {field.name: getattr(logged.conversation, field.name) for field in fields(Conversation)}
        run.insert("conversations", {"key": logged.key, "data": zlib.compress(json.dumps(data).encode())})


def read_logged(run: RunFolder, key: str, index: int) -> LoggedReply:
    """Return the reply at message `index` of the stored conversation with that key."""
    if key not in _last_read:
        (data,) = run.database.execute("SELECT data FROM conversations WHERE key = ?", (key,)).fetchone()
        _last_read.clear()
        _last_read[key] = Conversation(**json.loads(zlib.decompress(data)))
    return LoggedReply(key, _last_read[key], index)


@dataclass(frozen=True, slots=True)
class Retries:
    """What the fix `retry` did to get one reply."""

    count: int = 0
    tokens: int = 0  # These are the tokens of the retries' prompts, and of the replies that were refused.
    stand_in: str | None = None  # If it gave up, the user would get this text in place of the reply.


@dataclass(frozen=True, slots=True)
class StoredReply:
    """A reply as it is scored, with the ids of its measurement and of its request."""

    measurement_id: str
    request_id: str
    finish: str
    response: str | None
    tool_calls: str | None = None  # This is JSON.
    prefill: str = ""  # A fix started the reply with this.
    retries: Retries | None = None  # This is set where a fix checked the reply.

    def fix_columns(self) -> dict[str, object]:
        """Return the export columns that say what a fix did to the reply."""
        columns: dict[str, object] = {"prefill": self.prefill} if self.prefill else {}
        if retries := self.retries:
            gave_up = retries.stand_in is not None
            columns |= {"retries": retries.count, "retry_tokens": retries.tokens, "gave_up": gave_up}
        return columns

    @property
    def answered(self) -> bool:
        return has_answer(self.finish, self.response or self.tool_calls)

    @property
    def hash(self) -> str:
        return answer_hash(self.finish, self.response, self.tool_calls)


def answer_hash(finish: str, response: str | None, tool_calls: str | None) -> str:
    """Return a hash of the scored part of a reply, which ties recorded attention to that exact answer."""
    return digest(finish, response, tool_calls) if tool_calls else digest(finish, response)


def has_answer(finish: str, response: str | None) -> bool:
    """Return whether a reply has something to score: it ended by itself, or was cut off after some answer."""
    return finish == "stop" or (finish == "length" and bool(response))


def timestamp_now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def find_measured(run: RunFolder, measurement_id: str) -> StoredReply | None:
    """Return the reply that has this measurement, or None if it is missing or should be asked for again.

    If only one of `run.bases` (the earlier folders that a shard builds on) has it, it is copied into `run`.
    """
    if (stored := _read_measured(run, measurement_id)) and stored.finish not in RETRIED_STATUSES:
        return stored
    for base in run.bases:
        if find_measured(base, measurement_id):
            with run.database:
                copy_measured(base, run, measurement_id, {})
            return _read_measured(run, measurement_id)
    return None


def find_reply(run: RunFolder, reply_key: str | None, request_ids: Sequence[str]) -> str | None:
    """Return the id of a stored reply to the request with this `reply_key`, whichever spans were measured on it.

    Run format 1 did not store that key, so its replies are found by `request_ids`. A reply that is found in
    `run.bases` is copied into `run`.
    """
    placeholders = ", ".join("?" * len(request_ids))
    query = (
        f"SELECT request_id FROM replies WHERE (sent = ? OR request_id IN ({placeholders})) "
        f"AND finish NOT IN {RETRIED_STATUSES}"
    )
    for folder in (run, *run.bases):
        if row := folder.database.execute(query, (reply_key, *request_ids)).fetchone():
            with run.database:
                return row[0] if folder is run else _copy_reply(folder, run, row[0], {})
    return None


def add_reply(run: RunFolder, reply: Reply, reading: Reading, target: Target, cost: float | None) -> None:
    """Store a reply: its parsed `reading`, the counts that its backend gave, and the raw request and text."""
    request = reply.request
    exchange = reply.exchange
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
        "timestamp": timestamp_now(),
        "model_version": served_as or target.version,
        **{field.name: getattr(reading, field.name) for field in fields(reading)},
        "prompt_tokens": len(request.prompt),
        "completion_tokens": reply.completion_tokens,
        "latency_s": reply.latency_s,
        "measures": json.dumps(measures),
        "detail": _compact_json(_detail(run, reply, target.tokenizer.exact)),
    }
    run.insert("replies", row)


def add_measurement(
    run: RunFolder,
    request: Request,
    reply_id: str,
    attention: Attention | None = None,
    extra_columns: Mapping[str, object] | None = None,
) -> StoredReply:
    """Store the request's spans, with any attention on them, as a measurement of a reply. Return that reply."""
    columns: dict[str, object] = {}
    if attention:
        write_attention(run.attention_file(request.id), attention)
        columns.update(attention.summary())
    columns.update(extra_columns or {})
    row = {
        "measurement_id": request.id,
        "request_id": reply_id,
        "position": request.prompt.position,
        "spans": json.dumps(request.prompt.spans),
        "measured": json.dumps(columns),
    }
    run.insert("measurements", row)
    return cast(StoredReply, _read_measured(run, request.id))


def _read_measured(run: RunFolder, measurement_id: str) -> StoredReply | None:
    query = "SELECT request_id, finish, response, tool_calls FROM measured_replies WHERE measurement_id = ?"
    row = run.database.execute(query, (measurement_id,)).fetchone()
    return StoredReply(measurement_id, *row) if row else None


def write_attention(file: Path, attention: Attention) -> None:
    _write_durably(file, save(attention.tensors()))


def _write_durably(file: Path, data: bytes) -> None:
    """Write a file and flush it, so that it is on the disk before the row that refers to it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(file) as output:
        output.write(data)


def read_detail(run: RunFolder, measurement_id: str) -> dict[str, Any]:
    """Return a measurement's whole request and raw reply, with the prompt's text and token ids unpacked."""
    detail: dict[str, Any] = chunks.unpack(run.database, packed_detail(run, measurement_id))
    if "token_ids" in detail:
        detail["token_ids"] = prompt_ids(run, detail).tolist()
    if "logged" in detail:
        logged = read_logged(run, *detail.pop("logged"))
        detail |= {"messages": logged.history(), "tools": logged.conversation.tools}
    return detail


def history_of(run: RunFolder, measurement_id: str) -> list[Message]:
    """Return the messages that a measurement's reply answers, without a retry's refused replies and feedback."""
    detail = packed_detail(run, measurement_id)
    if "logged" in detail:
        return read_logged(run, *detail["logged"]).history()
    messages = cast(list[Message], chunks.unpack(run.database, detail["messages"]))
    return messages[: len(messages) - 2 * detail.get("feedback", 0)]


def has_reasoning(run: RunFolder, measurement_id: str) -> bool:
    query = "SELECT 1 FROM measured_replies WHERE measurement_id = ? AND reasoning IS NOT NULL"
    return run.database.execute(query, (measurement_id,)).fetchone() is not None


def packed_detail(run: RunFolder, measurement_id: str) -> dict[str, Any]:
    """Return a measurement's request, raw reply and spans, with chunk ids in place of the long parts."""
    query = "SELECT detail, spans FROM measured_replies WHERE measurement_id = ?"
    detail, spans = map(json.loads, run.database.execute(query, (measurement_id,)).fetchone())
    return {**detail, "spans": spans}


def prompt_ids(run: RunFolder, detail: dict[str, Any]) -> TokenIds:
    """Return the prompt's token ids, given a detail that holds them as chunk ids."""
    return np.frombuffer(chunks.get(run.database, detail["token_ids"]), "<i4")


def _detail(run: RunFolder, reply: Reply, has_exact_tokens: bool) -> dict[str, Any]:
    """Store the long parts of a reply's request, and return the JSON data that the `detail` column holds."""
    request = reply.request
    prompt = request.prompt
    if prompt.logged:
        add_conversation(run, prompt.logged)
        place = [prompt.logged.key, prompt.logged.index]
        return {"logged": place, "ending": "", "raw_reply": reply.text, **_parsing_inputs(reply)}
    long_parts: dict[str, Any] = {"messages": prompt.messages}
    if prompt.tools:
        long_parts["tools"] = prompt.tools
    if reply.exchange:
        long_parts["raw_request"] = reply.exchange.request
    detail = {
        **chunks.pack(run.database, long_parts),
        **_parsing_inputs(reply),
        "ending": prompt.ending,
        "max_tokens": request.max_tokens,
        "sampling": request.sampling.as_data(),
        "stop": request.stop,
        "seed": request.seed,
        "raw_reply": reply.text,
    }
    if prompt.retries:
        detail["feedback"] = prompt.retries
    if reply.exchange:
        detail["raw_response"] = reply.exchange.response
    if reply.token_ids is not None or (has_exact_tokens and prompt.spans):
        # The context is chunked on its own, so that all the questions on it share its chunks.
        context_chunks = chunks.put(run.database, prompt.context.astype("<i4").tobytes())
        detail["token_ids"] = context_chunks + chunks.put(run.database, prompt.tail.astype("<i4").tobytes())
    if reply.token_ids is not None:
        detail["reply_token_ids"] = reply.token_ids
    return detail


def _parsing_inputs(reply: Reply) -> dict[str, Any]:
    """Return what `ReplyReader.read_again` needs, besides the raw text, to parse the reply once more."""
    prompt = reply.request.prompt
    offered = offered_tools(prompt)
    inputs: dict[str, Any] = {
        "prefill": prompt.prefill,
        "offered": tool_names(offered),
        "provider_tools": has_provider_tools(prompt),
        "argument_types": argument_types(offered, reply.text),
    }
    if not reply.exchange:  # A server's response is stored whole, and holds these already.
        inputs |= {"raw_calls": reply.calls, "raw_reasoning": reply.reasoning, "finish": reply.finish}
    inputs = {key: value for key, value in inputs.items() if value}
    if reply.text_without_calls is not None:
        inputs["beside_calls"] = reply.text_without_calls
    return inputs


def raw_reply(run: RunFolder, request_id: str) -> str | None:
    """Return a reply as the model wrote it, or None if there is none, to compare it between folders.

    Unlike the parsed answer, this stays the same however often a folder has parsed it again.
    """
    query = (
        f"SELECT detail, tool_calls FROM replies WHERE request_id = ? AND finish NOT IN {RETRIED_STATUSES}"
    )
    if (row := run.database.execute(query, (request_id,)).fetchone()) is None:
        return None
    detail = json.loads(row["detail"])
    # A server returns tool calls apart from the text.
    served_calls = row["tool_calls"] if "raw_response" in detail else None
    return str(detail["raw_reply"] + (served_calls or ""))


def copy_measured(
    source: RunFolder, run: RunFolder, measurement_id: str, copied_chunks: dict[int, int]
) -> None:
    """Copy a measurement from `source` to `run`, with its reply and its attention.

    `copied_chunks` remembers, for one source, the ids that its chunks have in `run`.
    """
    query = "SELECT * FROM measurements WHERE measurement_id = ?"
    row = source.database.execute(query, (measurement_id,)).fetchone()
    copy_attention(source, run, measurement_id)
    run.insert(
        "measurements", {**row, "request_id": _copy_reply(source, run, row["request_id"], copied_chunks)}
    )


def _copy_reply(source: RunFolder, run: RunFolder, request_id: str, copied_chunks: dict[int, int]) -> str:
    """Copy a reply from `source` to `run`, and return its id there.

    It gets a new id if `run` already holds a different answer to the same request, which another rule uses.
    """
    row = source.database.execute("SELECT * FROM replies WHERE request_id = ?", (request_id,)).fetchone()
    if (existing := raw_reply(run, request_id)) is not None:
        if (incoming := raw_reply(source, request_id)) in (existing, None):
            return request_id
        request_id = digest(request_id, incoming)
    copy_chunks = partial(chunks.copy, source.database, run.database, copied_chunks)
    detail = json.loads(row["detail"], object_hook=lambda part: _with_copied_chunks(part, copy_chunks))
    if "logged" in detail:
        add_conversation(run, read_logged(source, *detail["logged"]))
    if "token_ids" in detail:
        detail["token_ids"] = copy_chunks(detail["token_ids"])
    run.insert("replies", {**row, "request_id": request_id, "detail": _compact_json(detail)})
    return request_id


def _with_copied_chunks(
    part: dict[str, Any], copy_chunks: Callable[[list[int]], list[int]]
) -> dict[str, Any]:
    """Return a JSON object as it is, or, if it stands for chunks, copy them and return their new ids."""
    return {chunks.MARK: copy_chunks(part[chunks.MARK])} if part.keys() == {chunks.MARK} else part


def copy_attention(source: RunFolder, run: RunFolder, measurement_id: str, probe_hash: str = "") -> None:
    """Copy a measurement's attention file, if it has one: from generation, or from the probe `probe_hash`."""
    if (file := source.attention_file(measurement_id, probe_hash)).is_file():
        _write_durably(run.attention_file(measurement_id, probe_hash), file.read_bytes())
