"""Stores long byte strings so that what they have in common, the filler, is stored once.

Cuts are chosen by the bytes around them, not by offset, so they fall in the same places of the filler
wherever a rule was inserted before it.
"""

from __future__ import annotations

import sqlite3
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from harness.hashing import digest_bytes

SMALLEST_CHUNK = 2048
CUT_BITS = 14  # one offset in 2**14 is a cut
WINDOW = 24
_MIXERS = (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9)


def put(database: sqlite3.Connection, data: bytes) -> list[int]:
    ids = []
    for chunk in _split(data):
        key = digest_bytes(chunk)
        row = database.execute("SELECT id FROM chunks WHERE hash = ?", (key,)).fetchone()
        if row is None:
            insert = "INSERT INTO chunks (hash, data) VALUES (?, ?) RETURNING id"
            (row,) = database.execute(insert, (key, zlib.compress(chunk))).fetchall()
        ids.append(row[0])
    return ids


def get(database: sqlite3.Connection, ids: Sequence[int]) -> bytes:
    rows = (database.execute("SELECT data FROM chunks WHERE id = ?", (chunk,)).fetchone() for chunk in ids)
    return b"".join(zlib.decompress(row[0]) for row in rows)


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
