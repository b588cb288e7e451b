"""Reads a config's rotary position settings."""

from collections.abc import Sequence
from typing import Any


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """One for the whole model, or one for each kind of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    if "rope_type" in settings:
        return [settings]
    return [inner for inner in settings.values() if isinstance(inner, dict) and "rope_type" in inner]


def depends_on_length(ropes: Sequence[dict[str, Any]]) -> bool:
    return any("dynamic" in rope["rope_type"] or rope["rope_type"] == "longrope" for rope in ropes)


def why_immovable(ropes: Sequence[dict[str, Any]]) -> str | None:
    """Why a key cannot be given another position."""
    if not ropes:
        return "it does not use rotary positions"
    return "its rotary positions depend on the prompt's length" if depends_on_length(ropes) else None
