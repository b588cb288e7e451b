"""Loads a checkpoint into transformers."""

import copy
import warnings
from typing import Any

from attnprobe.engines.weights import gpu_room
from attnprobe.engines.weights.architecture import auto_class, empty_model
from attnprobe.engines.weights.checkpoint import Checkpoint
from attnprobe.engines.weights.hardware import release_memory
from attnprobe.engines.weights.memory import cache_bytes
from attnprobe.engines.weights.resident import resident
from attnprobe_harness.errors import InputError, first_line

SPREADING = ("auto", "balanced")  # the values of device_map that leave the placing to us


class ModelLoader:
    def __init__(self, checkpoint: Checkpoint, settings: dict[str, Any], key: str) -> None:
        self._checkpoint, self._key = checkpoint, key
        self._settings = settings  # for `from_pretrained`
        self._longest = 0

    def expect(self, tokens: int) -> None:
        """Notes a context that will need room beside the weights."""
        self._longest = max(self._longest, tokens)

    def __call__(self) -> Any:
        room = self._longest if self._settings["device_map"] in SPREADING else 0
        return resident(self._key, room, self._place)

    def _place(self) -> Any:
        release_memory()
        if isinstance(limits := self._settings.get("max_memory"), dict):
            # An entry is JSON, whose keys are text, and accelerate knows a GPU by its number.
            numbered = {int(name) if name.isdecimal() else name: size for name, size in limits.items()}
            return self._load({**self._settings, "max_memory": numbered})
        if self._settings["device_map"] not in SPREADING or limits is not None:
            return self._load(self._settings)
        free = gpu_room.free_memory()
        if not any(isinstance(device, int) for device in free):
            return self._load(self._settings)
        model = self._load({**self._settings, "max_memory": self._limits(free)})
        if {"cpu", "disk"} & {*map(str, (getattr(model, "hf_device_map", None) or {}).values())}:
            warnings.warn(
                f"Some weights of {self._checkpoint.entry.model} do not fit on the GPUs and are kept on the CPU "
                "or the disk, which is many times slower. Give the process more GPUs, or set a "
                "quantization_config under load.",
                stacklevel=2,
            )
        return model

    def _limits(self, free: gpu_room.Limits) -> gpu_room.Limits | None:
        checkpoint, dtype = self._checkpoint, self._settings["dtype"]
        empty = empty_model(checkpoint.config, dtype, checkpoint.entry.trust_remote_code)
        cache = cache_bytes(checkpoint.config, dtype, self._longest)
        if empty is None or cache is None:
            return None
        room = gpu_room.leave_room(empty, cache, free, bool(checkpoint.weights["quantisation"]))
        if not room.enough:
            warnings.warn(
                f"The weights of {checkpoint.entry.model} leave too little GPU memory for a cache of "
                f"{self._longest:,} tokens ({cache / 1e9:.1f} GB), so the longest prompts may not run. Give the "
                "process more GPUs, or shorten the prompts. To make room by moving weights to the CPU, which is "
                "slow, set max_memory under load.",
                stacklevel=2,
            )
        return room.limits

    def _load(self, settings: dict[str, Any]) -> Any:
        checkpoint, entry = self._checkpoint, self._checkpoint.entry
        try:
            model, report = auto_class(checkpoint.config).from_pretrained(
                entry.model,
                **{"trust_remote_code": False, **settings, "use_safetensors": True},
                revision=checkpoint.commit,
                config=copy.deepcopy(checkpoint.config),
                output_loading_info=True,
            )
            if entry.adapter:
                from peft import PeftModel

                # peft places an offloaded model again, and would fill the room.
                model = PeftModel.from_pretrained(model, entry.adapter, max_memory=settings.get("max_memory"))
        except (OSError, ValueError, TypeError, ImportError) as error:
            raise InputError(f"Cannot load {entry.model}: {first_line(error)}") from None
        if report["missing_keys"]:
            raise InputError(
                f"{entry.model} lacks weights such as {min(report['missing_keys'])}, which would be random."
            )
        return model
