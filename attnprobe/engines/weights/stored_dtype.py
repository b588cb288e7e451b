"""Finds the dtype of a checkpoint whose config does not give one at its top."""

import json
import math
from collections import Counter
from pathlib import Path

import torch
from huggingface_hub import parse_safetensors_file_metadata, try_to_load_from_cache
from safetensors import safe_open

from attnprobe.engines.weights.checkpoint import Checkpoint
from attnprobe.engines.weights.revision import stored_file
from attnprobe_harness.errors import InputError

HALF = {"BF16": torch.bfloat16, "F16": torch.float16}


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype | None:
    """As its text config says, or else its weights' header. No weights are downloaded for it."""
    config = checkpoint.config
    if stated := config.dtype or config.get_text_config(decoder=True).dtype:
        return stated
    quantised = bool(getattr(config, "quantization_config", None))
    for name, _ in _elements_by_dtype(checkpoint).most_common():
        if name in HALF:
            return HALF[name]
        if name == "F32" and not quantised:  # there it may be only the scales
            return torch.float32
    return torch.bfloat16 if quantised else None  # MXFP4 and FP8 kernels take no float32


def _elements_by_dtype(checkpoint: Checkpoint) -> Counter[str]:
    """In the first file of weights. Empty if that cannot be read, which loading will explain."""
    name, commit, counts = checkpoint.entry.model, checkpoint.commit, Counter[str]()
    try:
        file = _first_file(name, commit)
        path = Path(name, file) if commit is None else try_to_load_from_cache(name, file, revision=commit)
        if not isinstance(path, str | Path):
            return Counter(parse_safetensors_file_metadata(name, file, revision=commit).parameter_count)
        with safe_open(path, "pt") as weights:
            for tensor in map(weights.get_slice, weights.keys()):
                counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
    except Exception:  # the errors of the Hub, its HTTP client and safetensors share no base class
        return Counter()
    return counts


def _first_file(name: str, commit: str | None) -> str:
    try:
        index = stored_file(name, "model.safetensors.index.json", commit)
    except InputError:
        return "model.safetensors"
    return min(json.loads(index.read_bytes())["weight_map"].values())
