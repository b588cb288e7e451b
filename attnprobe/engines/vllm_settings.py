"""Turns an entry of models.yaml into the arguments of vLLM's `LLM`."""

import json
from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any

from attnprobe.engines.weights.checkpoint import Checkpoint, stored_file
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.errors import InputError
from attnprobe_harness.parsing.yaml_file import validate_config

# These arguments only move the work between devices, and leave the model the same.
PLACEMENT_KEYS = (
    "tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel",
    "distributed_executor_backend", "disable_custom_all_reduce", "enforce_eager", "download_dir",
    "gpu_memory_utilization", "kv_cache_memory_bytes", "cpu_offload_gb", "block_size",
    "max_num_seqs", "max_num_batched_tokens", "enable_chunked_prefill", "enable_prefix_caching",
)  # fmt: skip
# attnprobe sets these arguments itself.
RESERVED_KEYS = (
    "model",
    "tokenizer",
    "tokenizer_revision",
    "generation_config",
    "override_generation_config",
)
ROPE_KEYS = ("rope_parameters", "rope_scaling")
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM's max_lora_rank must be one of these.


def installed_version() -> str | None:
    try:
        return version("vllm")
    except PackageNotFoundError:
        return None


def require_vllm() -> None:
    if find_spec("vllm") is None:
        raise InputError(
            "backend: vllm needs vLLM, which is not installed. Run `pip install vllm` (Linux, with a GPU), "
            "or set backend: transformers."
        )


def with_portable_keys(entry: ModelEntry) -> ModelEntry:
    """Return the entry with vLLM's own settings for the window and RoPE moved to `context_window` and `rope`.

    Prompts are built, and attention is probed, by those two keys, so they must agree with what vLLM runs.
    """
    data = entry.as_data()
    load = data["load"]
    if reserved := [key for key in RESERVED_KEYS if key in load]:
        raise InputError(f"attnprobe sets vLLM's {reserved[0]} itself. Remove it from load.")
    overrides = load.pop("hf_overrides", None) or {}
    if not isinstance(overrides, dict) or any(
        f'"{key}"' in json.dumps(overrides.get("text_config")) for key in ROPE_KEYS
    ):
        raise InputError("load: hf_overrides should be a mapping, and RoPE settings go in rope: beside load.")
    sources = [(load, "max_model_len", "context_window")]
    sources += [(source, key, "rope") for source in (load, overrides) for key in ROPE_KEYS]
    for source, vllm_key, entry_key in sources:
        if (value := source.pop(vllm_key, None)) is not None:
            if data.get(entry_key) and data[entry_key] != value:
                raise InputError(f"{entry_key} and load's {vllm_key} differ. Keep {entry_key}.")
            data[entry_key] = value
    if overrides:
        load["hf_overrides"] = overrides
    return validate_config(data, ModelEntry, "model")


def engine_arguments(
    checkpoint: Checkpoint, settings: Mapping[str, Any], dtype: str, window: int
) -> dict[str, Any]:
    """Return the arguments of `LLM`: our defaults, then the user's `settings`, then those that we must set."""
    entry = checkpoint.entry
    arguments = {
        "enable_prefix_caching": True,
        # The transformers engine uses this library too. Free white space lets a small model write nothing else.
        "structured_outputs_config": {"backend": "guidance", "disable_any_whitespace": True},
        "load_format": "safetensors",
        **({"enable_lora": True, "max_lora_rank": _lora_rank(entry.adapter)} if entry.adapter else {}),
        **settings,
        "model": entry.model,
        "revision": checkpoint.commit,
        "tokenizer": entry.tokenizer or entry.model,
        "tokenizer_revision": None if entry.tokenizer else checkpoint.commit,
        "dtype": dtype,
        "max_model_len": window,
        "generation_config": "vllm",  # This ignores the checkpoint's own sampling settings.
    }
    if entry.rope:
        arguments["hf_overrides"] = {**_rope_overrides(checkpoint.config), **settings.get("hf_overrides", {})}
    return arguments


def _rope_overrides(config: Any) -> dict[str, Any]:
    """Return the config's RoPE settings in full, since vLLM replaces them all and would lose rope_theta."""
    text_config = config.get_text_config(decoder=True)
    changed = {name: getattr(text_config, name) for name in ("rope_parameters", "max_position_embeddings")}
    return changed if text_config is config else {"text_config": changed}


def _lora_rank(adapter: str) -> int:
    """Return the smallest max_lora_rank that vLLM allows and that holds the adapter's largest rank."""
    settings = json.loads(stored_file(adapter, "adapter_config.json").read_bytes())
    rank = max([settings.get("r", 1), *(settings.get("rank_pattern") or {}).values()])
    return next((allowed for allowed in LORA_RANKS if allowed >= rank), rank)
