"""Finds the conversations in log files. What cannot be read is skipped and counted, with its line."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import Conversation, Tool
from attnprobe_harness.logs.left_out import refuse_broken_off, refuse_unread
from attnprobe_harness.logs.messages import ROLES, MalformedError, Transcript, is_message, tidy_keys
from attnprobe_harness.logs.records import Record, read_records
from attnprobe_harness.logs.tools import as_function, listed_tools
from attnprobe_harness.parsing.base import MAX_FILE_BYTES, canonical_key

MESSAGE_KEYS = ("messages", "conversations", "conversation", "input")
THREAD_KEYS = ("conversation_id", "session_id", "thread_id", "chat_id")
ID_KEYS = (*THREAD_KEYS, "custom_id", "id")
DEEPEST = 3  # levels of a record in which its messages are looked for
SHOWN = 5
EXAMPLE = '{"messages": [{"role": "user", "content": "Hello"}]}'


@dataclass(slots=True)
class Log:
    conversations: list[Conversation] = field(default_factory=list)
    skipped_records: list[str] = field(default_factory=list)  # each one's place and fault
    skipped_parts: list[str] = field(default_factory=list)

    @property
    def notes(self) -> Iterator[str]:
        for what, skipped in (
            ("Records of the logs that could not be read, and are skipped", self.skipped_records),
            ("Parts of the logs that are not text, and are skipped", self.skipped_parts),
        ):
            if skipped:
                more = f"; and {len(skipped) - SHOWN:,} more" if len(skipped) > SHOWN else ""
                yield f"{what}: {len(skipped):,} ({'; '.join(skipped[:SHOWN])}{more})."


def read_logs(paths: Sequence[Path], key: str | None = None) -> Log:
    """`key` says where a record holds its messages, for records that hold several lists of them."""
    if sum(path.stat().st_size for path in paths if path.is_file()) > MAX_FILE_BYTES:
        raise InputError(
            f"The logs are over the limit of {MAX_FILE_BYTES // 10**6} MB. Split them into runs."
        )
    log = Log()
    for path in paths:
        _FileReader(path, log, key and canonical_key(key)).read()
    if not log.conversations:
        first = f" {log.skipped_records[0]}." if log.skipped_records else ""
        named = f"{paths[0]} holds" if len(paths) == 1 else "The logs hold"
        raise InputError(f"{named} no messages that can be read.{first} A record looks like {EXAMPLE}.")
    seen = Counter[str]()
    for at, conversation in enumerate(log.conversations):
        seen[conversation.id] += 1
        if seen[conversation.id] > 1:
            log.conversations[at] = replace(conversation, id=f"{conversation.id}#{seen[conversation.id]}")
    return log


class _FileReader:
    def __init__(self, path: Path, log: Log, key: str | None) -> None:
        self._path, self._log, self._key = path, log, key
        self._taken = 0
        self._tools: dict[str, list[Tool]] = {}  # most records repeat one list

    def read(self) -> None:
        threads: dict[str | None, list[Record]] = defaultdict(list)
        for record in read_records(self._path):
            if record.problem:
                self._log.skipped_records.append(f"{self._place(record)}: {record.problem}")
            elif is_message(record.data):  # the file lists messages, not conversations
                threads[_first(tidy_keys(record.data), THREAD_KEYS)].append(record)
            else:
                for data in _unwrapped(record.data, self._key):
                    self._take(replace(record, data=data))
        for name, own in threads.items():
            messages = [record.data for record in own]
            self._take(Record(own[0].line, {"conversation_id": name, "messages": messages}))

    def _take(self, record: Record) -> None:
        self._taken += 1
        place, parts = self._place(record), list[str]()
        try:
            self._log.conversations.append(self._conversation(record.data, parts))
            self._log.skipped_parts += [f"{place}: {kind[:30]}" for kind in map(str, parts)]
        except MalformedError as error:
            self._log.skipped_records.append(f"{place}: {error}")

    def _conversation(self, data: Any, skipped: list[str]) -> Conversation:
        outer = {"messages": data} if isinstance(data, list) else tidy_keys(data)
        holder, items = _find_messages(outer, self._key)
        fields, transcript = outer | holder, Transcript(skipped.append)
        if instructions := fields.get("system") or fields.get("instructions") or fields.get("system_prompt"):
            opening = Transcript(skipped.append)
            opening.add({"role": "system", "content": instructions})
            if not (items and str(tidy_keys(items[0]).get("role")).lower() == "system"):
                transcript.messages = opening.messages
        for item in (*items, *_response(fields, items)):
            refuse_broken_off(item)
            transcript.add(item)
        messages = transcript.messages
        start = next(
            (at for at, message in enumerate(messages) if message["role"] != "system"), len(messages)
        )
        if not messages:
            raise MalformedError("it holds no messages")
        refuse_unread(fields, items, messages)
        tools = [as_function(tool) for tool in listed_tools(fields.get("tools") or fields.get("functions"))]
        return Conversation(
            id=_first(outer, ID_KEYS) or f"{self._path.stem}:{self._taken}",
            system="\n\n".join(message["content"] for message in messages[:start]),
            messages=messages[start:],
            tools=self._functions(tools, skipped),
            variables=fields.get("chat_template_kwargs"),
            has_provider_tools=None in tools,
            thread=_thread(fields),
            refusals=sorted(transcript.refusals),
        )

    def _functions(self, tools: list[Tool | None], skipped: list[str]) -> list[Tool] | None:
        skipped += ["a tool that is no function" for tool in tools if tool is None]
        functions = [tool for tool in tools if tool]
        return self._tools.setdefault(json.dumps(functions), functions) or None

    def _place(self, record: Record) -> str:
        """A list that is saved on one line needs its records counted."""
        counted = f", record {self._taken:,}" if self._taken > record.line else ""
        return f"{self._path.name}, line {record.line:,}{counted}"


def _first(fields: dict[str, Any], keys: Sequence[str]) -> str | None:
    found = next((fields[key] for key in keys if isinstance(fields.get(key), str | int)), "")
    return str(found).encode(errors="replace").decode() or None


def _thread(fields: dict[str, Any]) -> str | None:
    keys = [*THREAD_KEYS, *(key.replace("_", "") for key in THREAD_KEYS)]
    return _first(fields, keys) or _first(tidy_keys(fields.get("metadata")), keys)


def _as_messages(value: Any) -> list[Any] | None:
    if isinstance(value, str) and value.lstrip().startswith("[{"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return None
    return value if isinstance(value, list) and any(map(is_message, value[:3])) else None


def _find_messages(record: dict[str, Any], key: str | None) -> tuple[dict[str, Any], list[Any]]:
    """The list of messages that lies least deep, and the mapping that holds it."""
    level = [record]
    for _ in range(DEEPEST):
        found = {
            name: (holder, items)
            for holder in level
            for name, value in holder.items()
            if name != "output" or key == name
            if (items := _as_messages(value))
        }
        for holder in level:  # the Responses API takes a lone question as text
            if isinstance(holder.get("input"), str) and holder.keys() & {"instructions", "model"}:
                found.setdefault("input", (holder, [{"role": "user", "content": holder["input"]}]))
        if name := next((name for name in ((key,) if key else MESSAGE_KEYS) if name in found), None):
            return found[name]
        if len(found) > 1 and not key:
            raise MalformedError(
                f"it holds messages under {' and '.join(found)}, so give conversations a key"
            )
        if found and not key:
            return next(iter(found.values()))
        level = [tidy_keys(value) for holder in level for value in holder.values() if isinstance(value, dict)]
    raise MalformedError(f"it holds no messages under {key}" if key else "it holds no list of messages")


def _unwrapped(data: Any, key: str | None) -> list[Any]:
    """An export may be one object that lists its records under a key, or by their ids."""

    def is_record(item: Any) -> bool:
        try:
            return not is_message(item) and bool(_as_messages(item) or _find_messages(tidy_keys(item), key))
        except MalformedError:
            return False

    if not isinstance(data, dict) or any(map(_as_messages, data.values())):
        return [data]
    lists = [value for value in data.values() if isinstance(value, list) and any(map(is_record, value[:3]))]
    if len(lists) == 1:
        return lists[0]
    if len(data) > 1 and all(isinstance(value, dict) and is_record(value) for value in data.values()):
        return [{"id": name, **value} for name, value in data.items()]
    return [data]


def _response(fields: dict[str, Any], items: list[Any]) -> list[Any]:
    """The reply, where a record holds it beside its request."""
    response = fields.get("response") or fields.get("completion") or fields
    refuse_broken_off(fields)
    if isinstance(response, str):
        answered = ROLES.get(str(tidy_keys(items[-1]).get("role")).lower()) == "assistant"
        return [] if answered else [{"role": "assistant", "content": response}]
    response = tidy_keys(tidy_keys(response).get("body") or response)
    refuse_broken_off(response)
    if isinstance(choices := response.get("choices"), list) and choices:
        if len(choices) > 1:
            raise MalformedError("it holds several choices, so give each a record of its own")
        refuse_broken_off(choices[0])
        return [tidy_keys(choices[0]).get("message")]
    if (output := _as_messages(response.get("output"))) and output is not items:
        return output
    return [one for one in (response, tidy_keys(response.get("output"))) if one.get("role") == "assistant"][
        :1
    ]
