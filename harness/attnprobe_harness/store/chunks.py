"""Stores long byte strings so that what they have in common, the filler, is stored once.

Cuts are chosen by the bytes around them, not by offset, so they fall in the same places of the filler
wherever a rule was inserted before it.
"""

import json
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from attnprobe_harness.hashing import digest_bytes

SMALLEST_CHUNK = 2048
CUT_BITS = 14  # one offset in 2**14 is a cut
WINDOW = 24
LONG_TEXT = 200  # characters
LONG_LIST = 8  # items: a conversation's many short messages are stored as one text
MARK, JSON_MARK = "$chunks", "$json"
_MIXERS = (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9)


def put(database: sqlite3.Connection, data: bytes) -> list[int]:
    return [_put_one(database, chunk) for chunk in _split(data)]


def copy(
    source: sqlite3.Connection, database: sqlite3.Connection, known: dict[int, int], ids: Sequence[int]
) -> list[int]:
    for chunk in ids:
        if chunk not in known:
            known[chunk] = _put_one(database, get(source, [chunk]))
    return [known[chunk] for chunk in ids]


def _put_one(database: sqlite3.Connection, chunk: bytes) -> int:
    key = digest_bytes(chunk)
    row = database.execute("SELECT id FROM chunks WHERE hash = ?", (key,)).fetchone()
    if row is None:
        insert = "INSERT INTO chunks (hash, data) VALUES (?, ?) RETURNING id"
        (row,) = database.execute(insert, (key, zlib.compress(chunk))).fetchall()
    return row[0]


def get(database: sqlite3.Connection, ids: Sequence[int]) -> bytes:
    rows = [database.execute("SELECT data FROM chunks WHERE id = ?", (chunk,)).fetchone() for chunk in ids]
    if None in rows:
        raise sqlite3.DatabaseError("a part of a prompt is missing")
    return b"".join(zlib.decompress(row[0]) for row in rows)


def pack(database: sqlite3.Connection, data: Any) -> Any:
    """JSON data, with chunk ids in place of each long text."""
    stored = cache(lambda text: {MARK: put(database, text.encode())})

    def whole(value: Any) -> Any:
        return {JSON_MARK: stored(json.dumps(value, ensure_ascii=False))}

    def walk(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: whole(item) if key == "tools" else walk(item) for key, item in value.items()}
        if isinstance(value, list):
            return whole(value) if len(value) > LONG_LIST else [walk(item) for item in value]
        return stored(value) if isinstance(value, str) and len(value) > LONG_TEXT else value

    return walk(data)


def unpack(database: sqlite3.Connection, value: Any) -> Any:
    if isinstance(value, list):
        return [unpack(database, item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {JSON_MARK}:
        return json.loads(unpack(database, value[JSON_MARK]))
    if value.keys() == {MARK}:
        return get(database, value[MARK]).decode()
    return {key: unpack(database, item) for key, item in value.items()}


def _split(data: bytes) -> Iterator[bytes]:
    start = 0
    if len(data) > 2 * SMALLEST_CHUNK:
        count = len(data) - WINDOW
        hashes = np.zeros(count, dtype=np.uint64)
        for index, mixer in enumerate(_MIXERS):
            words = np.ndarray((count,), dtype="<u8", buffer=data, offset=8 * index, strides=(1,))
            hashes += words * np.uint64(mixer)
        for cut in np.flatnonzero(hashes >> np.uint64(64 - CUT_BITS) == 1).tolist():
            if cut - start >= SMALLEST_CHUNK:
                yield data[start:cut]
                start = cut
    if data:
        yield data[start:]
