"""Finds the class that writes text for a config, and builds it without weights."""

import copy
from typing import Any

import torch
import transformers


def auto_class(config: Any, whole: bool = False) -> Any:
    """An image-text model runs on text too. `whole` takes it even where its text half has a class of its own."""
    candidates = [
        (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
        (transformers.AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
    ]
    for auto, known in reversed(candidates) if whole else candidates:
        if type(config) in known or auto.__name__ in (getattr(config, "auto_map", None) or {}):
            return auto
    return transformers.AutoModelForCausalLM  # whose error says what is wrong


def empty_model(config: Any, dtype: torch.dtype, trust_remote_code: bool, whole: bool = False) -> Any | None:
    """On the meta device. None where transformers cannot build it, which need not stop vLLM."""
    try:
        with torch.device("meta"):
            return auto_class(config, whole).from_config(
                copy.deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code
            )
    except (AttributeError, ImportError, KeyError, TypeError, ValueError):
        return None
