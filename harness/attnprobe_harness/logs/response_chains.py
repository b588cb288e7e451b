"""Joins requests to the Responses API that name a `previous_response_id` in place of repeating their history."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from attnprobe_harness.logs.completeness import require_reply_read
from attnprobe_harness.logs.conversation import Conversation, Message
from attnprobe_harness.logs.formats.base import LogRecord
from attnprobe_harness.logs.message_list import thread_id
from attnprobe_harness.logs.reading import ID_KEYS, request_settings, system_prompt_beside
from attnprobe_harness.logs.records import Fields, UnreadableRecordError, first_id, normalize_keys
from attnprobe_harness.logs.response_body import response_fields

_REQUEST_KEYS = ("instructions", "tools", "response", "output", "outputs", "tool_calls")


@dataclass(frozen=True, slots=True, eq=False)
class ChainedRequest:
    """A request that continues an earlier response."""

    record: LogRecord
    reply: list[Any]
    location: str
    default_id: str
    response_id: str | None


class ResponseChains:
    """Holds the chained requests until all files are read, since a log may have them in any order."""

    def __init__(self) -> None:
        # By the id of each response that continues none, these are its messages, its chat's id and its index.
        self._starts: dict[str, tuple[list[Message], str, int]] = {}
        self._held: set[tuple[str, str, int]] = set()  # Exports that overlap hold a request twice.
        self._continuations: dict[str, list[ChainedRequest]] = defaultdict(list)

    def hold_if_chained(self, record: LogRecord, reply: list[Any], location: str, default_id: str) -> bool:
        """Keep a request for `joined` if it continues an earlier response, and return whether it does."""
        fields, response = record.message_list.fields, response_fields(record)
        stored = fields.get("conversation") or response.get("conversation")
        if (
            str(normalize_keys(stored).get("id", stored)).startswith("conv_")
            and record.message_list.key == "input"
        ):
            raise UnreadableRecordError(
                "its history is in a conversation that OpenAI stores, and not in the log"
            )
        previous_id = first_id(fields, ["previous_response_id"]) or first_id(
            response, ["previous_response_id"]
        )
        if not previous_id:
            return False
        if not reply:
            require_reply_read(fields, [{"role": "user", "content": ""}], other_lists_count=True)
        request = ChainedRequest(record, reply, location, default_id, _response_id(fields, response))
        key = previous_id, request.response_id or "", hash(json.dumps(reply, sort_keys=True, default=str))
        if not request.response_id or key not in self._held:
            self._held.add(key)
            self._continuations[previous_id].append(request)
        return True

    def add_start(self, record: LogRecord, conversation: Conversation, index: int) -> None:
        """Note a request that later ones may continue. Its `instructions` are not carried over, as its messages are."""
        if response_id := _response_id(record.message_list.fields, response_fields(record)):
            history = (
                conversation.messages if system_prompt_beside(record) else conversation.with_system_message()
            )
            self._starts[response_id] = history, conversation.thread or response_id, index

    def continued_starts(self) -> list[tuple[int, str]]:
        """Return the index of each request that starts a chain, and the chain's thread. Call it before `joined`."""
        return [
            (index, thread)
            for start_id, (_, thread, index) in self._starts.items()
            if start_id in self._continuations
        ]

    def joined(self) -> Iterator[tuple[ChainedRequest, LogRecord]]:
        """Yield the last request of each chain, with a record that has its whole history.

        Where the instructions or the tools change, the request before is yielded too, as its reply answers to those.
        """
        for start_id, (history, thread, _) in self._starts.items():
            items: list[Any] = list(history) if start_id in self._continuations else []
            pending = [(request, len(items)) for request in reversed(self._continuations.pop(start_id, []))]
            while pending:
                request, history_length = pending.pop()
                items[history_length:] = request.record.messages
                # A response whose reply is not logged is a gap in the chain.
                following = self._continuations.pop(request.response_id or "", []) if request.reply else []
                setting = _setting(request.record)
                if all(_setting(later.record) != setting for later in following):
                    yield request, _with_history(request.record, list(items), thread)
                items += request.reply
                pending += [(later, len(items)) for later in reversed(following)]

    def unjoined(self) -> list[ChainedRequest]:
        """Return the requests whose chain has a gap. Call it after `joined`."""
        return [request for requests in self._continuations.values() for request in requests]


def _response_id(fields: Fields, response: Fields) -> str | None:
    return first_id(fields, ["response_id"]) or first_id(response, ["id"])


def _setting(record: LogRecord) -> tuple[Any, Any]:
    """Return what a request shows the model and does not hand on to the next: its instructions and its tools."""
    return system_prompt_beside(record), request_settings(record).get("tools")


def _with_history(record: LogRecord, items: list[Any], thread: str) -> LogRecord:
    settings = request_settings(record)
    data = {key: settings.get(key) for key in _REQUEST_KEYS} | {
        "id": first_id(record.fields, ID_KEYS),
        "instructions": system_prompt_beside(record),
        "metadata": {"thread_id": thread_id(settings) or thread},
        "input": items,
    }
    return replace(record, data=data, messages_key="input")
