"""Ids and seeds that are the same on every machine."""

import hashlib
import json


def digest(*values: object) -> str:
    """Return a 64-bit hash of the values' canonical JSON, as 16 hexadecimal digits."""
    text = json.dumps(values, sort_keys=True, separators=(",", ":"))
    return digest_bytes(text.encode())


def digest_bytes(data: bytes | memoryview) -> str:
    """Return the first 64 bits of the data's SHA-256, as 16 hexadecimal digits."""
    return hashlib.sha256(data).hexdigest()[:16]


def seed_from(*values: object) -> int:
    """Return a seed that depends only on the values, and fits every engine's signed 32-bit range."""
    return int(digest(*values), 16) >> 33
