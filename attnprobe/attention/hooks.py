"""Finds the code that a user has attached to a loaded model, which can change its replies but not its weights."""

import sys
from collections.abc import Iterator
from functools import partial
from inspect import isfunction, ismethod
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

# Their hooks move tensors, collect outputs or apply an adapter, and come and go without the user's doing.
LIBRARIES = ("transformers", "accelerate", "peft", "attnprobe")
# Where they write a replacement for `forward`. One from elsewhere in transformers is some module's own, moved.
WRAPPERS = ("accelerate.", "peft.helpers", "transformers.distributed.", "transformers.integrations.")
# Where the layers of a model come from, quantised ones included. "transformers" covers a checkpoint's remote code.
MODEL_CODE = (
    *("torch.", "torchao.", "transformers", "accelerate.", "peft.", "timm.", "kernels", "fla.", "mamba_ssm."),
    *("bitsandbytes.", "compressed_tensors.", "gptqmodel.", "awq.", "hqq.", "optimum."),
)
# The other libraries from which transformers' model files import functions.
MODEL_IMPORTS = (
    *("huggingface_hub", "typing_extensions", "numpy", "scipy", "torch", "torchvision", "torchaudio"),
    *("safetensors", "einops", "causal_conv1d", "flash_attn", "mambapy", "xlstm"),
)


def find_hooks(model: nn.Module) -> tuple[str, ...]:
    """A few words on each, such as "a forward hook on model.layers.3"."""
    return (*_described(model), *_patched_helpers(model))


def forwards_of(module: nn.Module) -> Iterator[Any]:
    """Yield each function that may run as the module's `forward`: its classes', a patch, and what they wrap."""
    for owner in (module, *type(module).__mro__):
        for key in ("forward", "_old_forward"):
            yield from _unwrapped(vars(owner).get(key))


def is_model_code(code: Any) -> bool:
    """Say whether `code` comes from a library that models are built from, and so not from the user."""
    home = defining_module(code)
    package = home.partition(".")[0]
    return home.startswith(MODEL_CODE) or package in MODEL_IMPORTS or package in sys.stdlib_module_names


def _unwrapped(code: Any) -> Iterator[Any]:
    while code is not None:
        while isinstance(code, partial) or ismethod(code):
            code = code.func if isinstance(code, partial) else code.__func__
        yield code
        code = getattr(code, "__wrapped__", None)


def _patched_helpers(model: nn.Module) -> Iterator[str]:
    """Describe the functions of transformers' model files, such as `apply_rotary_pos_emb`, that were replaced."""
    files = {type(module).__module__ for module in model.modules()}
    for file in sorted(file for file in files if file.startswith("transformers.models.")):
        for name, code in vars(sys.modules[file]).items():
            if (isfunction(code) or isinstance(code, partial)) and not all(
                map(is_model_code, _unwrapped(code))
            ):
                yield f"a replaced {name} in {file}"


def _described(model: nn.Module) -> Iterator[str]:
    for hook in (
        *torch_module._global_forward_pre_hooks.values(),
        *torch_module._global_forward_hooks.values(),
    ):
        if not _from_library(hook):
            yield "a global module hook"
    # An architecture that a package defines is the model itself. One typed in a notebook changes as often as a hook.
    own_code = {type(model).__module__} - {"__main__"}
    for name, module in model.named_modules():
        place = name or "the model"
        for kind, hooks in (
            ("a forward pre-hook", module._forward_pre_hooks.values()),
            ("a forward hook", module._forward_hooks.values()),
            ("an accelerate hook", _accelerate_hooks(vars(module).get("_hf_hook"))),
        ):
            yield from (f"{kind} on {place}" for hook in hooks if not _from_library(hook))
        homes = map(defining_module, _unwrapped(type(module).forward))
        if not all(home.startswith((*MODEL_CODE, *own_code)) for home in homes):
            yield f"a forward of your own in {place} ({type(module).__name__})"
        # accelerate keeps the `forward` that it wraps, patched or not, as `_old_forward`.
        forwards = [vars(module)[key] for key in ("forward", "_old_forward") if key in vars(module)]
        if any(_is_patch(module, forward) for forward in forwards):
            yield f"a replaced forward on {place}"


def _accelerate_hooks(hook: Any) -> list[Any]:
    if hook is None:
        return []
    return [hook, *(inner for part in getattr(hook, "hooks", ()) for inner in _accelerate_hooks(part))]


def _is_patch(module: nn.Module, forward: Any) -> bool:
    if (
        getattr(forward, "__self__", None) is module
        and getattr(forward, "__func__", None) is type(module).forward
    ):
        return False  # what undoing a patch leaves behind
    if defining_module(forward).startswith(
        "torch._dynamo."
    ):  # torch.compile, of a module or of its `forward`
        compiled = getattr(forward, "_torchdynamo_orig_callable", None)
        return not hasattr(module, "_orig_mod") and _is_patch(module, compiled)
    return not defining_module(forward).startswith(WRAPPERS)


def _from_library(hook: Any) -> bool:
    return defining_module(hook).partition(".")[0] in LIBRARIES


def defining_module(code: Any) -> str:
    """The module that defines it. Not `__module__`, which `functools.wraps` copies from the function wrapped."""
    if isinstance(code, partial):
        return defining_module(code.func)
    if hasattr(code, "__globals__"):  # a function, or a method
        return code.__globals__.get("__name__", "")
    return type(code).__module__
