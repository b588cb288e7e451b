"""What a model's files say about it before any weights are read: its revision, its config and its window."""

import hashlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoConfig, GenerationConfig
from transformers.utils import cached_file

from attnprobe.attention.rope import rope_settings
from attnprobe_harness.backends.protocol import Weights
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.errors import InputError, first_line
from attnprobe_harness.hashing import digest

SHAPE_KEYS = ("num_hidden_layers", "hidden_size", "num_attention_heads")
QUANTISATION_KEYS = ("quantization", "quantization_config", "kv_cache_dtype")


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """The files that a model's entry names, pinned to one revision."""

    entry: ModelEntry  # These are the model's settings, as in models.yaml.
    commit: str | None  # It pins a Hub model, whose branch may move during a run. A folder has none.
    config: Any  # The entry's rope settings have been applied to it.
    weights: Weights  # This identifies the weights, and holds no tensors.

    @classmethod
    def of(cls, name: str, entry: ModelEntry) -> Self:
        """Read the config of the entry's model. `name` is for errors. No weights are downloaded."""
        revision = stored_revision(entry.model, "config.json", entry.revision)
        commit = None if Path(entry.model).is_dir() else revision
        try:
            config = AutoConfig.from_pretrained(
                entry.model, revision=commit, trust_remote_code=entry.trust_remote_code
            )
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read the config of {entry.model}: {first_line(error)}") from None
        if entry.rope:
            apply_rope(config.get_text_config(decoder=True), entry.rope, name)
        adapter = adapter_revision(entry.adapter) if entry.adapter else None
        return cls(entry, commit, config, describe_weights(entry, config, revision, adapter))

    @property
    def version(self) -> str:
        """The model and any adapter, each with the start of its revision, as reports show them."""
        adapter = self.weights["adapter"]
        adapted = f"+{self.entry.adapter}@{adapter[:12]}" if adapter else ""
        return f"{self.entry.model}@{self.weights['revision'][:12]}{adapted}"

    def generation_config(self) -> Any:
        """Return the checkpoint's generation config, or the default one for its model config."""
        try:
            return GenerationConfig.from_pretrained(self.entry.model, revision=self.commit)
        except OSError:
            return GenerationConfig.from_model_config(self.config)


def describe_weights(entry: ModelEntry, config: Any, revision: str, adapter: str | None) -> Weights:
    """Return what must be the same for two engines to count as running the same weights."""
    text_config = config.get_text_config(decoder=True)
    stored = getattr(config, "quantization_config", None)
    quantisation = {
        key: entry.load[key] for key in QUANTISATION_KEYS if entry.load.get(key) not in (None, "auto")
    }
    if stored:
        quantisation["checkpoint"] = str(dict(stored).get("quant_method"))
    ropes = [
        {key: value for key, value in rope.items() if key != "type"}  # "type" is an old name of "rope_type".
        for rope in rope_settings(text_config)
    ]
    return Weights(
        revision=revision,
        shape={key: getattr(text_config, key, None) for key in SHAPE_KEYS},
        adapter=adapter,
        rope=ropes,
        quantisation=quantisation,
    )


def usable_window(name: str, entry: ModelEntry, config: Any) -> tuple[int, list[str]]:
    """Return the context window to plan for, and a warning if it is longer than the model was trained for."""
    text_config = config.get_text_config(decoder=True)
    trained = trained_window(text_config)
    window = entry.context_window or trained
    if window is None:
        raise InputError(f"The config of {name} gives no window. Set context_window in its entry.")
    if trained is None or window <= trained:
        return window, []
    excess = f"context_window {window:,} is beyond the {trained:,} positions of {name}"
    if not rope_settings(text_config):
        raise InputError(f"{excess}. Lower it.")
    if not entry.can("extrapolate_rope"):  # vLLM's table of rotations ends at the trained length.
        raise InputError(f"{excess}. Lower it, or extend them with rope: {{rope_type: yarn, factor: ...}}.")
    return window, [f"{excess}. Failures past that length may come from positions that it never learnt."]


def apply_rope(config: Any, override: Mapping[str, Any], name: str) -> None:
    """Change a config's RoPE settings in place, and extend its window by any scaling factor.

    Where layers differ, only the full-attention ones are changed, since a sliding layer never sees far.
    """
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if not rope_settings(config):
        raise InputError(f"rope: {name} does not use rotary positions. Remove rope from its entry.")
    settings = config.rope_parameters.get("full_attention", config.rope_parameters)
    override = {"rope_type" if key == "type" else key: value for key, value in override.items()}
    kind = override.get("rope_type", settings["rope_type"])
    kinds = ["default", *ROPE_INIT_FUNCTIONS]
    if kind not in kinds:
        raise InputError(f"rope: {kind!r} is not a rope_type. Use one of: {', '.join(kinds)}.")
    if kind == "default" and "factor" in override:
        raise InputError("rope: a factor does nothing without a rope_type. Add one, such as rope_type: yarn.")
    unscaled = settings.get("original_max_position_embeddings")
    if not unscaled:
        unscaled = config.max_position_embeddings / settings.get("factor", 1)
    settings.update(override)
    if kind == "yarn":
        unscaled = settings.setdefault("original_max_position_embeddings", int(unscaled))
    if kind in ("yarn", "linear") and "factor" in override:
        config.max_position_embeddings = int(unscaled * override["factor"])
    try:
        config.validate_rope()
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"rope: {error}") from None


def trained_window(config: Any) -> int | None:
    """Return how many positions the config supports, with its RoPE scaling, or None if it does not say."""
    window = getattr(config, "max_position_embeddings", None)
    # Dynamic scaling starts at max_position_embeddings; the other kinds end there.
    factors = [rope["factor"] for rope in rope_settings(config) if rope["rope_type"] == "dynamic"]
    return int(window * max(factors, default=1)) if window and window > 0 else None


def stored_revision(name: str, file: str, revision: str | None = None) -> str:
    """Return what identifies these weights, so that no reply is reused after they change.

    That is a Hub model's commit. For a folder it is a hash of the files' sizes and times, since reading takes minutes.
    """
    folder = stored_file(name, file, revision).parent
    if not Path(name).is_dir():
        return folder.name
    stats = {
        path.name: path.stat() for path in folder.iterdir() if path.suffix in (".safetensors", ".json", ".py")
    }
    return digest({file_name: (stat.st_size, stat.st_mtime_ns) for file_name, stat in stats.items()})


def adapter_revision(name: str) -> str:
    """Return a hash of an adapter's files, which are small, so that a copy elsewhere is the same adapter."""
    hashes = []
    for file in ("adapter_model.safetensors", "adapter_config.json"):
        with stored_file(name, file).open("rb") as contents:
            hashes.append(hashlib.file_digest(contents, "sha256").hexdigest())
    return digest(hashes)


def stored_file(name: str, file: str, revision: str | None = None) -> Path:
    """Return the local path of a file of a folder or of a Hub repository, downloading it if need be."""
    if Path(name).is_dir() and not Path(name, file).is_file():
        raise InputError(f"The folder {name} has no {file}.")
    try:
        return Path(cached_file(name, file, revision=revision))
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot get {file} of {name}: {first_line(error)}\n"
            "Check the name and the revision. For a gated model, accept its licence and set HF_TOKEN."
        ) from None


def loaded_revision(model: Any) -> str:
    """Return a checksum of a loaded model's weights as they are now, since a researcher may have edited them."""
    checksum = 0
    for tensor in model.state_dict().values():
        if type(tensor) is torch.Tensor and not tensor.is_meta:
            contents = tensor.cpu().contiguous().reshape(-1).view(torch.uint8)
            checksum = zlib.crc32(contents.numpy().data, checksum)
    adapters = [
        (module.active_adapters, module.disable_adapters, str(getattr(module, "scaling", "")))
        for module in model.modules()
        if isinstance(getattr(module, "disable_adapters", None), bool)
    ]
    return digest(checksum, adapters, model.config.to_json_string())
