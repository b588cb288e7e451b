"""Rebuilds a run's requests from the token ids that it stored."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.prompts.prompt import Prompt, shared_length
from attnprobe_harness.prompts.tokenizer import Tokenizer
from attnprobe_harness.spec.sampling import Sampling
from attnprobe_harness.store import chunks
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import packed_detail, prompt_ids
from attnprobe_harness.trials.sample import Slot


def stored_requests(run: RunFolder, slots: Mapping[str, Slot], tokenizer: Tokenizer) -> Iterator[Request]:
    """Each with the reply that it got. `slots` is by request id.

    Neighbours with one context get the same array for it.
    """
    for _, request_ids in groupby(slots, lambda request_id: slots[request_id].context):
        for request_id, (prompt, detail) in _prompts(run, request_ids).items():
            given = _reply_tokens(run, request_id, detail, tokenizer)
            label = str(slots[request_id])
            yield Request(request_id, prompt, max(len(given), 1), Sampling(), label=label, given=given)


def whole_requests(run: RunFolder, request_ids: Iterable[str]) -> dict[str, Request]:
    """The requests of one context as they were asked, messages and seeds included."""
    requests = {}
    for request_id, (prompt, detail) in _prompts(run, request_ids).items():
        messages = chunks.unpack(run.database, detail["messages"])
        settings = (
            detail["max_tokens"],
            Sampling(**detail["sampling"]),
            tuple(detail["stop"]),
            detail["seed"],
        )
        requests[request_id] = Request(request_id, replace(prompt, messages=messages), *settings)
    return requests


def _prompts(run: RunFolder, request_ids: Iterable[str]) -> dict[str, tuple[Prompt, dict[str, Any]]]:
    details = {request_id: packed_detail(run, request_id) for request_id in dict.fromkeys(request_ids)}
    ids = {request_id: prompt_ids(run, detail) for request_id, detail in details.items()}
    first = next(iter(ids.values()))
    shared = min(
        min(shared_length(first, own[:-1]), _question_start(details[request_id], len(own)))
        for request_id, own in ids.items()
    )
    context, prompts = first[:shared], {}
    for request_id, detail in details.items():
        spans = {name: [(start, stop) for start, stop in ranges] for name, ranges in detail["spans"].items()}
        prompts[request_id] = (
            Prompt([], context, ids[request_id][shared:].copy(), None, spans, detail["ending"]),
            detail,
        )
    return prompts


def _question_start(detail: dict[str, Any], length: int) -> int:
    return detail["spans"].get("question", [[length]])[0][0]


def _reply_tokens(
    run: RunFolder, request_id: str, detail: dict[str, Any], tokenizer: Tokenizer
) -> tuple[int | None, ...]:
    if "reply_token_ids" in detail:
        return tuple(detail["reply_token_ids"])
    query = "SELECT reasoning, finish FROM replies WHERE request_id = ?"
    reasoning, finish = run.database.execute(query, (request_id,)).fetchone()
    if reasoning and reasoning not in detail["raw_reply"]:
        return ()  # the server took the reasoning out, with the marks around it
    tokens = tokenizer.encode(detail["raw_reply"]).ids.tolist()
    return (*tokens, None) if finish == "stop" else tuple(tokens)  # the text lacks the token that ended it
