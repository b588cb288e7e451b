"""Finds attention that a user wrote. The probe computes attention itself, so that code would never be called."""

from collections.abc import Iterator, Mapping
from functools import partial
from inspect import isfunction
from typing import Any

import torch
from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from attnprobe.attention.hooks import defining_module, forwards_of, is_model_code

# The modules whose attention functions compute plain softmax attention, as the probe does.
STOCK_KERNELS = tuple(f"transformers.integrations.{name}_attention" for name in ("sdpa", "flash", "flex"))
STOCK_MODELS = "transformers.models."
HUB_FLASH_KERNELS = "kernels-community/"
EAGER_FUNCTION = "eager_attention_forward"
ATTENTION_NAMES = ("self_attn", "attn", "attention", "self_attention")


def find_own_attention(decoder: nn.Module, probe_implementation: str) -> str | None:
    """Describe the first attention or mask function in use that is not transformers' own."""
    checked = set()
    for module in decoder.modules():
        name = getattr(getattr(module, "config", None), "_attn_implementation", None)
        if name is None or name == probe_implementation:
            continue
        forwards = tuple(forwards_of(module))
        if (key := (name, *map(id, forwards))) in checked:
            continue
        checked.add(key)
        if found := next(_own_functions(name.removeprefix("paged|"), forwards), None):
            return found
    return None


def patched_attention_modules(decoder: nn.Module) -> dict[nn.Module, str]:
    """Return, with their names, the attention modules that run a user's `forward`."""
    return {
        module: name
        for name, module in decoder.named_modules()
        if (name.rpartition(".")[2] in ATTENTION_NAMES or type(module).__name__.endswith("Attention"))
        and not all(map(is_model_code, forwards_of(module)))
    }


def _own_functions(name: str, forwards: tuple[Any, ...]) -> Iterator[str]:
    for forward in forwards:
        used = _globals_used(forward)
        if "_attn_implementation" not in _names_used(forward):
            continue
        function = used.get("ALL_ATTENTION_FUNCTIONS", ALL_ATTENTION_FUNCTIONS).get(name)
        if function is not None:
            if not _is_stock_kernel(name, function):
                yield f"the attention function {_label(function)}, registered as {name!r}"
        elif name != "eager":
            continue
        elif "ALL_ATTENTION_FUNCTIONS" in used or not is_model_code(forward):
            # Eager attention is not registered. The `forward` names the function itself, or holds its maths.
            function = next((code for key, code in used.items() if key.endswith(EAGER_FUNCTION)), forward)
            if isinstance(function, partial) or not defining_module(function).startswith(STOCK_MODELS):
                yield f"the eager attention in {_label(function)}"
        for helper in _globals_used(function).values():
            if isfunction(helper) and not is_model_code(helper):
                yield f"the function {_label(helper)} inside its {name} attention"
    if name == "sdpa" and isfunction(torch.nn.functional.scaled_dot_product_attention):  # torch's is built in
        yield "a replacement for torch's scaled_dot_product_attention"
    mask = ALL_MASK_ATTENTION_FUNCTIONS.get(name)
    if isinstance(mask, partial) or defining_module(mask) != "transformers.masking_utils":
        yield f"the attention {name!r}, whose mask is not transformers' own"


def _is_stock_kernel(name: str, function: Any) -> bool:
    if name.startswith(HUB_FLASH_KERNELS) and "flash" in name:
        return True
    return not isinstance(function, partial) and defining_module(function) in STOCK_KERNELS


def _names_used(function: Any) -> tuple[str, ...]:
    return getattr(getattr(function, "__code__", None), "co_names", ())


def _globals_used(function: Any) -> Mapping[str, Any]:
    namespace = getattr(function, "__globals__", {})
    return {name: namespace[name] for name in _names_used(function) if name in namespace}


def _label(function: Any) -> str:
    return getattr(function, "__qualname__", type(function).__name__)
