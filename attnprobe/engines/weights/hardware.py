"""Chooses the device and the dtype."""

import gc
from typing import Any

import torch

from attnprobe_harness.errors import InputError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
ALIASES = {"float": "float32", "half": "float16"}  # as vLLM allows


def best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def has_bfloat16(device: str) -> bool:
    """Emulated bfloat16 is many times slower than float32."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def choose_dtype(requested: Any, stored: torch.dtype | None, device: str) -> torch.dtype:
    """The weights' own half precision where the hardware has it, and otherwise float32."""
    if requested not in (None, "auto"):
        requested = ALIASES.get(str(requested), str(requested))
        if requested not in DTYPES:
            raise InputError(f"load: dtype {requested!r} is not one of {', '.join(DTYPES)}.")
        return DTYPES[requested]
    if stored == torch.bfloat16 and has_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if stored == torch.float16 and device != "cpu" else torch.float32


def device_name(device: str) -> str:
    return torch.cuda.get_device_name() if device == "cuda" else device


def release_memory() -> None:
    """Hands back what an earlier model, or a pass that failed, held."""
    gc.collect()
    torch.cuda.empty_cache()
