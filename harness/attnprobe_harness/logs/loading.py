"""Loads the conversations in log files. A record that cannot be read is skipped, and counted with its line."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import Conversation, Tool
from attnprobe_harness.logs.formats import LOG_READERS
from attnprobe_harness.logs.formats.base import LogReader, LogRecord, MessageReader, read_conversation
from attnprobe_harness.logs.message_list import split_export
from attnprobe_harness.logs.records import JsonRecord, UnreadableRecordError, read_records
from attnprobe_harness.parsing.base import MAX_FILE_BYTES, canonical_key

MAX_SKIPS_SHOWN = 5
EXAMPLE_RECORD = '{"messages": [{"role": "user", "content": "Hello"}]}'


@dataclass(slots=True)
class LoadedLogs:
    """The conversations in a set of log files, and what was skipped. Each skip names its file, line and cause."""

    conversations: list[Conversation] = field(default_factory=list)
    skipped_records: list[str] = field(default_factory=list)
    # These are parts, such as images, of records that were otherwise read.
    skipped_parts: list[str] = field(default_factory=list)

    @property
    def notes(self) -> Iterator[str]:
        """Yield a sentence about the skipped records and one about the skipped parts, where there are any."""
        for heading, skips in (
            ("Records of the logs that could not be read, and are skipped", self.skipped_records),
            ("Parts of the logs that are not text, and are skipped", self.skipped_parts),
        ):
            if skips:
                more = f"; and {len(skips) - MAX_SKIPS_SHOWN:,} more" if len(skips) > MAX_SKIPS_SHOWN else ""
                yield f"{heading}: {len(skips):,} ({'; '.join(skips[:MAX_SKIPS_SHOWN])}{more})."


def read_logs(paths: Sequence[Path], key: str | None = None) -> LoadedLogs:
    """Read the conversations in log files, and give each a unique id. Raises InputError if there is none.

    `key` says where a record holds its messages, for records that hold several lists of them.
    """
    if sum(path.stat().st_size for path in paths if path.is_file()) > MAX_FILE_BYTES:
        raise InputError(
            f"The logs are over the limit of {MAX_FILE_BYTES // 10**6} MB. Split them into runs."
        )
    logs = LoadedLogs()
    for path in paths:
        _FileLoader(path, logs, messages_key=canonical_key(key) if key else None).load()
    if not logs.conversations:
        first_skip = f" {logs.skipped_records[0]}." if logs.skipped_records else ""
        subject = f"{paths[0]} holds" if len(paths) == 1 else "The logs hold"
        raise InputError(
            f"{subject} no messages that can be read.{first_skip} A record looks like {EXAMPLE_RECORD}."
        )
    _number_repeated_ids(logs.conversations)
    return logs


def _number_repeated_ids(conversations: list[Conversation]) -> None:
    """Append #2, #3 and so on to each id that an earlier conversation has."""
    uses = Counter[str]()
    for index, conversation in enumerate(conversations):
        uses[conversation.id] += 1
        if uses[conversation.id] > 1:
            conversations[index] = replace(conversation, id=f"{conversation.id}#{uses[conversation.id]}")


class _FileLoader:
    """Hands each record of one file to the reader that recognises it, and adds the outcome to `logs`."""

    def __init__(self, path: Path, logs: LoadedLogs, messages_key: str | None) -> None:
        self._path = path
        self._logs = logs
        self._messages_key = messages_key
        readers = LOG_READERS.values()
        self._spanning_readers = [reader for reader in readers if reader.spans_records]
        self._single_record_readers = [reader for reader in readers if not reader.spans_records]
        self._message_readers = [reader for reader in readers if isinstance(reader, MessageReader)]
        self._conversation_count = 0  # This counts the unreadable ones too.
        self._tool_lists: dict[str, list[Tool]] = {}  # Each distinct list is kept once, by its JSON.

    def load(self) -> None:
        """Read the whole file. Conversations that are spread over several records come last."""
        spread: dict[tuple[LogReader, str | None], list[JsonRecord]] = defaultdict(list)
        for json_record in read_records(self._path):
            if json_record.problem:
                self._logs.skipped_records.append(
                    f"{self._location(json_record.line)}: {json_record.problem}"
                )
                continue
            record = self._log_record(json_record.data)
            if reader := _first_to_recognise(self._spanning_readers, record):
                spread[reader, reader.conversation_id(record.fields)].append(json_record)
                continue
            for data in split_export(json_record.data, self._messages_key):
                record = self._log_record(data)
                self._add(record, _first_to_recognise(self._single_record_readers, record), json_record.line)
        for (reader, _), parts in spread.items():
            self._add(self._log_record([part.data for part in parts]), reader, parts[0].line)

    def _log_record(self, data: Any) -> LogRecord:
        return LogRecord(
            data,
            default_id=f"{self._path.stem}:{self._conversation_count + 1}",
            messages_key=self._messages_key,
            message_readers=self._message_readers,
            skipped_parts=[],
        )

    def _add(self, record: LogRecord, reader: LogReader | None, line: int) -> None:
        """Add the record's conversation to the logs, or else the reason why it cannot be read."""
        self._conversation_count += 1
        try:
            # If no reader recognises the record, `read_conversation` raises the error that says what it lacks.
            conversation = reader.read(record) if reader else read_conversation(record)
        except UnreadableRecordError as error:
            self._logs.skipped_records.append(f"{self._location(line)}: {error}")
            return
        self._logs.conversations.append(self._with_shared_tools(conversation))
        self._logs.skipped_parts += [f"{self._location(line)}: {part[:30]}" for part in record.skipped_parts]

    def _with_shared_tools(self, conversation: Conversation) -> Conversation:
        """Return the conversation with an equal tool list that was read earlier, if there is one, to save memory."""
        if not conversation.tools:
            return conversation
        tools = self._tool_lists.setdefault(json.dumps(conversation.tools), conversation.tools)
        return replace(conversation, tools=tools)

    def _location(self, line: int) -> str:
        """Return where the current record is. Where a line holds many records, its number is given too."""
        number = f", record {self._conversation_count:,}" if self._conversation_count > line else ""
        return f"{self._path.name}, line {line:,}{number}"


def _first_to_recognise(readers: Sequence[LogReader], record: LogRecord) -> LogReader | None:
    return next((reader for reader in readers if reader.recognises(record)), None)
