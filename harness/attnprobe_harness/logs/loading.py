"""Loads the conversations in log files. A record that cannot be read is skipped, and counted with its line."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import Conversation, Tool
from attnprobe_harness.logs.formats import LOG_READERS
from attnprobe_harness.logs.formats.base import LogReader, LogRecord, MessageReader
from attnprobe_harness.logs.formats.traces import TraceIndex, TraceReader
from attnprobe_harness.logs.loaded import LoadedLogs
from attnprobe_harness.logs.message_list import SeveralListsError, split_export
from attnprobe_harness.logs.reading import SHAPE_ERRORS, read_conversation
from attnprobe_harness.logs.records import JsonRecord, UnreadableRecordError, decode_json, read_records
from attnprobe_harness.logs.repeated_replies import without_repeats
from attnprobe_harness.logs.response_body import reply_beside_request, request_id
from attnprobe_harness.logs.response_chains import ResponseChains
from attnprobe_harness.logs.user_format import records_from
from attnprobe_harness.parsing.base import MAX_FILE_BYTES, canonical_key
from attnprobe_harness.parsing.functions import Function

MAX_KEYS_SHOWN = 12
EXAMPLE_RECORD = '{"messages": [{"role": "user", "content": "Hello"}]}'


def read_logs(
    paths: Sequence[Path], key: str | None = None, log_format: str | Function | None = None
) -> LoadedLogs:
    """Read the conversations in log files, and give each a unique id. Raises InputError if there is none.

    `key` says where a record holds its messages, for records that hold several lists of them. `log_format` is a name
    in `LOG_READERS`, or a function that makes records of a file. Without it, each record's format is recognised.
    """
    if sum(path.stat().st_size for path in paths if path.is_file()) > MAX_FILE_BYTES:
        raise InputError(
            f"The logs are over the limit of {MAX_FILE_BYTES // 10**6} MB. Split them into runs."
        )
    loader = _Loader(canonical_key(key) if key else None, log_format if isinstance(log_format, str) else None)
    for path in paths:
        if callable(log_format):
            loader.load(path, records_from(log_format, path), unit="record")
        else:
            loader.load(path, read_records(path), unit="line")
    logs = loader.finish()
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


class _Loader:
    """Hands each record to the reader that recognises it, and collects the outcomes."""

    def __init__(self, messages_key: str | None, format_name: str | None) -> None:
        self._messages_key = messages_key
        self._names = {reader: name for name, reader in LOG_READERS.items()}
        self._named_reader = LOG_READERS[format_name] if format_name else None
        self._message_readers = [reader for reader in self._names if isinstance(reader, MessageReader)]
        if self._named_reader and not isinstance(self._named_reader, MessageReader):
            self._wrappers = [self._named_reader]
        elif self._named_reader or messages_key:  # The user has said how the record is to be read.
            self._wrappers = [LOG_READERS["message_lines"]]
        else:
            self._wrappers = [reader for reader in self._names if not isinstance(reader, MessageReader)]

        self._logs = LoadedLogs()
        self._request_ids: list[str | None] = []  # This has None for a conversation that is no request.
        self._tool_lists: dict[str, list[Tool]] = {}  # Each distinct list is kept once, by its JSON.
        self._chains = ResponseChains()
        self._traces = TraceIndex()

        # These describe the file that is being read.
        self._path = Path()
        self._unit = ""
        self._record_count = 0  # This counts the unreadable ones too.
        self._is_format_known = False
        self._spread: dict[tuple[LogReader, str | None], list[JsonRecord]] = defaultdict(list)

    def load(self, path: Path, records: Iterable[JsonRecord], unit: str) -> None:
        """Read one file. Conversations that are spread over several records come last."""
        self._path, self._unit, self._record_count, self._is_format_known = path, unit, 0, False
        first = None
        for json_record in records:
            if json_record.problem:
                self._logs.skipped_records.append(
                    f"{self._location(json_record.line)}: {json_record.problem}"
                )
            else:
                first = first or json_record
                self._dispatch(decode_json(json_record.data), json_record.line)
        for (reader, _), parts in self._spread.items():
            self._read_each(self._log_record([part.data for part in parts]), reader, parts[0].line)
        self._spread.clear()
        if first and not self._is_format_known and not self._messages_key:
            raise _unknown_format(path, decode_json(first.data))

    def finish(self) -> LoadedLogs:
        """Read what had to wait for all of the files, and return the logs."""
        logs = self._logs
        for span in self._traces.stand_ins():
            self._read(self._log_record(span.data), span.reader, span.location, span.default_id)
        for index, thread in self._chains.continued_starts():
            logs.conversations[index] = replace(logs.conversations[index], thread=thread)
        for request, record in self._chains.joined():
            with self._skipping_unreadable(request.location):
                self._add(record, request.reply, request.location, request.default_id)
        for request in self._chains.unjoined():
            logs.skipped_records.append(f"{request.location}: it continues a response that the logs lack")
        logs.skipped_records += self._traces.uncalled_tools(logs.conversations)
        logs.skipped_records += self._traces.unread_traces()
        logs.other_spans = self._traces.unread_count
        logs.conversations, repeated = without_repeats(logs.conversations, self._request_ids)
        logs.repeated = {index: count for index, count in enumerate(repeated) if count}
        return logs

    def _dispatch(self, data: Any, line: int) -> None:
        """Find the reader of one JSON value, which may be an export that holds many records."""
        record = self._log_record(data)
        reader = _first_to_recognise(self._wrappers, record)
        if reader is None and (inner := split_export(data, self._messages_key, self._is_wrapped)):
            for item in inner:
                self._dispatch(decode_json(item), line)
            return
        reader = reader or self._named_reader or _first_to_recognise(self._message_readers, record)
        self._is_format_known |= bool(reader or record.messages) or _has_several_lists(record)
        if reader and reader.spans_records:
            self._spread[reader, reader.conversation_id(record.fields)].append(JsonRecord(line, data))
        elif isinstance(reader, TraceReader):
            self._read_spans(record, reader, line)
        else:
            self._read_each(record, reader, line)

    def _is_wrapped(self, data: Any) -> bool:
        reader = _first_to_recognise(self._wrappers, self._log_record(data))
        return reader is not None and not reader.spans_records

    def _read_each(self, record: LogRecord, reader: LogReader | None, line: int) -> None:
        """Read each conversation of a record."""
        with self._skipping_unreadable(self._location(line)):
            for data in reader.split(record) if reader else [record.data]:
                part = record if data is record.data else self._log_record(data)
                self._read(part, reader, *self._next_place(line))

    def _read_spans(self, record: LogRecord, reader: TraceReader, line: int) -> None:
        """Read the spans that are calls of a model, and leave the others with the index of traces."""
        with self._skipping_unreadable(self._location(line)):
            for span in reader.spans(record):
                location, default_id = self._next_place(line)
                self._traces.add(span, reader, location, default_id)
                if span.kind == "model":
                    self._read(self._log_record(span.data), reader, location, default_id)

    def _read(self, record: LogRecord, reader: LogReader | None, location: str, default_id: str) -> None:
        """Add the record's conversation to the logs, or else the reason why it cannot be read."""
        if reader and (name := self._names[self._named_reader or reader]) not in self._logs.formats:
            self._logs.formats.append(name)
        with self._skipping_unreadable(location):
            record = reader.unwrap(record) if reader else record
            reply = reply_beside_request(record)
            if not self._chains.hold_if_chained(record, reply, location, default_id):
                self._add(record, reply, location, default_id)
                if reply:
                    conversations = self._logs.conversations
                    self._chains.add_start(record, conversations[-1], len(conversations) - 1)

    def _add(self, record: LogRecord, reply: list[Any], location: str, default_id: str) -> None:
        conversation, skipped_parts = read_conversation(record, reply, default_id)
        if conversation.tools:  # An equal list that was read earlier takes its place, to save memory.
            tools = self._tool_lists.setdefault(json.dumps(conversation.tools), conversation.tools)
            conversation = replace(conversation, tools=tools)
        self._logs.conversations.append(conversation)
        self._request_ids.append(request_id(record) if record.is_request or reply else None)
        self._logs.skipped_parts += [f"{location}: {part[:30]}" for part in skipped_parts]

    @contextmanager
    def _skipping_unreadable(self, location: str) -> Iterator[None]:
        try:
            yield
        except UnreadableRecordError as error:
            self._logs.skipped_records.append(f"{location}: {error}")
        except SHAPE_ERRORS:
            self._logs.skipped_records.append(f"{location}: it has a field of another form than its format's")

    def _log_record(self, data: Any) -> LogRecord:
        return LogRecord(data, self._messages_key, self._message_readers)

    def _next_place(self, line: int) -> tuple[str, str]:
        """Count one more record, and return its location and the id that it gets if it has none."""
        self._record_count += 1
        return self._location(line), f"{self._path.stem}:{self._record_count}"

    def _location(self, line: int) -> str:
        """Return where the current record is. Where a line holds many records, its number is given too."""
        number = f", record {self._record_count:,}" if self._record_count > line else ""
        return f"{self._path.name}, {self._unit} {line:,}{number}"


def _first_to_recognise(readers: Sequence[LogReader], record: LogRecord) -> LogReader | None:
    return next((reader for reader in readers if reader.recognises(record)), None)


def _has_several_lists(record: LogRecord) -> bool:
    """Return whether a record's format is known, and only a `key` is needed to read it."""
    try:
        return not record.message_list
    except UnreadableRecordError as error:
        return isinstance(error, SeveralListsError)


def _unknown_format(path: Path, first_record: Any) -> InputError:
    """Return the error for a file in which no reader recognised any record. It shows keys, and never values."""
    if isinstance(first_record, dict) and first_record:
        keys = [key[:30] for key in first_record]
        found = f"has the keys {', '.join(keys[:MAX_KEYS_SHOWN])}{' and more' if len(keys) > MAX_KEYS_SHOWN else ''}"
    else:
        found = "has no keys"
    return InputError(
        f"{path} is in no known format: its first record {found}. The known formats are {', '.join(LOG_READERS)}. "
        f"A record looks like {EXAMPLE_RECORD}. For any other, give conversations format: {{python: FILE:NAME}}."
    )
