"""The ShareGPT log format: {"conversations": [{"from": "human", "value": ...}]}."""

import json

from attnprobe_harness.logs.formats.base import MessageReader
from attnprobe_harness.logs.formats.openai_chat import add_assistant_message
from attnprobe_harness.logs.message_list import content_of, require_role, standard_role
from attnprobe_harness.logs.records import Fields, as_list
from attnprobe_harness.logs.transcript import Transcript


class ShareGPTReader(MessageReader):
    """Reads messages that name their speaker under `from`, and tool calls that are messages of their own."""

    def recognises_message(self, message: Fields) -> bool:
        if role := message.get("role"):
            return standard_role(str(role)) == "function_call"
        return "from" in message

    def read_message(self, message: Fields, transcript: Transcript) -> None:
        role = require_role(message)
        if role == "function_call":
            content = content_of(message)
            calls = json.loads(content) if isinstance(content, str) else content
            others = {key: value for key, value in message.items() if value is not content}
            add_assistant_message(others, [], as_list(calls), transcript)
        else:
            # Once it has a role, it is a message that another format's reader knows.
            transcript.read({**message, "role": role})
