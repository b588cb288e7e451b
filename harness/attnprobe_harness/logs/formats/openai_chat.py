"""The log format of OpenAI's Chat Completions API: {"messages": [{"role": ..., "content": ...}]}."""

from typing import Any

from attnprobe_harness.logs.completeness import require_finished
from attnprobe_harness.logs.formats.base import LogRecord, MessageReader
from attnprobe_harness.logs.message_list import (
    CALL_KEYS,
    content_of,
    has_tool_blocks,
    require_role,
    standard_role,
)
from attnprobe_harness.logs.records import Fields, UnreadableRecordError, as_list, normalize_keys
from attnprobe_harness.logs.transcript import Transcript


class OpenAIChatReader(MessageReader):
    """Reads messages that have a role, with any tool calls beside their content, and replies under `choices`."""

    def recognises(self, record: LogRecord) -> bool:
        """Return whether every message is in this format, since other formats write plain messages alike."""
        if not record.messages or record.message_list.key == "input":
            return False
        return all(map(self.recognises_message, record.messages))

    def recognises_message(self, message: Fields) -> bool:
        role = message.get("role")
        return bool(role) and standard_role(str(role)) != "function_call" and not has_tool_blocks(message)

    def read_message(self, message: Fields, transcript: Transcript) -> None:
        role = require_role(message)
        content = content_of(message)
        if role == "tool":
            transcript.add_result(content, call_id=message.get("tool_call_id"), tool_name=message.get("name"))
            return
        text = transcript.text_of(as_list(content))
        if role == "assistant":
            add_assistant_message(message, text, calls_beside_content(message), transcript)
        else:
            transcript.add_text(role, text)

    def find_reply(self, response: Fields, request_messages: list[Any]) -> list[Any]:
        choices = response.get("choices")
        if not isinstance(choices, list) or not choices:
            return []
        if len(choices) > 1:
            raise UnreadableRecordError("it holds several choices, so give each a record of its own")
        choice = normalize_keys(choices[0])
        require_finished(choice)
        return [choice.get("message")]


def add_assistant_message(message: Fields, text: str, calls: list[Any], transcript: Transcript) -> None:
    """Add a reply with its text, calls and reasoning, and note it if the provider marks it as a refusal."""
    transcript.add_reply(text, calls, reasoning=message.get("reasoning_content"))
    block_types = [normalize_keys(block).get("type") for block in as_list(content_of(message))]
    if message.get("refusal") or "refusal" in block_types:
        transcript.refusals.add(text)


def calls_beside_content(message: Fields) -> list[Any]:
    """Return a message's tool calls. LangChain may keep them under `additional_kwargs`, or in both places."""
    for source in (message, normalize_keys(message.get("additional_kwargs"))):
        if calls := [call for key in CALL_KEYS if key in source for call in as_list(source[key])]:
            return calls
    return []
