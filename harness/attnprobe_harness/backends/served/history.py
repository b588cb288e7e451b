"""Repairs a conversation's tool calls and results, which chat APIs check more strictly than logs are kept."""

import re
from collections.abc import Iterator, Sequence
from itertools import count, groupby

from attnprobe_harness.logs.conversation import NOT_AVAILABLE, Message

ANY_CALL_ID = re.compile(r".{1,40}")  # OpenAI takes no longer id.


def repaired(messages: Sequence[Message], valid_id: re.Pattern[str] = ANY_CALL_ID) -> list[Message]:
    """Return the messages so that each call has an id of its own, and is directly followed by one result.

    A call with no result gets a placeholder, and a result with no call becomes a user's message. A valid history
    stays as it is. No repair depends on a reply after a result or a question, so a longer history still
    finds its start in the cache.
    """
    used_ids: set[str] = set()

    def unique_id(logged_id: str) -> str:
        call_id = logged_id
        numbers = count(len(used_ids) + 1)
        while call_id in used_ids or not valid_id.fullmatch(call_id):
            call_id = f"call{next(numbers):05}"
        used_ids.add(call_id)
        return call_id

    history: list[Message] = []
    for replies, following in _runs(messages):
        for reply in replies:
            calls, results = [], []
            for call in reply.get("tool_calls", ()):
                call_id = unique_id(call["id"])
                calls.append({**call, "id": call_id})
                results.append({**_take_result(following, call["id"]), "tool_call_id": call_id})
            history += [{**reply, "tool_calls": calls} if calls else reply, *results]
        history += map(_without_tool_role, following)
    return history


def _runs(messages: Sequence[Message]) -> Iterator[tuple[list[Message], list[Message]]]:
    """Yield each run of the assistant's messages, with the others up to its next. Parallel calls may be such a run."""
    replies: list[Message] = []
    for is_reply, run in groupby(messages, lambda message: message["role"] == "assistant"):
        if is_reply:
            replies = list(run)
        else:
            yield replies, list(run)
            replies = []
    yield replies, []


def _take_result(messages: list[Message], call_id: str) -> Message:
    """Remove and return the first result of that call, or return a placeholder."""
    for index, message in enumerate(messages):
        if message["role"] == "tool" and message.get("tool_call_id") == call_id:
            return messages.pop(index)
    return {"role": "tool", "content": NOT_AVAILABLE}


def _without_tool_role(message: Message) -> Message:
    return {"role": "user", "content": message["content"]} if message["role"] == "tool" else message
