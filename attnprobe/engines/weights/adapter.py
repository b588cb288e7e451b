"""Refuses a PEFT adapter that does not fit its model. peft and vLLM would skip the weights that do not match."""

import warnings
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from attnprobe.engines.weights.checkpoint import Checkpoint, stored_file
from attnprobe.engines.weights.memory import empty_model
from attnprobe_harness.errors import InputError, first_line

PEFT_PREFIX = "base_model.model."  # peft puts this before a module's name.


def check_adapter(checkpoint: Checkpoint) -> None:
    """Refuse the checkpoint's adapter unless it fits. It is tried on the meta device, without the model's weights."""
    entry = checkpoint.entry
    if not entry.adapter:
        return
    # vLLM always builds the whole of an image-text model, where the modules have longer names.
    with_vision = not entry.can("skip_vision")
    model = empty_model(checkpoint.config, torch.float32, entry.trust_remote_code, with_vision=with_vision)
    if model is not None and (cause := _why_incompatible(model, entry.adapter, with_vision)):
        raise InputError(
            f"The adapter {entry.adapter} does not fit {entry.model}: {cause}. Name the model that it was "
            f"trained on. If this is that model, save the adapter again from a {type(model).__name__}, or "
            "merge it into the weights with peft's merge_and_unload()."
        )


def _why_incompatible(model: Any, adapter: str, with_vision: bool) -> str | None:
    """Return why the adapter does not fit the model, or None if it does."""
    modules = dict(model.named_modules())
    decoder = next((name for name, module in modules.items() if module is model.get_decoder()), "")
    try:
        with safe_open(stored_file(adapter, "adapter_model.safetensors"), "pt") as weights:
            keys = list(weights.keys())
    except SafetensorError as error:
        raise InputError(f"Cannot read the weights of the adapter {adapter}: {first_line(error)}") from None
    try:
        missing, unexpected = _load_into(model, adapter)
    except KeyError as error:
        return f"it lacks {error}, which its adapter_config.json asks for"
    except RuntimeError as error:  # Its first line is only a heading.
        return str(error).splitlines()[-1].strip().rstrip(".")
    except (TypeError, ValueError, ImportError) as error:
        # vLLM adapts some kinds of module that peft cannot.
        if with_vision and all(_module_of(key) in modules for key in keys):
            return None
        return first_line(error).rstrip(".")
    # A vision tower never runs here, so it needs no weights.
    missing = [key for key in missing if ".lora_" in key and _module_of(key).startswith(decoder)]
    if unexpected:
        wanted = f", where the model has {_module_of(min(missing))}" if missing else ""
        return (
            f"{len(unexpected)} of its {len(keys)} weights match no module and would be left out, such as "
            f"that for {_module_of(min(unexpected))}{wanted}"
        )
    if missing:
        return f"it has no weights for {_module_of(min(missing))}, which its adapter_config.json targets"
    return None


def _load_into(model: Any, adapter: str) -> tuple[list[str], list[str]]:
    """Load the adapter into an empty model, and return the missing and the unexpected keys."""
    from peft import PeftConfig, PeftModel

    config = PeftConfig.from_pretrained(adapter)
    if config.is_prompt_learning:  # Such an adapter names no modules.
        return [], []
    if hasattr(config, "init_lora_weights"):
        config.init_lora_weights = True  # Other ways to initialise it read the model's weights.
    key_mapping = getattr(model, "_checkpoint_conversion_mapping", None)
    with warnings.catch_warnings(action="ignore"):  # torch warns that nothing is copied to the meta device.
        with torch.device("meta"):
            adapted = PeftModel(model, config)
        result = adapted.load_adapter(adapter, "default", torch_device="cpu", key_mapping=key_mapping)
    return result.missing_keys, result.unexpected_keys


def _module_of(key: str) -> str:
    """Return the name of the model's module that an adapter's weight belongs to."""
    return key.removeprefix(PEFT_PREFIX).partition(".lora_")[0]
