"""The records of a JSON list or of JSON Lines, one at a time, each with its line."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attnprobe_harness.errors import InputError
from attnprobe_harness.parsing.base import read_text

_DECODER = json.JSONDecoder(strict=False)  # a text may keep the line breaks that it was typed with
_SPACE, _SEPARATOR = re.compile(r"\s*"), re.compile(r"[\s,]*")
_LINE = re.compile(r"[^\n]+")


@dataclass(frozen=True, slots=True)
class Record:
    line: int
    data: Any
    problem: str | None = None  # of a line that is not JSON


def read_records(path: Path) -> Iterator[Record]:
    text = read_text(path)
    start = _after(_SPACE, text, 0)
    try:
        if _one_to_a_line(text, start):
            yield from _lines(text)
        else:
            yield from _documents(text, start)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Save it as a JSON list, or as JSON "
            "Lines with one record a line."
        ) from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply.") from None


def _one_to_a_line(text: str, start: int) -> bool:
    """Whether most of its first lines are whole records. In an indented list, few lines are."""
    lines = [match[0].strip() for match, _ in zip(_LINE.finditer(text, start), range(20), strict=False)]
    lines = [line for line in lines if line]
    whole = sum(line[0] + line[-1] in ("{}", "[]") for line in lines)
    return len(lines) > 1 and lines[0] != "[" and 2 * whole >= len(lines) and lines[-1][0] not in "]}"


def _lines(text: str) -> Iterator[Record]:
    number, counted = 1, 0
    for match in _LINE.finditer(text):
        number, counted = number + text.count("\n", counted, match.start()), match.start()
        if line := match[0].strip():
            try:
                yield Record(number, _DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                yield Record(number, None, f"not valid JSON ({getattr(error, 'msg', 'nested too deeply')})")


def _documents(text: str, at: int) -> Iterator[Record]:
    """A list is read item by item, so that what a record holds beside its messages is never all in memory."""
    number, counted, listed = 1, 0, text.startswith("[", at)
    at = _after(_SPACE, text, at + listed)
    while (listed and not text.startswith("]", at)) or (not listed and at < len(text)):
        number, counted = number + text.count("\n", counted, at), at
        data, end = _DECODER.raw_decode(text, at)
        yield Record(number, data)
        at = _after(_SEPARATOR, text, end)
    if listed and (rest := _after(_SPACE, text, at + 1)) < len(text):
        raise json.JSONDecodeError("More follows the list", text, rest)


def _after(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at
