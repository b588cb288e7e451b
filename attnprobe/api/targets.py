"""From the way that a user names a model to its `Target`."""

import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from uuid import uuid4

from attnprobe.api.catalog import find_entry
from attnprobe_harness.backends.protocol import ONE_TRIAL_AT_A_TIME, Target
from attnprobe_harness.config.backends import ENGINES
from attnprobe_harness.config.models import ModelEntry
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.parsing.yaml_file import validate
from attnprobe_harness.store.meta import ModelMeta, RunMeta

PathLike = str | os.PathLike[str]


def find_target(model: Any, models: PathLike | None, kept: bool = True) -> Target:
    """`model` is a name, an entry, or a loaded model and its tokenizer. An API needs no torch."""
    if isinstance(model, Target):
        return model
    loaded = isinstance(model, tuple)
    if loaded == isinstance(model[0] if loaded else model, str | os.PathLike | Mapping):
        raise InputError("Pass a model's name alone, or a loaded model with its tokenizer.")
    if loaded:
        from attnprobe.engines.transformers_target import target_from_loaded

        return target_from_loaded(model[0], model[1], checksum=kept)
    name, entry = find_entry(model, models)
    if entry.served:
        from attnprobe_harness.backends.served.target import served_target

        return served_target(name, entry)
    return resolve_name(ENGINES[entry.backend].factory)(name, entry)


def local_target(model: Any, models: PathLike | None) -> Target:
    """The weights that a name or an entry stands for, in the transformers engine."""
    from attnprobe.engines.transformers_target import for_transformers, transformers_target

    if not isinstance(model, str | os.PathLike | Mapping | ModelEntry):
        return find_target(model, models)  # already loaded
    name, entry = (model.model, model) if isinstance(model, ModelEntry) else find_entry(model, models)
    return transformers_target(name, for_transformers(name, entry))


def find_prober(meta: ModelMeta, model: Any, models: PathLike | None, size: int | None) -> Target:
    from attnprobe_harness.runs import model_compatibility

    if size is not None and size < 1:
        raise InputError("The number of trials to probe must be 1 or more.")
    if isinstance(meta, RunMeta) and meta.suite.is_steered:
        raise InputError(
            "This run's replies were steered by a fix, and reading its prompts again would leave that out. "
            "The attention under steering is already in the run's export."
        )
    model_compatibility.require_known_tokens(meta)
    target = local_target(stored_entry(meta) if model is None else model, models)
    model_compatibility.cautions(meta, target)
    _require_same_hooks(meta, target)
    if isinstance(meta, RunMeta) and meta.lengths:  # otherwise the sweep, the probe or explain tells it
        target.reserve_context(max(meta.lengths) + meta.max_tokens)
    return for_one_call(target, uuid4().hex)


def find_swept(meta: RunMeta, model: Any, models: PathLike | None, in_transformers: bool) -> Target:
    """The run's model, to be asked new prompts. By default it is the one that the run's name for it stands for."""
    if model is None:
        model = _named_in_the_run(meta, models)
    if in_transformers and not meta.entry.can("steer"):
        target = model if isinstance(model, Target) else local_target(model, models)
        if "steer" not in target.backend.abilities:
            raise InputError(f"{target.name} cannot be steered. Name its weights with -m MODEL.")
        _require_same_hooks(meta, target)
        return for_one_call(target, uuid4().hex)
    target = find_target(model, models)
    if (target.entry.served, target.entry.model) != (meta.entry.served, meta.entry.model):
        raise InputError(f"The run is of {meta.entry.model}, and {target.name} is {target.entry.model}.")
    _require_same_hooks(meta, target)
    if target.version != meta.model_version and not target.hooks:
        warnings.warn(
            f"The run was made on {meta.model_version}, and this is {target.version}.", stacklevel=2
        )
        # As for a run's own tag, so that no reply of another version is taken for this one's.
        target = replace(target, fingerprint=digest(target.fingerprint, meta.model_version))
    return for_one_call(target, uuid4().hex)


def _named_in_the_run(meta: RunMeta, models: PathLike | None) -> Any:
    """A run may come from anyone, so the address and the key that it names are never used."""
    with suppress(InputError):
        _, entry = find_entry(meta.model, models)
        if (entry.backend, entry.model) == (meta.entry.backend, meta.entry.model):
            return meta.model
    if meta.entry.served:
        raise InputError(
            f"The models file has no entry {meta.model} for {meta.entry.model}. Pass --models FILE, or -m MODEL."
        )

    prompting = ("max_tokens", "sampling", "stop", "chat_template", "chat_template_kwargs")
    return stored_entry(meta).as_data() | {
        key: value for key, value in meta.entry.as_data().items() if key in prompting
    }


def for_one_call(target: Target, call: str) -> Target:
    """What a hook does cannot be hashed, so a hooked model finds nothing that another `call` stored."""
    if not target.hooks:
        return target
    return replace(target, version=f"{target.version}+hooks", fingerprint=digest(target.fingerprint, call))


def _require_same_hooks(meta: ModelMeta, target: Target) -> None:
    swept = meta.provenance.get("hooks", "")
    if swept and meta.provenance.get("passes") != ONE_TRIAL_AT_A_TIME:
        raise InputError(
            f"The sweep's model had {swept}, and its trials shared forward passes, in which a hook can miss most "
            "of them. Run the sweep again."
        )
    # Logs and servers do not show whether their model had hooks.
    if meta.weights is not None and swept != target.hooks:
        raise InputError(
            f"The sweep's model had {swept or 'no hooks'}, and {target.name} has {target.hooks or 'no hooks'}, so "
            "it may not behave as the model that wrote the replies. In Python, pass the model with the sweep's "
            "hooks and its tokenizer, or run the sweep again on this one."
        )


def stored_entry(meta: ModelMeta) -> ModelEntry:
    """The run's own model. A run may come from anyone, so no code that it names is trusted."""
    from attnprobe.engines.local_model import DTYPE_KEYS

    if meta.entry.logged:
        raise InputError(
            "Logs do not say which weights wrote them. Name a model: `attnprobe probe RUN -m MODEL`."
        )
    entry, weights = meta.entry.as_data(), meta.weights
    if weights is None and "/" not in entry["model"]:
        raise InputError(
            f"{entry['model']} is a server's name for its model. Name the weights with -m MODEL."
        )
    if entry["load"].get("trust_remote_code"):
        raise InputError(
            f"{entry['model']} runs code of its own. To allow that, name its entry with -m MODEL."
        )
    pinned = {"revision": weights["revision"]} if weights and not Path(entry["model"]).is_dir() else {}
    load = {key: value for key, value in entry["load"].items() if key in (*DTYPE_KEYS, "quantization_config")}
    shared = {key: entry.get(key) for key in SHARED_KEYS}
    backend = entry["backend"] if weights else "transformers"
    return validate({**shared, **pinned, "backend": backend, "load": load}, ModelEntry, "model")


SHARED_KEYS = (
    "model",
    "revision",
    "tokenizer",
    "adapter",
    "rope",
    "context_window",
    "reasoning_markers",
    "answer_markers",
)
