"""What the formats of tracing tools share. Their records are spans, of which only some are calls of a model."""

import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from attnprobe_harness.logs.completeness import holds_reply, may_hold_words, tools_called_inside
from attnprobe_harness.logs.conversation import Conversation, calls_in
from attnprobe_harness.logs.formats.base import LogReader, LogRecord
from attnprobe_harness.logs.message_list import is_message, is_plain_text
from attnprobe_harness.logs.records import Fields, decode_json, normalize_keys

SpanKind = Literal["model", "tool", "other"]


@dataclass(frozen=True, slots=True)
class Span:
    """One step of a trace."""

    kind: SpanKind
    trace_id: str | None
    name: str  # For a tool's span, this holds the tool's name.
    output: Any
    data: Any  # This is what the reader's `unwrap` is given.


class TraceReader(LogReader):
    """A format whose records are spans, or hold several."""

    @abstractmethod
    def spans(self, record: LogRecord) -> Iterator[Span]:
        """Yield each span in the record. One that does not say its kind is taken for a model's."""


@dataclass(frozen=True, slots=True)
class StandIn:
    """The span of an agent or a chain that holds a reply. It is read only if its trace has no model's span."""

    data: Any
    reader: TraceReader
    location: str
    default_id: str


class TraceIndex:
    """Keeps track of the spans that are not a model's, since they can show that a reply is missing from an export."""

    def __init__(self) -> None:
        self.unread_count = 0
        self._traces_with_a_model: set[str] = set()
        self._stand_ins: dict[str | None, list[StandIn]] = defaultdict(list)
        self._tool_locations: dict[str, str] = {}  # This is the first span that shows each tool's use.
        self._text_locations: dict[str, str] = {}  # This is each trace's first span whose output is text.

    def add(self, span: Span, reader: TraceReader, location: str, default_id: str) -> None:
        if span.kind == "model":
            if span.trace_id:
                self._traces_with_a_model.add(span.trace_id)
                self.unread_count += len(self._stand_ins.pop(span.trace_id, ()))
            return
        has_reply = span.kind == "other" and holds_reply(span.output)
        if has_reply and span.trace_id not in self._traces_with_a_model:
            self._stand_ins[span.trace_id].append(StandIn(span.data, reader, location, default_id))
        else:
            self.unread_count += 1
        if span.kind == "tool":
            self._tool_locations.setdefault(span.name, location)
        elif has_reply:
            for name in sorted(tools_called_inside(span.output)):
                self._tool_locations.setdefault(name, location)
        elif may_hold_words(span.output):
            self._text_locations.setdefault(span.trace_id or location, location)

    def stand_ins(self) -> list[StandIn]:
        return [stand_in for stand_ins in self._stand_ins.values() for stand_in in stand_ins]

    def unread_traces(self) -> list[str]:
        """Return a location and a cause for each trace that puts out text, and of which no span is read."""
        return [
            f"{location}: its trace has an output that may be a reply, and no call of a model"
            for trace_id, location in self._text_locations.items()
            if trace_id not in self._traces_with_a_model and trace_id not in self._stand_ins
        ]

    def uncalled_tools(self, conversations: Sequence[Conversation]) -> list[str]:
        """Return a location and a cause for each tool that a span shows in use, and that no reply calls."""
        if not self._tool_locations:
            return []
        messages = (message for conversation in conversations for message in conversation.messages)
        called = {name for message in messages for name, _ in calls_in(message)}
        return [
            f"{location}: the tool {span_name[:40]!r} was used, and the logs lack the reply that called it"
            for span_name, location in self._tool_locations.items()
            if called.isdisjoint((span_name, *re.split(r"[\s:./]+", span_name)))
        ]


def as_request(
    record: LogRecord, request: Any, response: Any, settings: Fields, has_failed: bool
) -> LogRecord:
    """Return the record of one call of a model, from its input and its output in any form that a span gives them.

    `settings` are fields, such as `id` and `tools`, that the span holds elsewhere. The request's own come first.
    """
    body = decode_json(request)
    if is_plain_text(body):
        body = [{"role": "user", "content": body}]
    if isinstance(body, list) or is_message(body):
        body = {"messages": body if isinstance(body, list) else [body]}
    # A response of the Responses API repeats these, and some spans have them only there.
    echoed = normalize_keys(decode_json(response))
    if echoed.get("object") == "response":
        settings = {key: echoed.get(key) for key in ("instructions", "tools")} | _without_nulls(settings)
    data = {**settings, "request": _without_nulls(normalize_keys(body)), "response": response}
    return replace(record, data=data, is_request=True, has_failed=has_failed)


def _without_nulls(fields: Fields) -> Fields:
    return {key: value for key, value in fields.items() if value is not None}
