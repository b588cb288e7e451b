"""Messages as OpenTelemetry's GenAI conventions write them: {"role": ..., "parts": [{"type": "text", ...}]}."""

from typing import Any

from attnprobe_harness.logs.formats.base import MessageReader
from attnprobe_harness.logs.message_list import has_parts, standard_role
from attnprobe_harness.logs.records import Fields, UnreadableRecordError, as_list, decode_json, normalize_keys
from attnprobe_harness.logs.transcript import Transcript


class OpenTelemetryMessagesReader(MessageReader):
    """Reads messages whose `parts` each name their type. Other tracing tools pass them on as they are."""

    def recognises_message(self, message: Fields) -> bool:
        return has_parts(message) and any("type" in normalize_keys(part) for part in _parts(message))

    def read_message(self, message: Fields, transcript: Transcript) -> None:
        role = message["role"]
        blocks = [_as_block(part) for part in _parts(message)]
        if standard_role(role) == "tool":
            if not any(block["type"] == "tool_result" for block in blocks):
                raise UnreadableRecordError("is a tool's, and holds no result")
            role = "user"
        others = {key: value for key, value in message.items() if key != "parts"}
        # With blocks for its parts, it is a message that Anthropic's reader knows.
        transcript.read({**others, "role": role, "content": blocks})


def _parts(message: Fields) -> list[Any]:
    return as_list(decode_json(message["parts"]))


def _as_block(part: dict[str, Any]) -> dict[str, Any]:
    """Return a part as a content block. One of an unknown type stays as it is, and so is refused in a reply."""
    match part["type"]:
        case "text" if "content" in part:
            return {**part, "text": part["content"]}
        case "server_tool_call":
            return {**part, "arguments": part.get("server_tool_call")}
        case "tool_call_response" | "server_tool_call_response" as kind:
            result = next((part[key] for key in ("response", "result", kind) if key in part), None)
            return {"type": "tool_result", "tool_use_id": part.get("id"), "content": result}
        case "blob" | "file" | "uri":
            return {"type": part.get("modality") or part["type"]}
    return part
