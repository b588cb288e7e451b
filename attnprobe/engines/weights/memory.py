"""Estimates from a config the memory that a model's weights and KV cache take, and advises when it runs out."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicCache, DynamicLayer

from attnprobe_harness.backends.protocol import Request

# Given a context's length in tokens, it returns the bytes that are needed, or None if that is not known.
MemoryEstimator = Callable[[int], int | None]


def auto_class(config: Any, with_vision: bool = False) -> Any:
    """Return the auto class of transformers that generates text for a config.

    An image-text model runs on text too. `with_vision` prefers it even where its text half has a class of its own.
    """
    candidates = [
        (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
        (transformers.AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
    ]
    if with_vision:
        candidates.reverse()
    for auto, known_configs in candidates:
        if type(config) in known_configs or auto.__name__ in (getattr(config, "auto_map", None) or {}):
            return auto
    return transformers.AutoModelForCausalLM  # Its error will say what is wrong.


def empty_model(
    config: Any, dtype: torch.dtype, trust_remote_code: bool, with_vision: bool = False
) -> Any | None:
    """Build the model on the meta device. Return None where transformers cannot, which need not stop vLLM."""
    try:
        with torch.device("meta"):
            return auto_class(config, with_vision).from_config(
                copy.deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code
            )
    except (AttributeError, ImportError, KeyError, TypeError, ValueError):
        return None


def memory_needed(config: Any, dtype: torch.dtype, trust_remote_code: bool, tokens: int) -> int | None:
    """Return the bytes of the unquantised weights and one KV cache, or None if the config does not tell."""
    empty = empty_model(config, dtype, trust_remote_code)
    cache = cache_bytes(config, dtype, tokens)
    if empty is None or cache is None:
        return None
    return empty.num_parameters() * dtype.itemsize + cache


def cache_bytes(config: Any, dtype: torch.dtype, tokens: int) -> int | None:
    """Return the bytes of a context's keys and values, or None if the config does not tell.

    A recurrent layer's state is left out, since it is small and does not grow.
    """
    text_config = config.get_text_config(decoder=True)
    elements = 0
    try:
        # The model's own cache knows which layers slide, reuse another's keys, or have none.
        for index, layer in enumerate(DynamicCache(config=config).layers):
            if isinstance(layer, DynamicLayer):
                has_layer_configs = hasattr(text_config, "per_layer_config")
                layer_config = text_config.per_layer_config[index] if has_layer_configs else text_config
                window = getattr(layer, "sliding_window", None) or tokens
                elements += _elements_per_token(layer_config) * min(window, tokens)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    return elements * dtype.itemsize


def _elements_per_token(config: Any) -> int:
    """Return how many elements one token adds to the cache of a layer with this config."""
    if getattr(config, "kv_lora_rank", None):  # Latent attention caches what keys and values are made from.
        return config.kv_lora_rank + config.qk_rope_head_dim
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    key_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    value_size = getattr(config, "v_head_dim", None) or key_size
    return heads * (key_size + value_size)


def describe_request(request: Request) -> str:
    """Name a request in an error message: by its label, which gives its place in the grid, or by its length."""
    return request.label or f"a prompt of {len(request.prompt):,} tokens"


def out_of_memory_advice(estimate_memory: MemoryEstimator, tokens: int, remedies: str) -> str:
    """Return the engine's `remedies`, after an estimate of the memory needed where there is one."""
    needed = estimate_memory(tokens)
    if not needed:
        return remedies
    return (
        f"Unquantised weights and a cache of {tokens:,} tokens take about {needed / 1e9:.1f} GB. {remedies}"
    )
