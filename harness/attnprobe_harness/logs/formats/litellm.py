"""The log format of LiteLLM: its standard logging payload, and the rows of its proxy's spend logs."""

import re
from collections.abc import Iterator

from attnprobe_harness.logs.formats.base import LogRecord
from attnprobe_harness.logs.formats.traces import Span, TraceReader, as_request
from attnprobe_harness.logs.message_list import thread_id
from attnprobe_harness.logs.reading import ID_KEYS
from attnprobe_harness.logs.records import decode_json, first_id, normalize_keys

_CALL_WITH_NO_REPLY = re.compile(r"embedding|rerank|moderation|image|speech|transcription")
_PARAMETERS = ("tools", "functions", "system", "instructions", "previous_response_id")


class LiteLLMReader(TraceReader):
    """Reads `messages` and `response`, with the tools and other settings that are under `model_parameters`."""

    def recognises(self, record: LogRecord) -> bool:
        fields = record.fields
        return ("call_type" in fields or "model_parameters" in fields) and fields.keys() >= {
            "messages",
            "response",
        }

    def spans(self, record: LogRecord) -> Iterator[Span]:
        has_no_reply = _CALL_WITH_NO_REPLY.search(str(record.fields.get("call_type")))
        yield Span(
            "other" if has_no_reply else "model", trace_id=None, name="", output=None, data=record.data
        )

    def unwrap(self, record: LogRecord) -> LogRecord:
        fields = record.fields
        # A spend log has the request here, and may have {} as its messages.
        proxy_request = normalize_keys(decode_json(fields.get("proxy_server_request")))
        parameters = proxy_request | normalize_keys(decode_json(fields.get("model_parameters"))) | fields
        settings = {
            **{key: parameters.get(key) for key in _PARAMETERS},
            "id": first_id(fields, ID_KEYS),
            "metadata": {"thread_id": thread_id(fields)},
        }
        request = decode_json(fields.get("messages")) or proxy_request
        return as_request(
            record, request, fields.get("response"), settings, fields.get("status") == "failure"
        )
