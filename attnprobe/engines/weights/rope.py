"""Changes a config's rotary position settings, and says what window they give."""

from collections.abc import Mapping
from typing import Any

from attnprobe.attention.rope import rope_settings
from attnprobe_harness.errors import InputError


def apply_rope(config: Any, override: Mapping[str, Any], name: str) -> None:
    """Where layers differ, scaling is for the full-attention ones: a sliding layer never sees far."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if not rope_settings(config):
        raise InputError(f"rope: {name} does not use rotary positions. Remove rope from its entry.")
    settings = config.rope_parameters.get("full_attention", config.rope_parameters)
    override = {"rope_type" if key == "type" else key: value for key, value in override.items()}
    kind, kinds = override.get("rope_type", settings["rope_type"]), ["default", *ROPE_INIT_FUNCTIONS]
    if kind not in kinds:
        raise InputError(f"rope: {kind!r} is not a rope_type. Use one of: {', '.join(kinds)}.")
    if kind == "default" and "factor" in override:
        raise InputError("rope: a factor does nothing without a rope_type. Add one, such as rope_type: yarn.")
    unscaled = settings.get(
        "original_max_position_embeddings"
    ) or config.max_position_embeddings / settings.get("factor", 1)
    settings.update(override)
    if kind == "yarn":
        unscaled = settings.setdefault("original_max_position_embeddings", int(unscaled))
    if kind in ("yarn", "linear") and "factor" in override:
        config.max_position_embeddings = int(unscaled * override["factor"])
    try:
        config.validate_rope()
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"rope: {error}") from None


def trained_window(config: Any) -> int | None:
    window = getattr(config, "max_position_embeddings", None)
    # Dynamic scaling starts at max_position_embeddings; the other kinds end there.
    factors = [rope["factor"] for rope in rope_settings(config) if rope["rope_type"] == "dynamic"]
    return int(window * max(factors, default=1)) if window and window > 0 else None
