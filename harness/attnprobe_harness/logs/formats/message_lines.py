"""The log format in which each record is one message, and a key such as `conversation_id` names its chat."""

from dataclasses import replace

from attnprobe_harness.logs.formats.base import LogReader, LogRecord
from attnprobe_harness.logs.message_list import is_message, thread_id
from attnprobe_harness.logs.records import Fields, compact_keys, first_id, normalize_keys


class MessageLinesReader(LogReader):
    """Reads a file's messages, in any format, as one conversation for each id. Those with no id make one."""

    spans_records = True

    def recognises(self, record: LogRecord) -> bool:
        return is_message(record.data)

    def conversation_id(self, fields: Fields) -> str | None:
        return thread_id(fields) or first_id(compact_keys(fields), ("convid", "dialogid", "dialogueid"))

    def unwrap(self, record: LogRecord) -> LogRecord:
        messages = record.data
        conversation_id = self.conversation_id(normalize_keys(messages[0]))
        return replace(record, data={"conversation_id": conversation_id, "messages": messages})
