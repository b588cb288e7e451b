"""Finds the code that a user has attached to a loaded model, which can change its replies but not its weights."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

# Their hooks move tensors, collect outputs or apply an adapter, and come and go without the user's doing.
LIBRARIES = ("transformers", "accelerate", "peft")
# Where they write a replacement for `forward`. One from elsewhere in transformers is some module's own, moved.
WRAPPERS = ("accelerate.", "peft.helpers", "transformers.distributed.", "transformers.integrations.")
# Where the layers of a model come from, quantised ones included. "transformers" covers a checkpoint's remote code.
MODEL_CODE = (
    *("torch.", "torchao.", "transformers", "accelerate.", "peft.", "timm.", "kernels", "fla.", "mamba_ssm."),
    *("bitsandbytes.", "compressed_tensors.", "gptqmodel.", "awq.", "hqq.", "optimum."),
)


def find_hooks(model: nn.Module) -> tuple[str, ...]:
    """A few words on each, such as "a forward hook on model.layers.3"."""
    return tuple(_described(model))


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
        if not _home(type(module).forward).startswith((*MODEL_CODE, *own_code)):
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
    if _home(forward).startswith("torch._dynamo."):  # torch.compile, of a module or of its `forward`
        compiled = getattr(forward, "_torchdynamo_orig_callable", None)
        return not hasattr(module, "_orig_mod") and _is_patch(module, compiled)
    return not _home(forward).startswith(WRAPPERS)


def _from_library(hook: Any) -> bool:
    return _home(hook).partition(".")[0] in LIBRARIES


def _home(code: Any) -> str:
    """The module that defines it. Not `__module__`, which `functools.wraps` copies from the function wrapped."""
    if isinstance(code, partial):
        return _home(code.func)
    if hasattr(code, "__globals__"):  # a function, or a method
        return code.__globals__.get("__name__", "")
    return type(code).__module__
