"""Exit codes, and the split of data on stdout from messages on stderr."""

from __future__ import annotations

import sys

from harness.report.labels import printable

BAD_INPUT = 2
INCOMPLETE = 3
INTERRUPTED = 130


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def print_fields(fields: dict[str, object]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        if value is not None:
            print(f"{name:<{width}}  {printable(value)}")
