"""Reads a log file through the user's own function, for `format: {python: FILE:NAME}`."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.records import JsonRecord
from attnprobe_harness.parsing.functions import Function, function_name


def records_from(function: Function, path: Path) -> Iterator[JsonRecord]:
    """Yield the records that the function makes of a file. Each has its number in place of a line."""
    for number, data in enumerate(_call(function, path), 1):
        try:
            # The copy is plain JSON, so no object can hide a call from the readers, or change after it is read.
            yield JsonRecord(number, json.loads(json.dumps(data)))
        except (TypeError, ValueError) as error:
            yield JsonRecord(number, data=None, problem=f"not plain JSON ({error})")


def _call(function: Function, path: Path) -> Iterator[Any]:
    """Yield what the function returns or yields. If it raises, the rest of the file is unknown, so all is refused."""
    try:
        result = function(path)
        is_one_record = isinstance(result, dict | str) or not isinstance(result, Iterable)
        yield from [result] if is_one_record else result  # type: ignore[misc]
    except Exception as error:
        raise InputError(
            f"The format function {function_name(function)} failed on {path}: {error!r}."
        ) from error
