"""The log format of OpenTelemetry's GenAI spans: OTLP JSON, Jaeger's JSON, or spans with flat attributes."""

from collections.abc import Iterator
from typing import Any

from attnprobe_harness.logs.completeness import require_finished
from attnprobe_harness.logs.formats.base import LogRecord
from attnprobe_harness.logs.formats.traces import Span, SpanKind, TraceReader, as_request
from attnprobe_harness.logs.records import (
    Fields,
    UnreadableRecordError,
    as_list,
    compact_keys,
    decode_json,
    first_id,
    normalize_keys,
)

_MODEL_OPERATIONS = ("chat", "generate_content", "text_completion", "completion")
_OPERATION_KEYS = ("gen_ai.operation.name", "llm.request.type")
# A span with no operation is a model's if an attribute starts with one of these.
_MODEL_PREFIXES = (
    "gen_ai.input.",
    "gen_ai.output.",
    "gen_ai.prompt.0",
    "gen_ai.completion",
    "llm.output_messages",
)
_ERROR_CODES = (2, "STATUS_CODE_ERROR", "ERROR")


class OpenTelemetryReader(TraceReader):
    """Reads `gen_ai.input.messages` and `gen_ai.output.messages`, or older ones like `gen_ai.prompt.0.role`."""

    def recognises(self, record: LogRecord) -> bool:
        keys = {key.replace("_", "") for key in record.fields}
        if "resourcespans" in keys or keys == {"batches"} or keys >= {"traceid", "spans"}:
            return True
        if "messages" in keys:
            return False
        if "spanid" in keys or "context" in keys:
            is_span = "spanid" in keys or "span_id" in normalize_keys(record.fields["context"])
            if is_span and not keys.isdisjoint(("attributes", "tags")):
                return True
        attributes = record.fields.get("attributes", record.data)
        if isinstance(attributes, list):
            names = [normalize_keys(item).get("key") for item in attributes]
        else:
            names = list(normalize_keys(decode_json(attributes)))
        return any(str(name).startswith(("gen_ai.operation.", *_MODEL_PREFIXES)) for name in names)

    def spans(self, record: LogRecord) -> Iterator[Span]:
        for logged in _spans_in(record.data):
            span, attributes = compact_keys(logged), _attributes(logged)
            context = compact_keys(span.get("context")) | span
            status = compact_keys(span.get("status"))
            has_failed = (
                status.get("code", status.get("statuscode")) in _ERROR_CODES or "error.type" in attributes
            )
            yield Span(
                kind=_kind(attributes),
                trace_id=first_id(context, ["traceid"]),
                name=str(attributes.get("gen_ai.tool.name") or span.get("name")),
                output=attributes.get("gen_ai.output.messages", attributes),
                data={
                    "id": first_id(context, ["spanid"]),
                    "attributes": attributes,
                    "has_failed": has_failed,
                },
            )

    def unwrap(self, record: LogRecord) -> LogRecord:
        attributes = record.data["attributes"]
        request = attributes.get("gen_ai.input.messages") or _indexed_messages(attributes, "gen_ai.prompt.")
        reply = attributes.get("gen_ai.output.messages") or _indexed_messages(
            attributes, "gen_ai.completion."
        )
        if not request:
            raise UnreadableRecordError(
                "its span has no gen_ai.input.messages, so turn on the capture of content"
            )
        for reason in as_list(decode_json(attributes.get("gen_ai.response.finish_reasons"))):
            require_finished({"finish_reason": reason})
        thread = first_id(attributes, ["gen_ai.conversation.id", "session.id"])
        functions = _indexed(attributes, "llm.request.functions.")
        settings = {
            "id": record.data["id"],
            "metadata": {"thread_id": thread},
            "system": _instructions(attributes.get("gen_ai.system_instructions")),
            "tools": attributes.get("gen_ai.tool.definitions")
            or [{key: decode_json(value) for key, value in function.items()} for function in functions],
        }
        for value in (request, reply):
            if isinstance(decode_json(value), str):
                raise UnreadableRecordError(
                    "its messages are not valid JSON, as when an attribute is cut short"
                )
        return as_request(record, request, reply, settings, record.data["has_failed"])


def _spans_in(data: Any) -> list[Any]:
    """Return the spans of an OTLP export, or a lone span as a list of one."""
    export = compact_keys(data)
    resources = export.get("resourcespans", export.get("batches"))  # Tempo has the second name.
    if resources is None:
        return as_list(export.get("spans", data))
    scopes = [
        scope
        for resource in map(compact_keys, resources)
        for scope in as_list(resource.get("scopespans", resource.get("instrumentationlibraryspans")))
    ]
    return [span for scope in scopes for span in scope.get("spans", ())]


def _attributes(span: Any) -> Fields:
    """Return a span's attributes by name, with those of its events, where the messages may be instead."""
    attributes: Fields = {}
    for holder in (*as_list(span.get("events")), span):
        logged = decode_json(holder.get("attributes", holder.get("tags", holder)))
        attributes |= _key_values(logged) if isinstance(logged, list) else logged or {}
    return attributes


def _key_values(pairs: list[Any]) -> Fields:
    return {pair["key"]: _any_value(pair.get("value")) for pair in pairs}


def _any_value(value: Any) -> Any:
    """Return the plain value of OTLP's AnyValue, which names its type and writes an integer as text."""
    if not isinstance(value, dict):
        return value
    kind, inner = next(iter(compact_keys(value).items()), (None, None))
    if kind == "arrayvalue":
        return [_any_value(item) for item in normalize_keys(inner).get("values", ())]
    if kind == "kvlistvalue":
        return _key_values(normalize_keys(inner).get("values", []))
    return int(str(inner)) if kind == "intvalue" else inner


def _kind(attributes: Fields) -> SpanKind:
    operation = first_id(attributes, _OPERATION_KEYS)
    if operation == "execute_tool":
        return "tool"
    if operation:
        has_indexed_reply = any(key.startswith("gen_ai.completion.") for key in attributes)
        return "model" if operation in _MODEL_OPERATIONS or has_indexed_reply else "other"
    return "model" if any(key.startswith(_MODEL_PREFIXES) for key in attributes) else "other"


def _instructions(logged: Any) -> Any:
    """Return the system instructions, which are text or a list of parts, as content."""
    parts = decode_json(logged)
    if not isinstance(parts, list):
        return logged
    return [normalize_keys(part).get("content", part) for part in parts]


def _indexed(attributes: Fields, prefix: str) -> list[Fields]:
    """Return the objects that attributes such as PREFIX0.role and PREFIX1.role spell, in the order of their numbers."""
    items: dict[int, Fields] = {}
    for key, value in attributes.items():
        if key.startswith(prefix):
            number, _, field = key.removeprefix(prefix).partition(".")
            if number.isdecimal():
                items.setdefault(int(number), {})[field] = value
    return [items[number] for number in sorted(items)]


def _indexed_messages(attributes: Fields, prefix: str) -> list[Fields]:
    """Return the messages that OpenLLMetry writes as one attribute for each field, in the form of Chat Completions."""
    messages = []
    for flat in _indexed(attributes, prefix):
        message = {key: value for key, value in flat.items() if not key.startswith("tool_calls.")}
        calls = [
            {key.removeprefix("function."): value for key, value in call.items()}
            for call in _indexed(flat, "tool_calls.")
        ]
        if "function_call.name" in message:
            calls.append(
                {
                    "name": message.pop("function_call.name"),
                    "arguments": message.pop("function_call.arguments", ""),
                }
            )
        blocks = decode_json(message.get("content"))
        if isinstance(blocks, list) and any(normalize_keys(block).get("type") == "text" for block in blocks):
            message["content"] = blocks
        default_role = "user" if prefix == "gen_ai.prompt." else "assistant"
        messages.append({"role": default_role, **message, "tool_calls": calls})
    return messages
