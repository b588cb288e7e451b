"""Estimates from a config the memory that a model's weights and cache take."""

from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

from attnprobe.engines.weights.architecture import empty_model


def memory_needed(config: Any, dtype: torch.dtype, trust_remote_code: bool, tokens: int) -> int | None:
    """Bytes for unquantised weights and one cache."""
    empty, cache = empty_model(config, dtype, trust_remote_code), cache_bytes(config, dtype, tokens)
    if empty is None or cache is None:
        return None
    return empty.num_parameters() * dtype.itemsize + cache


def cache_bytes(config: Any, dtype: torch.dtype, tokens: int) -> int | None:
    """Of the keys and values. A recurrent layer's state is left out: it is small, and does not grow."""
    text, elements = config.get_text_config(decoder=True), 0
    try:
        # The model's own cache knows which layers slide, borrow another's keys, or have none.
        for index, layer in enumerate(DynamicCache(config=config).layers):
            if isinstance(layer, DynamicLayer):
                own = text.per_layer_config[index] if hasattr(text, "per_layer_config") else text
                elements += _token_width(own) * min(getattr(layer, "sliding_window", None) or tokens, tokens)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    return elements * dtype.itemsize


def _token_width(layer: Any) -> int:
    """The elements that one token adds to the cache of the layer with this config."""
    if getattr(layer, "kv_lora_rank", None):  # latent attention caches what keys and values are made from
        return layer.kv_lora_rank + layer.qk_rope_head_dim
    heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
    key = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
    return heads * (key + (getattr(layer, "v_head_dim", None) or key))
