"""Rebuilds a run's requests from the token ids that it stored."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.config.sampling import Sampling
from attnprobe_harness.prompts.prompt import Prompt, shared_length
from attnprobe_harness.prompts.tokenizer import Tokenizer
from attnprobe_harness.store import chunks
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import StoredReply, packed_detail, prompt_ids
from attnprobe_harness.trials.case import condition_label
from attnprobe_harness.trials.probe_sample import StoredCase


def requests_to_follow(
    run: RunFolder, slots: Mapping[StoredReply, StoredCase], tokenizer: Tokenizer
) -> Iterator[Request]:
    """Each with the reply that it got. Neighbours with one context get the same array for it."""
    unit = run.description().depth_unit
    for _, group in groupby(slots, lambda reply: slots[reply].context):
        replies = {reply.measurement_id: reply for reply in group}
        for measurement_id, (prompt, _) in _prompts(run, replies).items():
            reply = replies[measurement_id]
            given, slot = reply_tokens(run, reply.request_id, tokenizer), slots[reply]
            label = condition_label(slot.rule_id, slot.arm, slot.cell, unit)
            yield Request(
                measurement_id, prompt, max(len(given), 1), Sampling(), label=label, forced_tokens=given
            )


def whole_requests(run: RunFolder, measurement_ids: Iterable[str]) -> dict[str, Request]:
    """The requests of one context as they were asked, messages and seeds included."""
    requests = {}
    for measurement_id, (prompt, detail) in _prompts(run, measurement_ids).items():
        messages = chunks.unpack(run.database, detail["messages"])
        settings = detail["max_tokens"], Sampling(**detail["sampling"]), tuple(detail["stop"]), detail["seed"]
        whole = replace(prompt, messages=messages, tools=chunks.unpack(run.database, detail.get("tools")))
        requests[measurement_id] = Request(measurement_id, whole, *settings)
    return requests


def _prompts(run: RunFolder, measurement_ids: Iterable[str]) -> dict[str, tuple[Prompt, dict[str, Any]]]:
    details = {name: packed_detail(run, name) for name in dict.fromkeys(measurement_ids)}
    ids = {measurement_id: prompt_ids(run, detail) for measurement_id, detail in details.items()}
    first = next(iter(ids.values()))
    shared = min(
        min(shared_length(first, own[:-1]), _question_start(details[measurement_id], len(own)))
        for measurement_id, own in ids.items()
    )
    context, prompts = first[:shared], {}
    for measurement_id, detail in details.items():
        spans = {name: [(start, stop) for start, stop in ranges] for name, ranges in detail["spans"].items()}
        tail = ids[measurement_id][shared:].copy()
        prompts[measurement_id] = Prompt([], context, tail, None, spans, detail["ending"]), detail
    return prompts


def _question_start(detail: dict[str, Any], length: int) -> int:
    return detail["spans"].get("question", [[length]])[0][0]


def reply_tokens(run: RunFolder, request_id: str, tokenizer: Tokenizer) -> tuple[int | None, ...]:
    query = "SELECT reasoning, finish, tool_calls, detail FROM replies WHERE request_id = ?"
    reasoning, finish, calls, packed = run.database.execute(query, (request_id,)).fetchone()
    if "reply_token_ids" in (detail := json.loads(packed)):
        return tuple(detail["reply_token_ids"])
    if reasoning and reasoning not in detail["raw_reply"]:
        return ()  # the server took the reasoning out, with the marks around it
    tokens = tokenizer.encode(detail["raw_reply"]).ids.tolist()
    ended = finish == "stop" and not calls  # a server has taken the calls out of the text
    return (*tokens, None) if ended else tuple(tokens)  # the text lacks the token that ended it


def longest_prompt(run: RunFolder, replies: Iterable[StoredReply]) -> int:
    query = "SELECT prompt_tokens FROM replies WHERE request_id = ?"
    return max(
        (run.database.execute(query, (reply.request_id,)).fetchone()[0] for reply in replies), default=0
    )
