"""The log format in which each record is one message, and a key such as `conversation_id` names its chat."""

from dataclasses import replace

from attnprobe_harness.logs.conversation import Conversation
from attnprobe_harness.logs.formats.base import LogReader, LogRecord, read_conversation
from attnprobe_harness.logs.message_list import is_message
from attnprobe_harness.logs.records import normalize_keys


class MessageLinesReader(LogReader):
    """Reads a file's messages, in any format, as one conversation for each id. Those with no id make one."""

    spans_records = True

    def recognises(self, record: LogRecord) -> bool:
        return is_message(record.data)

    def read(self, record: LogRecord) -> Conversation:
        messages = record.data
        conversation_id = self.conversation_id(normalize_keys(messages[0]))
        return read_conversation(
            replace(record, data={"conversation_id": conversation_id, "messages": messages})
        )
