"""The log format of LangSmith: runs, as its API and its SDKs give them."""

from collections.abc import Iterator

from attnprobe_harness.logs.formats.base import LogRecord
from attnprobe_harness.logs.formats.traces import Span, SpanKind, TraceReader, as_request
from attnprobe_harness.logs.message_list import thread_id
from attnprobe_harness.logs.records import as_list, decode_json, first_id, normalize_keys

_KINDS: dict[str, SpanKind] = {"llm": "model", "tool": "tool"}


class LangSmithReader(TraceReader):
    """Reads each run of the type `llm`, whose `inputs` are a request and whose `outputs` are its response."""

    def recognises(self, record: LogRecord) -> bool:
        return "run_type" in record.fields and not record.fields.keys().isdisjoint(
            ("inputs", "outputs", "trace_id")
        )

    def spans(self, record: LogRecord) -> Iterator[Span]:
        root_id = first_id(record.fields, ["trace_id", "parent_run_id", "id"])
        pending = [record.data]
        while pending:
            data = pending.pop()
            run = normalize_keys(data)
            kind = _KINDS.get(str(run.get("run_type", "llm")).lower(), "other")
            yield Span(kind, root_id, str(run.get("name")), run.get("outputs"), data)
            pending += reversed(as_list(run.get("child_runs")))

    def unwrap(self, record: LogRecord) -> LogRecord:
        run = record.fields
        extra = normalize_keys(decode_json(run.get("extra")))
        parameters = normalize_keys(extra.get("invocation_params"))
        settings = {
            "id": run.get("id"),
            # The run's own `session_id` is its project's, and says nothing about its chat.
            "metadata": {"thread_id": thread_id(extra)},
            "tools": parameters.get("tools") or parameters.get("functions"),
        }
        response = decode_json(run.get("outputs"))
        if isinstance(response, dict) and response.keys() == {
            "output"
        }:  # A traced function returned no dict.
            response = response["output"]
        return as_request(record, run.get("inputs"), response, settings, has_failed=bool(run.get("error")))
