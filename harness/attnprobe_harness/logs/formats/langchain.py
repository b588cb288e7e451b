"""The log format of LangChain's messages: as plain dicts, from `messages_to_dict`, or from `dumpd`."""

from typing import Any

from attnprobe_harness.logs.completeness import require_finished
from attnprobe_harness.logs.formats.base import MessageReader
from attnprobe_harness.logs.message_list import has_role_as_type, require_role, serialised_fields
from attnprobe_harness.logs.records import Fields, UnreadableRecordError, as_list, normalize_keys
from attnprobe_harness.logs.transcript import Transcript


class LangChainReader(MessageReader):
    """Reads messages that name their speaker by their type or their class, and replies under `generations`."""

    def recognises_message(self, message: Fields) -> bool:
        if message.get("role") or "from" in message or "parts" in message:
            return False
        return "role" in message or has_role_as_type(message) or serialised_fields(message) is not None

    def read_message(self, message: Fields, transcript: Transcript) -> None:
        fields = serialised_fields(message) or message
        require_finished(fields)
        # Once it has a role, it is a message that another format's reader knows.
        transcript.read({**fields, "role": require_role(fields)})

    def find_reply(self, response: Fields, request_messages: list[Any]) -> list[Any]:
        generations = [item for batch in as_list(response.get("generations")) for item in as_list(batch)]
        if not generations or not isinstance(generations[0], dict):
            return []
        if len(generations) > 1:
            raise UnreadableRecordError("it holds several generations, so give each a record of its own")
        generation = normalize_keys(generations[0].get("kwargs") or generations[0])
        require_finished(normalize_keys(generation.get("generation_info")))
        return [generation.get("message") or {"role": "assistant", "content": generation["text"]}]
