"""Chooses the device that a model runs on, and the dtype that it runs in."""

import gc
import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import parse_safetensors_file_metadata, try_to_load_from_cache
from safetensors import safe_open

from attnprobe.engines.weights.checkpoint import Checkpoint, stored_file
from attnprobe_harness.errors import InputError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
DTYPE_ALIASES = {"float": "float32", "half": "float16"}  # vLLM allows these names.
SAFETENSORS_HALF_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def best_device() -> str:
    """Return the fastest kind of device that is available: "cuda", "mps" or "cpu"."""
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def has_bfloat16(device: str) -> bool:
    """Say whether the device computes bfloat16 natively. Emulated, it is many times slower than float32."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def choose_dtype(requested: Any, stored: torch.dtype | None, device: str) -> torch.dtype:
    """Return the requested dtype, or else the weights' own half precision if the device has it, or float32."""
    if requested not in (None, "auto"):
        requested = DTYPE_ALIASES.get(str(requested), str(requested))
        if requested not in DTYPES:
            raise InputError(f"load: dtype {requested!r} is not one of {', '.join(DTYPES)}.")
        return DTYPES[requested]
    if stored == torch.bfloat16 and has_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if stored == torch.float16 and device != "cpu" else torch.float32


def device_name(device: str) -> str:
    return torch.cuda.get_device_name() if device == "cuda" else device


def release_memory() -> None:
    """Hand back to the device the memory that an earlier model, or a pass that failed, held."""
    gc.collect()
    torch.cuda.empty_cache()


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype | None:
    """Return the dtype that the config states, or else the main one in the weights' header, or None.

    No weights are downloaded for it.
    """
    config = checkpoint.config
    if stated := config.dtype or config.get_text_config(decoder=True).dtype:
        return stated
    quantised = bool(getattr(config, "quantization_config", None))
    for name, _ in _elements_by_dtype(checkpoint).most_common():
        if name in SAFETENSORS_HALF_DTYPES:
            return SAFETENSORS_HALF_DTYPES[name]
        if name == "F32" and not quantised:  # In a quantised model, it may be only the scales.
            return torch.float32
    return torch.bfloat16 if quantised else None  # MXFP4 and FP8 kernels take no float32.


def _elements_by_dtype(checkpoint: Checkpoint) -> Counter[str]:
    """Count the elements of each dtype in the first file of weights.

    The count is empty if the file cannot be read, which loading will later explain.
    """
    name = checkpoint.entry.model
    commit = checkpoint.commit
    counts = Counter[str]()
    try:
        file = _first_weights_file(name, commit)
        path = Path(name, file) if commit is None else try_to_load_from_cache(name, file, revision=commit)
        if not isinstance(path, str | Path):
            return Counter(parse_safetensors_file_metadata(name, file, revision=commit).parameter_count)
        with safe_open(path, "pt") as weights:
            for tensor in map(weights.get_slice, weights.keys()):
                counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
    except Exception:  # The errors of the Hub, its HTTP client and safetensors share no base class.
        return Counter()
    return counts


def _first_weights_file(name: str, commit: str | None) -> str:
    try:
        index = stored_file(name, "model.safetensors.index.json", commit)
    except InputError:
        return "model.safetensors"
    return min(json.loads(index.read_bytes())["weight_map"].values())
