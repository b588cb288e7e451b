"""What every local engine knows of a model before it is loaded, and the `Target` that is made from it.

A `Target` is what the harness plans with: a model's tokenizer, window and identity, with the engine that runs it.
"""

import platform
from collections.abc import Collection
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Self

import torch

from attnprobe.attention.rope import depends_on_length, why_keys_cannot_move
from attnprobe.engines import vllm_settings
from attnprobe.engines.weights.adapter import check_adapter
from attnprobe.engines.weights.checkpoint import Checkpoint, usable_window
from attnprobe.engines.weights.hardware import best_device, choose_dtype, device_name, stored_dtype
from attnprobe.engines.weights.memory import memory_needed
from attnprobe_harness.backends.protocol import Backend, Target, Weights
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.hashing import digest
from attnprobe_harness.prompts.huggingface import HuggingFaceTokenizer, load_tokenizer

# These settings only move the work between devices, so changing them loses no stored reply.
PLACEMENT_KEYS = ("device_map", "max_memory", "offload_folder", *vllm_settings.PLACEMENT_KEYS)
DTYPE_KEYS = ("dtype", "torch_dtype")


@dataclass(frozen=True, slots=True)
class LocalModel:
    """A model's config and tokenizer, with the device and the dtype that it will run on."""

    name: str
    entry: ModelEntry  # These are the model's settings, as in models.yaml.
    config: Any
    tokenizer: Any
    version: str  # This is the name and revision that reports show.
    weights: Weights  # This identifies the weights, and holds no tensors.
    device: str
    dtype: torch.dtype

    @classmethod
    def of(cls, name: str, checkpoint: Checkpoint, devices: Collection[str] = ("cuda", "mps")) -> Self:
        """Describe a checkpoint for an engine that can use the CPU and these other `devices`."""
        check_adapter(checkpoint)
        entry = checkpoint.entry
        device = best_device()
        if entry.load.get("device_map") == "cpu" or device not in devices:
            device = "cpu"
        return cls(
            name=name,
            entry=entry,
            config=checkpoint.config,
            tokenizer=load_tokenizer(entry, checkpoint.commit),
            version=checkpoint.version,
            weights=checkpoint.weights,
            device=device,
            dtype=_dtype_for(checkpoint, device),
        )

    @property
    def load_settings(self) -> dict[str, Any]:
        """The entry's `load` settings, without the dtype, which is already resolved."""
        return {key: value for key, value in self.entry.load.items() if key not in DTYPE_KEYS}

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def fingerprint(self) -> str:
        """A hash of all that changes the model's reply to the same request."""
        changes = {key: value for key, value in self.load_settings.items() if key not in PLACEMENT_KEYS}
        identity = [self.weights["revision"], self.weights["adapter"], self.entry.rope, changes]
        return digest(self.entry.backend, identity, str(self.dtype))

    def estimate_memory(self, tokens: int) -> int | None:
        """Return the bytes of the unquantised weights and a KV cache of this length, if that is known."""
        return memory_needed(self.config, self.dtype, self.entry.trust_remote_code, tokens)

    def target(self, engine: Backend, **provenance: str) -> Target:
        """Return the target that runs this model on `engine`. `provenance` adds to what the run records."""
        window, warnings = usable_window(self.name, self.entry, self.config)
        tokenizer = HuggingFaceTokenizer(self.tokenizer, self.entry)
        if tokenizer.stop and self.entry.chat_template is None:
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
            tokenizer=tokenizer,
            window=window,
            backend=engine,
            provenance={**machine, "python": platform.python_version(), **libraries, **provenance},
            memory=self.estimate_memory,
            warnings=tuple(warnings),
            weights=self.weights,
            why_keys_cannot_move=why_keys_cannot_move(self.weights["rope"]),
            rope_depends_on_length=depends_on_length(self.weights["rope"]),
        )


def _dtype_for(checkpoint: Checkpoint, device: str) -> torch.dtype:
    load = checkpoint.entry.load
    requested = load.get("torch_dtype", load.get("dtype"))
    # A CPU does not look in the weights for a dtype. float32 is always safe there, and another dtype would change
    # the fingerprint of a run whose replies are already stored.
    reads_weights = requested in (None, "auto") and device != "cpu"
    stored = stored_dtype(checkpoint) if reads_weights else checkpoint.config.dtype
    return choose_dtype(requested, stored, device)
