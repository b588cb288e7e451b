"""What every local engine knows of a model before it is loaded."""

import platform
from collections.abc import Collection
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Self

import torch

from attnprobe.attention.rope import depends_on_length, why_immovable
from attnprobe.engines import vllm_settings
from attnprobe.engines.weights.adapter import check_adapter
from attnprobe.engines.weights.checkpoint import Checkpoint, usable_window
from attnprobe.engines.weights.hardware import best_device, choose_dtype, device_name
from attnprobe.engines.weights.memory import memory_needed
from attnprobe.engines.weights.stored_dtype import stored_dtype
from attnprobe_harness.backends.protocol import Backend, Target, Weights
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.hashing import digest
from attnprobe_harness.prompts.huggingface import HuggingFaceTokenizer, load_tokenizer

# These move the work about and leave the model the same, so changing them loses no stored reply.
PLACEMENT_KEYS = ("device_map", "max_memory", "offload_folder", *vllm_settings.PLACEMENT_KEYS)
DTYPE_KEYS = ("dtype", "torch_dtype")


@dataclass(frozen=True, slots=True)
class LocalModel:
    name: str
    entry: ModelEntry
    config: Any
    tokenizer: Any
    version: str
    weights: Weights
    device: str
    dtype: torch.dtype

    @classmethod
    def of(cls, name: str, checkpoint: Checkpoint, devices: Collection[str] = ("cuda", "mps")) -> Self:
        """`devices` are those besides the CPU that the engine can use."""
        check_adapter(checkpoint)
        entry, device = checkpoint.entry, best_device()
        if entry.load.get("device_map") == "cpu" or device not in devices:
            device = "cpu"
        tokenizer, dtype = load_tokenizer(entry, checkpoint.commit), _dtype_for(checkpoint, device)
        return cls(
            name, entry, checkpoint.config, tokenizer, checkpoint.version, checkpoint.weights, device, dtype
        )

    @property
    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.entry.load.items() if key not in DTYPE_KEYS}

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def fingerprint(self) -> str:
        changes = {key: value for key, value in self.settings.items() if key not in PLACEMENT_KEYS}
        identity = [self.weights["revision"], self.weights["adapter"], self.entry.rope, changes]
        return digest(self.entry.backend, identity, str(self.dtype))

    def memory(self, tokens: int) -> int | None:
        return memory_needed(self.config, self.dtype, self.entry.trust_remote_code, tokens)

    def target(self, engine: Backend, **provenance: str) -> Target:
        window, warnings = usable_window(self.name, self.entry, self.config)
        placement = HuggingFaceTokenizer(self.tokenizer, self.entry)
        if placement.stop and self.entry.chat_template is None:
            warnings.append(
                f"{self.name} has no chat template, so its prompts are written as a plain transcript."
            )
        libraries = {name: version(name) for name in ("attnprobe", "torch", "transformers", "tokenizers")}
        machine = {"device": device_name(self.device), "dtype": self.dtype_name}
        return Target(
            name=self.name,
            entry=self.entry,
            version=self.version,
            fingerprint=self.fingerprint,
            tokenizer=placement,
            window=window,
            backend=engine,
            provenance={**machine, "python": platform.python_version(), **libraries, **provenance},
            memory=self.memory,
            warnings=tuple(warnings),
            weights=self.weights,
            why_immovable=why_immovable(self.weights["rope"]),
            rope_depends_on_length=depends_on_length(self.weights["rope"]),
        )


def _dtype_for(checkpoint: Checkpoint, device: str) -> torch.dtype:
    load = checkpoint.entry.load
    requested = load.get("torch_dtype", load.get("dtype"))
    # On a CPU float32 is always safe, and another dtype would part a run there from its stored replies.
    searched = requested in (None, "auto") and device != "cpu"
    return choose_dtype(requested, stored_dtype(checkpoint) if searched else checkpoint.config.dtype, device)
