"""The log format of Langfuse: observations, or traces with their observations, from its API or its exports."""

from collections.abc import Iterator
from typing import Any

from attnprobe_harness.logs.completeness import called_tool_names
from attnprobe_harness.logs.conversation import as_function_tool, listed_tools
from attnprobe_harness.logs.formats.base import LogRecord
from attnprobe_harness.logs.formats.traces import Span, SpanKind, TraceReader, as_request
from attnprobe_harness.logs.message_list import standard_role, thread_id
from attnprobe_harness.logs.reading import ID_KEYS
from attnprobe_harness.logs.records import (
    Fields,
    as_list,
    compact_keys,
    decode_json,
    first_id,
    normalize_keys,
)

_OTHER_TYPES = ("SPAN", "EVENT", "AGENT", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL")
_KINDS: dict[str, SpanKind] = {"GENERATION": "model", "TOOL": "tool", **dict.fromkeys(_OTHER_TYPES, "other")}


class LangfuseReader(TraceReader):
    """Reads each observation of the type GENERATION, whose `input` is a request and whose `output` is its reply."""

    def recognises(self, record: LogRecord) -> bool:
        fields = record.fields
        if "observations" in fields:
            return "trace" in fields or fields.keys() >= {"input", "output"}
        is_observation = _type_of(fields) in _KINDS and "content" not in fields
        return is_observation and not fields.keys().isdisjoint(("input", "output", "traceid", "trace_id"))

    def spans(self, record: LogRecord) -> Iterator[Span]:
        observations, trace = [record.data], {}
        if "observations" in record.fields:
            whole_trace = record.fields.get("trace") or record.data
            trace = compact_keys(whole_trace)
            # A list of traces names each observation only by its id.
            observations = [item for item in as_list(record.fields["observations"]) if isinstance(item, dict)]
            if trace.get("output") or not observations:
                kind: SpanKind = "other" if observations else "model"
                yield Span(kind, first_id(trace, ["id"]), "", trace.get("output"), whole_trace)
        for observation in observations:
            fields = compact_keys(observation)
            yield Span(
                kind=_KINDS.get(_type_of(fields), "model"),
                trace_id=first_id(fields, ["traceid"]) or first_id(trace, ["id"]),
                name=str(fields.get("name")),
                output=fields.get("output"),
                data={"sessionId": trace["sessionid"], **observation}
                if "sessionid" in trace
                else observation,
            )

    def unwrap(self, record: LogRecord) -> LogRecord:
        fields = compact_keys(record.data)
        request, definitions = _without_definitions(decode_json(fields.get("input")))
        # The spans that came through OpenTelemetry keep their attributes here.
        attributes = normalize_keys(normalize_keys(decode_json(fields.get("metadata"))).get("attributes"))
        settings = {
            "id": first_id(record.fields, ID_KEYS),
            "metadata": {"thread_id": thread_id(record.fields)},
            "tools": definitions or attributes.get("gen_ai.tool.definitions"),
            "tool_calls": fields.get("toolcallnames"),
        }
        return as_request(record, request, fields.get("output"), settings, fields.get("level") == "ERROR")


def _type_of(observation: Fields) -> str:
    return str(observation.get("type")).strip().upper()


def _without_definitions(request: Any) -> tuple[Any, list[Any]]:
    """Return a request's messages, and the tools that Langfuse's LangChain handler appends to them as messages."""
    if not isinstance(request, list):
        return request, []
    end = len(request)
    while end and _is_definition(request[end - 1]):
        end -= 1
    return _with_tool_roles(request[:end]), [message["content"] for message in request[end:]]


def _with_tool_roles(messages: list[Any]) -> list[Any]:
    """Mend the tool results of the JavaScript handler, which writes the tool's name as their role."""
    called: set[str] = set()
    mended = []
    for message in messages:
        role = str(normalize_keys(message).get("role"))
        is_result = role in called and not standard_role(role)
        mended.append({**message, "role": "tool", "name": role} if is_result else message)
        called.update(called_tool_names(normalize_keys(message).get("tool_calls")))
    return mended


def _is_definition(message: Any) -> bool:
    if not isinstance(message, dict) or message.keys() != {"role", "content"} or message["role"] != "tool":
        return False
    content = message["content"]
    if not isinstance(content, dict):
        return False
    has_schema = not content.keys().isdisjoint(("parameters", "input_schema", "description"))
    is_grouped = listed_tools(content) != [content]
    return "type" in content or is_grouped or (has_schema and as_function_tool(content) is not None)
