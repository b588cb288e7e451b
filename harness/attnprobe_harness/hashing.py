"""Ids and seeds that are the same on every machine."""

import hashlib
import json


def digest(*values: object) -> str:
    """64 bits of the values' canonical JSON."""
    text = json.dumps(values, sort_keys=True, separators=(",", ":"))
    return digest_bytes(text.encode())


def digest_bytes(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def seed_from(*values: object) -> int:
    """A seed that fits every engine's signed 32-bit range."""
    return int(digest(*values), 16) >> 33
