"""The log format of OpenAI's Chat Completions API: {"messages": [{"role": ..., "content": ...}]}."""

from typing import Any

from attnprobe_harness.logs.completeness import finish_reasons, require_finished, require_message_read
from attnprobe_harness.logs.conversation import parse_arguments
from attnprobe_harness.logs.formats.base import LogRecord, MessageReader
from attnprobe_harness.logs.message_list import (
    CALL_KEYS,
    content_of,
    has_parts,
    has_tool_blocks,
    require_role,
    standard_role,
)
from attnprobe_harness.logs.records import Fields, UnreadableRecordError, as_list, decode_json, normalize_keys
from attnprobe_harness.logs.transcript import Transcript, name_and_arguments

_KEYS_WITH_CALLS = frozenset((*CALL_KEYS, "additional_kwargs"))


class OpenAIChatReader(MessageReader):
    """Reads messages that have a role, with any tool calls beside their content, and replies under `choices`."""

    def recognises(self, record: LogRecord) -> bool:
        """Return whether every message is in this format, since other formats write plain messages alike."""
        if not record.messages or record.message_list.key == "input":
            return False
        return all(map(self.recognises_message, record.messages))

    def recognises_message(self, message: Fields) -> bool:
        role = message.get("role")
        if not role or standard_role(str(role)) == "function_call":
            return False
        return not has_parts(message) and not has_tool_blocks(message)

    def read_message(self, message: Fields, transcript: Transcript) -> None:
        role = require_role(message)
        content = content_of(message)
        if role == "tool":
            transcript.add_result(content, call_id=message.get("tool_call_id"), tool_name=message.get("name"))
            return
        if role == "assistant":
            add_assistant_message(message, as_list(content), [], transcript)
            return
        text = transcript.text_of(as_list(content))
        if calls := calls_beside_content(message):
            if role != "user":
                raise UnreadableRecordError("is a system message with a tool call")
            transcript.skip_user_calls(calls)
        if text or not calls:
            transcript.add_text(role, text)

    def find_reply(self, response: Fields, request_messages: list[Any]) -> list[Any]:
        choices = response.get("choices")
        if not isinstance(choices, list) or not choices:
            return []
        if len(choices) > 1:
            raise UnreadableRecordError("it holds several choices, so give each a record of its own")
        choice = normalize_keys(choices[0])
        require_finished(choice)
        message = normalize_keys(decode_json(choice.get("message")))
        # The reason goes with the message, since it tells whether a call is missing from it.
        return [{"finish_reason": next(iter(finish_reasons(choice)), None), **message}]


def add_assistant_message(
    message: Fields, blocks: list[Any], call_blocks: list[Any], transcript: Transcript
) -> None:
    """Add a reply from its content blocks and the fields beside them, or refuse it if part of it would be lost."""
    extras = normalize_keys(message.get("additional_kwargs"))  # LangChain keeps a provider's own fields here.
    spoken = normalize_keys(message.get("audio")).get("transcript")
    refusal = message.get("refusal") or extras.get("refusal")
    text = transcript.text_of(blocks, is_reply=True) or transcript.text_of(as_list(spoken or refusal))
    calls = _merged(call_blocks, calls_beside_content(message))
    if signatures := extras.get("__gemini_function_call_thought_signatures__"):
        calls = [
            {"extra_content": {"google": {"thought_signature": signatures.get(call.get("id"))}}, **call}
            for call in calls
        ]
    transcript.add_reply(
        text, calls, reasoning=message.get("reasoning_content") or extras.get("reasoning_content")
    )
    require_message_read(message, content_of(message), transcript.messages[-1])
    if refusal or any(isinstance(block, dict) and block.get("type") == "refusal" for block in blocks):
        transcript.refusals.add(text)


def calls_beside_content(message: Fields) -> list[Any]:
    """Return a message's tool calls. LangChain may keep them under `additional_kwargs`, or in both places."""
    if _KEYS_WITH_CALLS.isdisjoint(message):
        return []
    own, extra = (
        [
            decode_json(call)
            for key in CALL_KEYS
            if source.get(key)
            for call in as_list(decode_json(source[key]))
        ]
        for source in (message, normalize_keys(message.get("additional_kwargs")))
    )
    return _merged(own, extra)


def _merged(calls: list[Any], more_calls: list[Any]) -> list[Any]:
    """Return the calls, and then those of the others that are no copy of one of them."""
    if not calls or not more_calls:
        return calls or more_calls
    known = [_comparable(call) for call in calls]
    return [*calls, *(call for call in more_calls if _comparable(call) not in known)]


def _comparable(call: dict[str, Any]) -> tuple[str, Any]:
    name, arguments = name_and_arguments(call)
    parsed = parse_arguments(arguments)
    return name, arguments if parsed is None else parsed
