"""Describes a local model as a `Target`, with the engine that will load it when it is first needed."""

from __future__ import annotations

import platform
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

import torch

from attnprobe.engines import vllm_settings
from attnprobe.engines.out_of_memory import Memory
from attnprobe.engines.transformers_engine import TransformersEngine
from attnprobe.engines.vllm_engine import VllmEngine
from attnprobe.engines.weights.adapter import check_adapter
from attnprobe.engines.weights.checkpoint import Checkpoint, describe_weights, usable_window
from attnprobe.engines.weights.hardware import best_device, choose_dtype, device_name
from attnprobe.engines.weights.hooks import find_hooks
from attnprobe.engines.weights.loader import ModelLoader
from attnprobe.engines.weights.memory import memory_needed
from attnprobe.engines.weights.revision import loaded_revision
from attnprobe.engines.weights.stored_dtype import stored_dtype
from attnprobe_harness.backends.protocol import Backend, Target, Weights
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.prompts.huggingface import HuggingFaceTokenizer, load_tokenizer
from attnprobe_harness.scoring.reasoning import Splitter
from attnprobe_harness.spec.models import ModelEntry

# These move the work about and leave the model the same, so changing them loses no stored reply.
PLACEMENT_KEYS = ("device_map", "max_memory", "offload_folder", *vllm_settings.PLACEMENT_KEYS)
DTYPE_KEYS = ("dtype", "torch_dtype")


def target_from_entry(name: str, entry: ModelEntry) -> Target:
    if entry.backend == "vllm":
        entry = vllm_settings.with_shared_keys(entry)
    checkpoint = Checkpoint.of(name, entry)
    check_adapter(checkpoint)
    config, tokenizer = checkpoint.config, load_tokenizer(entry, checkpoint.commit)
    settings: dict[str, Any] = {key: value for key, value in entry.load.items() if key not in DTYPE_KEYS}
    device = "cpu" if settings.get("device_map") == "cpu" else best_device()
    if device == "mps" and entry.backend == "vllm":
        device = "cpu"
    dtype = _dtype_for(checkpoint, device)
    changes = {key: value for key, value in settings.items() if key not in PLACEMENT_KEYS}
    described = partial(
        _target,
        name,
        entry,
        config,
        tokenizer,
        checkpoint.version,
        checkpoint.weights,
        changes,
        device,
        dtype,
    )
    if entry.backend == "transformers":
        placed = {"device_map": "auto" if device == "cuda" else device, **settings, "dtype": dtype}
        loader = ModelLoader(checkpoint, placed)
        engine = partial(
            TransformersEngine, loader, tokenizer, expect=loader.expect, splitter=Splitter.of(entry)
        )
        return replace(described(engine), expect=loader.expect)
    window, _ = usable_window(name, entry, config)
    arguments = vllm_settings.engine_arguments(checkpoint, settings, _dtype_name(dtype), window)
    target = described(partial(VllmEngine, checkpoint, arguments, tokenizer))
    installed = vllm_settings.installed_version()
    provenance = {**target.provenance, **({"vllm": installed} if installed else {})}
    return replace(target, provenance=provenance, check_ready=vllm_settings.require_vllm)


def for_transformers(name: str, entry: ModelEntry) -> ModelEntry:
    """The same weights and prompts, without what only vLLM understands."""
    if entry.served:
        raise InputError(
            f"{name} is behind a server, which shows no attention. Name a model with local weights."
        )
    if entry.backend == "transformers":
        return entry
    entry = vllm_settings.with_shared_keys(entry)
    load = {key: value for key, value in entry.load.items() if key in (*DTYPE_KEYS, "trust_remote_code")}
    return entry.model_copy(update={"backend": "transformers", "load": load})


def target_from_loaded(model: Any, tokenizer: Any, checksum: bool) -> Target:
    name = model.config.name_or_path or type(model).__name__
    entry, revision = ModelEntry(model=name), loaded_revision(model) if checksum else "loaded"
    target = _target(
        name,
        entry,
        model.config,
        tokenizer,
        f"{name}@{revision[:12]}",
        describe_weights(entry, model.config, revision, None),
        {},
        model.device.type,
        model.dtype,
        partial(TransformersEngine, lambda: model, tokenizer),
    )
    if not (hooks := find_hooks(model)):
        return target
    described = hooks[0] + (f" and {len(hooks) - 1} more" if len(hooks) > 1 else "")
    return replace(target, hooks=described, provenance={**target.provenance, "hooks": described})


def _target(
    name: str,
    entry: ModelEntry,
    config: Any,
    tokenizer: Any,
    model_version: str,
    weights: Weights,
    changes: dict[str, Any],
    device: str,
    dtype: torch.dtype,
    engine: Callable[[Memory], Backend],
) -> Target:
    window, warnings = usable_window(name, entry, config)
    placement = HuggingFaceTokenizer(tokenizer, entry)
    if placement.stop and entry.chat_template is None:
        warnings.append(f"{name} has no chat template, so its prompts are written as a plain transcript.")
    libraries = {
        package: version(package) for package in ("attnprobe", "torch", "transformers", "tokenizers")
    }
    memory = partial(memory_needed, config, dtype, entry.trust_remote_code)
    identity = [weights["revision"], weights["adapter"], entry.rope, changes]
    return Target(
        name=name,
        entry=entry,
        version=model_version,
        fingerprint=digest(entry.backend, identity, str(dtype)),
        tokenizer=placement,
        window=window,
        backend=engine(memory),
        provenance={
            "device": device_name(device),
            "dtype": _dtype_name(dtype),
            "python": platform.python_version(),
            **libraries,
        },
        memory=memory,
        warnings=tuple(warnings),
        weights=weights,
    )


def _dtype_for(checkpoint: Checkpoint, device: str) -> torch.dtype:
    load = checkpoint.entry.load
    requested = load.get("torch_dtype", load.get("dtype"))
    # On a CPU float32 is always safe, and another dtype would part a run there from its stored replies.
    searched = requested in (None, "auto") and device != "cpu"
    return choose_dtype(requested, stored_dtype(checkpoint) if searched else checkpoint.config.dtype, device)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
