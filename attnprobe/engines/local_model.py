"""Describes a local model as a `Target`, from its config and tokenizer alone, and loads it when asked."""

from __future__ import annotations

import copy
import platform
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from attnprobe.engines.hardware import best_device, choose_dtype, device_name
from attnprobe.engines.rope import apply_rope, rope_settings, trained_window
from attnprobe.engines.transformers_engine import TransformersEngine
from attnprobe.engines.weights import loaded_revision, stored_revision
from harness.backends.protocol import Target
from harness.errors import InputError, first_line
from harness.hashing import digest
from harness.prompts.huggingface import HuggingFaceTokenizer, load_tokenizer
from harness.spec.models import ModelEntry


def target_from_entry(name: str, entry: ModelEntry) -> Target:
    revision = stored_revision(entry.model, "config.json", entry.revision)
    # Loading by commit keeps a branch that moves from changing the weights under the run.
    commit = None if Path(entry.model).is_dir() else revision
    try:
        config = AutoConfig.from_pretrained(
            entry.model, revision=commit, trust_remote_code=entry.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the config of {entry.model}: {first_line(error)}") from None
    if entry.rope:
        apply_rope(config.get_text_config(decoder=True), entry.rope, name)
    settings: dict[str, Any] = dict(entry.load)
    device = "cpu" if settings.get("device_map") == "cpu" else best_device()
    requested = settings.pop("torch_dtype", settings.get("dtype"))
    settings["dtype"] = dtype = choose_dtype(requested, config.dtype, device)
    settings.setdefault("device_map", "auto" if device == "cuda" else device)
    model_version = f"{entry.model}@{revision[:12]}"
    adapter = entry.adapter and stored_revision(entry.adapter, "adapter_model.safetensors")
    if adapter:
        model_version += f"+{entry.adapter}@{adapter[:12]}"
    placement_only = ("device_map", "max_memory", "offload_folder", "dtype", "torch_dtype")
    weights = [
        revision,
        adapter,
        entry.rope,
        {k: v for k, v in entry.load.items() if k not in placement_only},
    ]
    load = partial(_load, entry, commit, config, settings)
    return _target(
        name, entry, config, load_tokenizer(entry, commit), load, model_version, weights, device, dtype
    )


def target_from_loaded(model: Any, tokenizer: Any, checksum: bool) -> Target:
    name = model.config.name_or_path or type(model).__name__
    revision = loaded_revision(model) if checksum else "loaded"
    return _target(
        name,
        ModelEntry(model=name),
        model.config,
        tokenizer,
        lambda: model,
        f"{name}@{revision[:12]}",
        revision,
        model.device.type,
        model.dtype,
    )


def _target(
    name: str,
    entry: ModelEntry,
    config: Any,
    tokenizer: Any,
    load: Callable[[], Any],
    model_version: str,
    weights: object,
    device: str,
    dtype: torch.dtype,
) -> Target:
    window, warnings = _window(name, entry, config.get_text_config(decoder=True))
    placement = HuggingFaceTokenizer(tokenizer, entry)
    if placement.stop and entry.chat_template is None:
        warnings.append(f"{name} has no chat template, so its prompts are written as a plain transcript.")
    libraries = {
        package: version(package) for package in ("attnprobe", "torch", "transformers", "tokenizers")
    }
    return Target(
        name=name,
        entry=entry,
        version=model_version,
        fingerprint=digest("transformers", weights, str(dtype)),
        tokenizer=placement,
        window=window,
        backend=TransformersEngine(load, tokenizer),
        provenance={
            "device": device_name(device),
            "dtype": str(dtype).removeprefix("torch."),
            "python": platform.python_version(),
            **libraries,
        },
        memory=partial(_memory, config, dtype, entry.trust_remote_code),
        warnings=tuple(warnings),
    )


def _window(name: str, entry: ModelEntry, config: Any) -> tuple[int, list[str]]:
    trained = trained_window(config)
    window = entry.context_window or trained
    if window is None:
        raise InputError(f"The config of {name} gives no window. Set context_window in its entry.")
    if trained is None or window <= trained:
        return window, []
    excess = f"context_window {window:,} is beyond the {trained:,} positions of {name}"
    if not rope_settings(config):
        raise InputError(f"{excess}. Lower it.")
    return window, [f"{excess}. Failures past that length may come from positions that it never learnt."]


def _load(entry: ModelEntry, commit: str | None, config: Any, settings: dict[str, Any]) -> Any:
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            entry.model,
            **{"trust_remote_code": False, **settings, "use_safetensors": True},
            revision=commit,
            config=copy.deepcopy(config),
            output_loading_info=True,
        )
        if entry.adapter:
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, entry.adapter)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise InputError(f"Cannot load {entry.model}: {first_line(error)}") from None
    if report["missing_keys"]:
        raise InputError(
            f"{entry.model} lacks weights such as {min(report['missing_keys'])}, which would be random."
        )
    return model


def _memory(config: Any, dtype: torch.dtype, trust_remote_code: bool, tokens: int) -> int | None:
    """Unquantised weights and one cache."""
    text = config.get_text_config(decoder=True)
    try:
        with torch.device("meta"):
            empty = AutoModelForCausalLM.from_config(
                copy.deepcopy(config), trust_remote_code=trust_remote_code
            )
        heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
        width = heads * (getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads)
    except (AttributeError, ValueError):
        return None
    window = min(getattr(text, "sliding_window", None) or tokens, tokens)
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
    held = sum({"full_attention": tokens, "sliding_attention": window}.get(kind, 0) for kind in kinds)
    return (empty.num_parameters() + 2 * width * held) * dtype.itemsize
