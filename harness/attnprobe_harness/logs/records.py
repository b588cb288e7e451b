"""Reads a JSON or JSON Lines file one record at a time, and has the helpers for looking inside a record."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from attnprobe_harness.errors import InputError
from attnprobe_harness.parsing.base import canonical_key, read_text

Fields = dict[str, Any]  # This is a JSON object whose keys have been through `normalize_keys`.

_DECODER = json.JSONDecoder(strict=False)  # A string may hold the raw line breaks that it was typed with.
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[\s,]*")
_LINE = re.compile(r"[^\n]+")
_JSON_START = re.compile(r'\s*"?[\[{]')
_LINES_SAMPLED = 20

_cached_canonical_key = lru_cache(maxsize=1000)(canonical_key)


class UnreadableRecordError(ValueError):
    """One record of a log cannot be read whole. The error never quotes a chat message, since a report may show it."""


@dataclass(frozen=True, slots=True)
class JsonRecord:
    """One JSON value of a file, with the line on which it starts."""

    line: int
    data: Any
    problem: str | None = None  # If the line is not valid JSON, this says why, and `data` is None.


def read_records(path: Path) -> Iterator[JsonRecord]:
    """Yield the lines of a JSON Lines file, the items of a JSON list, or a series of JSON documents."""
    text = read_text(path)
    start = _skip(_SPACE, text, 0)
    try:
        if _is_json_lines(text, start):
            yield from _read_lines(text)
        else:
            yield from _read_documents(text, start)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Save it as a JSON list, or as JSON "
            "Lines with one record a line."
        ) from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply.") from None


def _is_json_lines(text: str, start: int) -> bool:
    """Return whether most of the first lines are whole records. In an indented list, few lines are."""
    sampled = [match[0].strip() for match in islice(_LINE.finditer(text, start), _LINES_SAMPLED)]
    lines = [line for line in sampled if line]
    if len(lines) < 2 or lines[0] == "[" or lines[-1][0] in "]}":
        return False
    whole_records = sum(line[0] + line[-1] in ("{}", "[]") for line in lines)
    return 2 * whole_records >= len(lines)


def _read_lines(text: str) -> Iterator[JsonRecord]:
    """Yield a record for each line that is not blank. A line that is not JSON does not stop the others."""
    line_number = 1
    counted_to = 0
    for match in _LINE.finditer(text):
        line_number += text.count("\n", counted_to, match.start())
        counted_to = match.start()
        if line := match[0].strip():
            try:
                yield JsonRecord(line_number, _DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "nested too deeply")
                yield JsonRecord(line_number, data=None, problem=f"not valid JSON ({cause})")


def _read_documents(text: str, offset: int) -> Iterator[JsonRecord]:
    """Yield the items of the list at `offset` or, if there is no list, each JSON value from there on.

    A list is decoded item by item, so that what its records hold beside their messages is never all in memory.
    """
    is_list = text.startswith("[", offset)
    if is_list:
        offset = _skip(_SPACE, text, offset + 1)
    line_number = 1
    counted_to = 0
    while not text.startswith("]", offset) if is_list else offset < len(text):
        line_number += text.count("\n", counted_to, offset)
        counted_to = offset
        data, end = _DECODER.raw_decode(text, offset)
        yield JsonRecord(line_number, data)
        offset = _skip(_SEPARATOR, text, end)
    if is_list and (rest := _skip(_SPACE, text, offset + 1)) < len(text):
        raise json.JSONDecodeError("More follows the list", text, rest)


def _skip(pattern: re.Pattern[str], text: str, offset: int) -> int:
    """Return the offset just past whatever the pattern matches at `offset`."""
    match = pattern.match(text, offset)
    return match.end() if match else offset


def normalize_keys(data: Any) -> Fields:
    """Return a JSON object with its keys in lower case and with underscores. Any other value gives {}."""
    if not isinstance(data, dict):
        return {}
    return {_cached_canonical_key(key): value for key, value in data.items()}


def compact_keys(data: Any) -> Fields:
    """Return a JSON object without its nulls, and with keys that are the same for camelCase and snake_case."""
    return {key.replace("_", ""): value for key, value in normalize_keys(data).items() if value is not None}


def decode_json(value: Any) -> Any:
    """Return the object or list that a string spells, even if encoded twice. Other values stay as they are."""
    if not isinstance(value, str) or not _JSON_START.match(value):
        return value
    try:
        return decode_json(_DECODER.decode(value))
    except (ValueError, RecursionError):
        return value


def first_id(fields: Fields, keys: Sequence[str]) -> str | None:
    """Return the first text or whole number under one of the keys, as text. An empty text gives None."""
    value = next((fields[key] for key in keys if isinstance(fields.get(key), str | int)), "")
    return valid_unicode(str(value)) or None


def as_list(value: Any) -> list[Any]:
    """Return a list as it is, None as an empty list, and any other value as a list of one."""
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def valid_unicode(text: str) -> str:
    """Replace each half of a surrogate pair, which JSON can spell but UTF-8 cannot store, with "?"."""
    return text if text.isascii() else text.encode(errors="replace").decode()
