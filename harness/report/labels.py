"""How numbers and runs are named to a reader."""

from __future__ import annotations

import re
from typing import Any

from harness.hashing import digest

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """Shows the control characters that a terminal would obey."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", str(text))


def length_label(length: int) -> str:
    return f"{length // 1000}k" if length % 1000 == 0 else f"{length:,}"


def depth_label(depth: float, meta: dict[str, Any]) -> str:
    return f"{depth * 100:.4g}%" if meta["depth_unit"] == "share" else f"{depth:,.0f}"


def depth_axis(meta: dict[str, Any]) -> str:
    return (
        "Depth (share of the filler before it)" if meta["depth_unit"] == "share" else "Depth (token offset)"
    )


def rate_label(share: float) -> str:
    """0% and 100% are kept for none and all."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def mass_label(mass: float) -> str:
    return f"{float(f'{mass * 100:.2g}'):g}%"


def run_line(meta: dict[str, Any]) -> str:
    suite = meta["suite"]
    filler = f"{suite['filler']['source']} filler in the {meta['role']} message"
    return " · ".join(
        [meta["model_version"], meta["provenance"]["dtype"], filler, f"repeats: {suite['repeats']}"]
    )


def file_stem(name: str) -> str:
    """Distinct for distinct names, also on a disk that ignores case."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,79}", name):
        return name
    return f"{re.sub(r'[^a-z0-9]+', '-', name.lower())[:60].strip('-') or 'x'}-{digest(name)[:6]}"
