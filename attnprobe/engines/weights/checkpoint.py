"""What an entry's files say about its model, before any weights are read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from transformers import AutoConfig, GenerationConfig

from attnprobe.attention.rope import rope_settings
from attnprobe.engines.weights.revision import adapter_revision, stored_revision
from attnprobe.engines.weights.rope import apply_rope, trained_window
from attnprobe_harness.backends.protocol import Weights
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.errors import InputError, first_line

SHAPE = ("num_hidden_layers", "hidden_size", "num_attention_heads")
QUANTISING = ("quantization", "quantization_config", "kv_cache_dtype")


@dataclass(frozen=True, slots=True)
class Checkpoint:
    entry: ModelEntry
    commit: str | None  # loading by it keeps a branch that moves from changing the weights under the run
    config: Any  # with the entry's rope applied
    weights: Weights

    @classmethod
    def of(cls, name: str, entry: ModelEntry) -> Self:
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
        adapter = self.weights["adapter"]
        adapted = f"+{self.entry.adapter}@{adapter[:12]}" if adapter else ""
        return f"{self.entry.model}@{self.weights['revision'][:12]}{adapted}"

    def generation_config(self) -> Any:
        try:
            return GenerationConfig.from_pretrained(self.entry.model, revision=self.commit)
        except OSError:
            return GenerationConfig.from_model_config(self.config)


def describe_weights(entry: ModelEntry, config: Any, revision: str, adapter: str | None) -> Weights:
    text, stored = config.get_text_config(decoder=True), getattr(config, "quantization_config", None)
    quantisation = {key: entry.load[key] for key in QUANTISING if entry.load.get(key) not in (None, "auto")}
    if stored:
        quantisation["checkpoint"] = str(dict(stored).get("quant_method"))
    return Weights(
        revision=revision,
        shape={key: getattr(text, key, None) for key in SHAPE},
        adapter=adapter,
        rope=[{key: value for key, value in rope.items() if key != "type"} for rope in rope_settings(text)],
        quantisation=quantisation,
    )


def usable_window(name: str, entry: ModelEntry, config: Any) -> tuple[int, list[str]]:
    """The window, and warnings about it."""
    text = config.get_text_config(decoder=True)
    trained = trained_window(text)
    window = entry.context_window or trained
    if window is None:
        raise InputError(f"The config of {name} gives no window. Set context_window in its entry.")
    if trained is None or window <= trained:
        return window, []
    excess = f"context_window {window:,} is beyond the {trained:,} positions of {name}"
    if not rope_settings(text):
        raise InputError(f"{excess}. Lower it.")
    if entry.backend == "vllm":  # its table of rotations ends there
        raise InputError(f"{excess}. Lower it, or extend them with rope: {{rope_type: yarn, factor: ...}}.")
    return window, [f"{excess}. Failures past that length may come from positions that it never learnt."]
