"""Stores long prompts in content-defined chunks, so that the filler (padding text) they share is stored once.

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

SMALLEST_CHUNK = 2048  # This is in bytes.
CUT_BITS = 14  # On average, one offset in 2**14 is a cut.
WINDOW = 24  # This many bytes after an offset decide whether it is a cut.
LONG_TEXT = 200  # A text with more characters than this is stored in chunks.
LONG_LIST = 8  # A list with more items, such as a conversation's many short messages, is stored as one text.
# In packed JSON, an object with one of these as its only key stands for a chunked text, or for chunked JSON.
MARK = "$chunks"
JSON_MARK = "$json"
# The window's three 8-byte words are multiplied by these odd constants and summed, to hash it.
_MIXERS = (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9)


def put(database: sqlite3.Connection, data: bytes) -> list[int]:
    """Store the data, and return the ids of its chunks in order."""
    return [_put_one(database, chunk) for chunk in _split(data)]


def copy(
    source: sqlite3.Connection, database: sqlite3.Connection, copied_ids: dict[int, int], ids: Sequence[int]
) -> list[int]:
    """Copy chunks from `source` to `database`, and return their ids there.

    `copied_ids` maps the ids in `source` that are already copied to their new ones, and is updated.
    """
    for chunk_id in ids:
        if chunk_id not in copied_ids:
            copied_ids[chunk_id] = _put_one(database, get(source, [chunk_id]))
    return [copied_ids[chunk_id] for chunk_id in ids]


def _put_one(database: sqlite3.Connection, chunk: bytes) -> int:
    """Return a chunk's id, storing the chunk first if it is new."""
    key = digest_bytes(chunk)
    row = database.execute("SELECT id FROM chunks WHERE hash = ?", (key,)).fetchone()
    if row is None:
        insert = "INSERT INTO chunks (hash, data) VALUES (?, ?) RETURNING id"
        (row,) = database.execute(insert, (key, zlib.compress(chunk))).fetchall()
    return row[0]


def get(database: sqlite3.Connection, ids: Sequence[int]) -> bytes:
    """Return the data that the chunks with these ids make up."""
    rows = [database.execute("SELECT data FROM chunks WHERE id = ?", (chunk,)).fetchone() for chunk in ids]
    if None in rows:
        raise sqlite3.DatabaseError("a part of a prompt is missing")
    return b"".join(zlib.decompress(row[0]) for row in rows)


def pack(database: sqlite3.Connection, data: Any) -> Any:
    """Store each long text in the JSON data as chunks, and return the data with chunk ids in its place."""
    pack_text = cache(lambda text: {MARK: put(database, text.encode())})

    def pack_as_json(value: Any) -> Any:
        return {JSON_MARK: pack_text(json.dumps(value, ensure_ascii=False))}

    def walk(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: pack_as_json(item) if key == "tools" else walk(item) for key, item in value.items()}
        if isinstance(value, list):
            return pack_as_json(value) if len(value) > LONG_LIST else [walk(item) for item in value]
        return pack_text(value) if isinstance(value, str) and len(value) > LONG_TEXT else value

    return walk(data)


def unpack(database: sqlite3.Connection, value: Any) -> Any:
    """Return the JSON data that `pack` turned into `value`."""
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
    """Yield the data in chunks, cut wherever the hash of the bytes that follow has a rare value."""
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
