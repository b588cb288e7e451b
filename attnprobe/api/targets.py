"""From the way that a user names a model to its `Target`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from attnprobe.catalog import find_entry
from harness.backends.protocol import Target
from harness.errors import InputError
from harness.spec.models import ModelEntry

PathLike = str | os.PathLike[str]


def find_target(model: Any, models: PathLike | None, kept: bool = True) -> Target:
    """`model` is a name, an entry, or a loaded model and its tokenizer. An API needs no torch."""
    loaded = isinstance(model, tuple)
    if loaded == isinstance(model[0] if loaded else model, str | os.PathLike | Mapping):
        raise InputError("Pass a model's name alone, or a loaded model with its tokenizer.")
    if loaded:
        from attnprobe.engines.local_model import target_from_loaded

        return target_from_loaded(model[0], model[1], checksum=kept)
    name, entry = find_entry(model, models)
    if entry.served:
        from harness.backends.served_target import served_target

        return served_target(name, entry)
    from attnprobe.engines.local_model import target_from_entry

    return target_from_entry(name, entry)


def local_target(model: Any, models: PathLike | None) -> Target:
    """The weights that a name or an entry stands for, in the transformers engine."""
    from attnprobe.engines.local_model import for_transformers, target_from_entry

    if not isinstance(model, str | os.PathLike | Mapping | ModelEntry):
        return find_target(model, models)  # already loaded
    name, entry = (model.model, model) if isinstance(model, ModelEntry) else find_entry(model, models)
    return target_from_entry(name, for_transformers(name, entry))


def find_prober(meta: dict[str, Any], model: Any, models: PathLike | None, size: int | None) -> Target:
    from attnprobe.experiments import likeness

    if size is not None and size < 1:
        raise InputError("The number of trials to probe must be 1 or more.")
    likeness.require_known_tokens(meta)
    target = local_target(likeness.stored_entry(meta) if model is None else model, models)
    likeness.cautions(meta, target)
    return target
