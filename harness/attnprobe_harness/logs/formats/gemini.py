"""The log format of Gemini's API: {"contents": [{"role": "model", "parts": [...]}]}, in camelCase or snake_case."""

from typing import Any

from attnprobe_harness.logs.completeness import require_finished
from attnprobe_harness.logs.formats.base import MessageReader
from attnprobe_harness.logs.message_list import has_parts, standard_role
from attnprobe_harness.logs.records import (
    Fields,
    UnreadableRecordError,
    as_list,
    compact_keys,
    decode_json,
    normalize_keys,
)
from attnprobe_harness.logs.transcript import Transcript

# A part has one field that is its data. These others only describe it.
_ANNOTATIONS = ("thought", "thoughtsignature", "mediaresolution", "mediaprocessing")


class GeminiReader(MessageReader):
    """Reads messages whose `parts` name no type, and replies under `candidates`."""

    def recognises_message(self, message: Fields) -> bool:
        return has_parts(message) and not any("type" in normalize_keys(part) for part in _parts(message))

    def read_message(self, message: Fields, transcript: Transcript) -> None:
        role = message.get("role") or "user"
        blocks: list[dict[str, Any]] = []
        for block in (block for part in _parts(message) for block in _as_blocks(part)):
            if block["type"] == "text" and blocks and blocks[-1]["type"] == "text":
                blocks[-1]["text"] += block["text"]  # A part may end in the middle of a word.
            else:
                blocks.append(block)
        others = {key: value for key, value in message.items() if key != "parts"}
        # With blocks for its parts, it is a message that Anthropic's reader knows.
        transcript.read(
            {**others, "role": "user" if standard_role(role) == "tool" else role, "content": blocks}
        )

    def find_reply(self, response: Fields, request_messages: list[Any]) -> list[Any]:
        body = compact_keys(response)
        # Google's Agent Development Kit logs the one candidate by itself.
        is_candidate = "parts" in normalize_keys(body.get("content"))
        candidates = [response] if is_candidate else body.get("candidates")
        if not isinstance(candidates, list) or not any(isinstance(item, dict) for item in candidates):
            return []
        if len(candidates) > 1:
            raise UnreadableRecordError("it holds several candidates, so give each a record of its own")
        candidate = normalize_keys(candidates[0])
        require_finished(candidate)
        if "parts" not in (content := normalize_keys(candidate.get("content"))):
            return []
        # Where the SDK ran the tools itself, their calls are only here, after a copy of the request.
        automatic_calls = body.get("automaticfunctioncallinghistory", [])[len(request_messages) :]
        return [*automatic_calls, {**content, "role": "model"}]


def _parts(message: Fields) -> list[Any]:
    return as_list(decode_json(message["parts"]))


def _as_blocks(logged: Any) -> list[dict[str, Any]]:
    """Return a part as content blocks. An unknown field becomes a block of that type, and so is refused in a reply."""
    part = {"text": logged} if isinstance(logged, str) else compact_keys(logged)
    if not part and logged:
        raise UnreadableRecordError("has a part of no known form")
    blocks = []
    for key, value in part.items():
        if key in _ANNOTATIONS or key.endswith("metadata") or (key == "text" and part.get("thought")):
            continue
        block = _as_block(key, value)
        if block["type"] == "tool_use" and "thoughtsignature" in part:
            block["extra_content"] = {"google": {"thought_signature": part["thoughtsignature"]}}
        blocks.append(block)
    return blocks


def _as_block(key: str, value: Any) -> dict[str, Any]:
    fields = compact_keys(decode_json(value)) if key != "text" else {}
    match key:
        case "text":
            return {"type": "text", "text": value}
        case "functioncall" | "toolcall":
            if fields.get("partialargs"):
                raise UnreadableRecordError("has only a piece of a streamed call")
            name = fields.get("name") or fields.get("toolname") or fields.get("tooltype")
            return {**fields, "type": "tool_use", "name": name}
        case "executablecode":
            return {"type": "tool_use", "id": fields.get("id"), "name": "code_execution", "input": value}
        case "functionresponse" | "toolresponse" | "codeexecutionresult":
            result = fields.get("response", fields.get("output"))
            # The API takes only an object, so a plain result is wrapped in one.
            if isinstance(result, dict) and list(result) in (["output"], ["result"]):
                (result,) = result.values()
            return {
                "type": "tool_result",
                "tool_use_id": fields.get("id"),
                "name": fields.get("name"),
                "content": result,
            }
        case "inlinedata" | "filedata":
            return {"type": str(fields.get("mimetype", "file")).partition("/")[0]}
    return {"type": key}
