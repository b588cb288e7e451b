"""The log format of LangChain's messages when dumped as plain dicts: [{"type": "human", "content": ...}]."""

from attnprobe_harness.logs.formats.base import MessageReader
from attnprobe_harness.logs.message_list import has_role_as_type, require_role
from attnprobe_harness.logs.records import Fields
from attnprobe_harness.logs.transcript import Transcript


class LangChainReader(MessageReader):
    """Reads messages that name their speaker under `type`, and whose `role` is missing or empty."""

    def recognises_message(self, message: Fields) -> bool:
        if message.get("role") or "from" in message:
            return False
        return "role" in message or has_role_as_type(message)

    def read_message(self, message: Fields, transcript: Transcript) -> None:
        # Once it has a role, it is a message that another format's reader knows.
        transcript.read({**message, "role": require_role(message)})
