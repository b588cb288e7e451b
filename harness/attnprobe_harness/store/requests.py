"""Rebuilds a run's requests from the token ids that it stored, to measure their attention or to rerun them.

A context is the prompt prefix that several questions share. A measurement id names a stored reply together with
the token spans that attention is measured on.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.config.generation import Sampling
from attnprobe_harness.prompts.prompt import Prompt, shared_length
from attnprobe_harness.prompts.tokenizer import Tokenizer
from attnprobe_harness.store import chunks
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import StoredReply, packed_detail, prompt_ids
from attnprobe_harness.trials.case import condition_label
from attnprobe_harness.trials.probe_sample import StoredCase


def teacher_forcing_request(
    measurement_id: str, prompt: Prompt, forced_tokens: tuple[int | None, ...], label: str
) -> Request:
    """Return the request that makes a local model read a given reply, to measure the attention behind it."""
    return Request(
        id=measurement_id,
        prompt=prompt,
        max_tokens=max(len(forced_tokens), 1),
        sampling=Sampling(),
        label=label,
        forced_tokens=forced_tokens,
    )


def teacher_forcing_requests(
    run: RunFolder, cases: Mapping[StoredReply, StoredCase], tokenizer: Tokenizer
) -> Iterator[Request]:
    """Yield a request that teacher-forces each stored reply, given with the case that it answers.

    Neighbours with the same context share one array for it, so that the engine computes it once.
    """
    depth_unit = run.description().depth_unit
    for _, same_context in groupby(cases, lambda reply: cases[reply].context_key):
        replies = {reply.measurement_id: reply for reply in same_context}
        for measurement_id, (prompt, _) in _stored_prompts(run, replies).items():
            reply = replies[measurement_id]
            case = cases[reply]
            label = condition_label(case.rule_id, case.arm, case.cell, depth_unit)
            forced_tokens = reply_tokens(run, reply.request_id, tokenizer)
            yield teacher_forcing_request(measurement_id, prompt, forced_tokens, label)


def original_requests(run: RunFolder, measurement_ids: Iterable[str]) -> dict[str, Request]:
    """Return the requests of one context as they were sent, messages and seeds included, by measurement id."""
    requests = {}
    for measurement_id, (prompt, detail) in _stored_prompts(run, measurement_ids).items():
        messages = chunks.unpack(run.database, detail["messages"])
        tools = chunks.unpack(run.database, detail.get("tools"))
        requests[measurement_id] = Request(
            id=measurement_id,
            prompt=replace(prompt, messages=messages, tools=tools),
            max_tokens=detail["max_tokens"],
            sampling=Sampling(**detail["sampling"]),
            stop=tuple(detail["stop"]),
            seed=detail["seed"],
        )
    return requests


def _stored_prompts(
    run: RunFolder, measurement_ids: Iterable[str]
) -> dict[str, tuple[Prompt, dict[str, Any]]]:
    """Return each measurement's prompt, without its messages, and its stored request from `packed_detail`.

    The prompts share one context: their common prefix, up to the first question and short of any last token.
    """
    details = {
        measurement_id: packed_detail(run, measurement_id)
        for measurement_id in dict.fromkeys(measurement_ids)
    }
    token_ids = {measurement_id: prompt_ids(run, detail) for measurement_id, detail in details.items()}
    first = next(iter(token_ids.values()))
    context_length = min(
        min(shared_length(first, ids[:-1]), _question_start(details[measurement_id], len(ids)))
        for measurement_id, ids in token_ids.items()
    )
    context = first[:context_length]
    prompts = {}
    for measurement_id, detail in details.items():
        spans = {name: [(start, stop) for start, stop in ranges] for name, ranges in detail["spans"].items()}
        tail = token_ids[measurement_id][context_length:].copy()
        prompts[measurement_id] = Prompt([], context, tail, None, spans, detail["ending"]), detail
    return prompts


def _question_start(detail: dict[str, Any], length: int) -> int:
    """Return the position of the question's first token, or the prompt's `length` if it has no question."""
    return detail["spans"].get("question", [[length]])[0][0]


def reply_tokens(run: RunFolder, request_id: str, tokenizer: Tokenizer) -> tuple[int | None, ...]:
    """Return a stored reply's tokens, to teacher-force it. A last None stands for an unknown end-of-turn token."""
    query = "SELECT reasoning, finish, tool_calls, detail FROM replies WHERE request_id = ?"
    reasoning, finish, calls, detail_json = run.database.execute(query, (request_id,)).fetchone()
    detail = json.loads(detail_json)
    if "reply_token_ids" in detail:
        return tuple(detail["reply_token_ids"])
    if reasoning and reasoning not in detail["raw_reply"]:
        return ()  # The server took out the reasoning and its markers, so what came before the text is unknown.
    tokens = tokenizer.encode(detail["raw_reply"]).ids.tolist()
    # Where a server has taken tool calls out of the text, the reply did not end with the text.
    ends_with_text = finish == "stop" and not calls
    return (*tokens, None) if ends_with_text else tuple(tokens)


def longest_prompt(run: RunFolder, replies: Iterable[StoredReply]) -> int:
    """Return the length in tokens of the longest prompt that these replies answer, or 0 for none."""
    query = "SELECT prompt_tokens FROM replies WHERE request_id = ?"
    return max(
        (run.database.execute(query, (reply.request_id,)).fetchone()[0] for reply in replies), default=0
    )
