"""Turns the way in which a user names a model, or the record of one in a run, into a `Target`.

A `Target` is a model that can be planned for and called, and that is loaded only when needed. Its fingerprint is a
hash under which its replies are stored and reused. An entry is a model's settings, as in models.yaml. Hooks are a
user's own code on a loaded model, and to probe is to reread stored prompts to record their attention.
"""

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
from attnprobe_harness.config.models import ENGINES, ModelEntry
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.parsing.yaml_file import validate_config
from attnprobe_harness.store.meta import ModelMeta, RunMeta

PathLike = str | os.PathLike[str]

# These keys of a run's stored entry say which weights it used, and none of them can run code or reach a server.
WEIGHTS_KEYS = (
    "model",
    "revision",
    "tokenizer",
    "adapter",
    "rope",
    "context_window",
    "reasoning_markers",
    "answer_markers",
)
# These keys are needed too when the weights are asked new prompts.
PROMPTING_KEYS = ("max_tokens", "sampling", "stop", "chat_template", "chat_template_kwargs")


def find_target(model: Any, models: PathLike | None, is_kept_on_disk: bool = True) -> Target:
    """Return the target for a name, an entry as a dict, or a loaded model in a tuple with its tokenizer.

    `is_kept_on_disk` says that the run's folder outlasts the call. Only then are a loaded model's weights checksummed.
    Engines are imported on demand, so that a served model needs no torch.
    """
    if isinstance(model, Target):
        return model
    has_tokenizer = isinstance(model, tuple)
    is_name_or_entry = isinstance(model[0] if has_tokenizer else model, str | os.PathLike | Mapping)
    if has_tokenizer == is_name_or_entry:
        raise InputError("Pass a model's name alone, or a loaded model with its tokenizer.")
    if has_tokenizer:
        from attnprobe.engines.transformers_target import target_from_loaded

        return target_from_loaded(model[0], model[1], checksum=is_kept_on_disk)
    name, entry = find_entry(model, models)
    if entry.served:
        from attnprobe_harness.backends.served.backend import served_target

        return served_target(name, entry)
    return resolve_name(ENGINES[entry.backend].factory)(name, entry)


def find_user(suite: Suite, target: Target, models: PathLike | None) -> Target | None:
    """Return the model that the suite names to play the user, or None if the logged messages are sent."""
    if suite.user is None or target.entry.logged:
        return None
    user = find_target(suite.user.model, models)
    if user.entry.logged:
        raise InputError(
            "user names the model that plays the user. To send the logged messages, remove that key."
        )
    # One local model is in memory at a time, so a second copy of the same one would be loaded at every turn.
    return replace(user, backend=target.backend) if user.fingerprint == target.fingerprint else user


def local_target(model: Any, models: PathLike | None) -> Target:
    """Return a target that runs the model's weights in transformers, whichever engine its entry names."""
    from attnprobe.engines.transformers_target import for_transformers, transformers_target

    if isinstance(model, ModelEntry):
        name, entry = model.model, model
    elif isinstance(model, str | os.PathLike | Mapping):
        name, entry = find_entry(model, models)
    else:  # The model is loaded already.
        return find_target(model, models)
    return transformers_target(name, for_transformers(name, entry))


def find_probe_target(meta: ModelMeta, model: Any, models: PathLike | None, size: int | None) -> Target:
    """Return the target that rereads a run's prompts in transformers, and refuse one that does not match the run.

    A `model` of None means the run's own weights. `size` is the number of trials to probe, which is only checked.
    """
    from attnprobe_harness.runs import model_compatibility

    if size is not None and size < 1:
        raise InputError("The number of trials to probe must be 1 or more.")
    if isinstance(meta, RunMeta) and meta.suite.is_steered:
        raise InputError(
            "This run's replies were steered by a fix, and reading its prompts again would leave that out. "
            "The attention under steering is already in the run's export."
        )
    if isinstance(meta, RunMeta) and any(entry.prefill for entry in meta.suite.fixes):
        raise InputError("A fix started this run's replies, so the model did not choose how they open.")
    model_compatibility.require_known_tokens(meta)
    target = local_target(_stored_weights_entry(meta) if model is None else model, models)
    # This raises for a model that cannot read the run's tokens.
    model_compatibility.check_compatibility(meta, target)
    _require_same_hooks(meta, target)
    # Without lengths, the planner reserves the context once it knows its prompts.
    if isinstance(meta, RunMeta) and meta.lengths:
        target.reserve_context(max(meta.lengths) + meta.max_tokens)
    return isolate_if_hooked(target, uuid4().hex)


def find_probe_target_with_warnings(meta: RunMeta, model: Any, models: PathLike | None) -> Target:
    """Call `find_probe_target`, and warn of each way in which that model may differ from the run's."""
    from attnprobe_harness.runs import model_compatibility

    target = find_probe_target(meta, model, models, None)
    for caution in model_compatibility.check_compatibility(meta, target):
        warnings.warn(caution, stacklevel=3)
    return target


def with_run_prompting(target: Target, meta: RunMeta, is_from_run: bool) -> Target:
    """Return a target from `find_probe_target` with the settings under which the run asked and read its replies.

    `is_from_run` says that the user named no model, so that the target lacks the run's own chat template.
    """
    keys = (*PROMPTING_KEYS, "reasoning_markers", "answer_markers")
    entry = target.entry.model_copy(update={key: getattr(meta.entry, key) for key in keys})
    if is_from_run and (entry.chat_template or entry.chat_template_kwargs):
        target = replace(target, tokenizer=local_target(entry, None).tokenizer)
    # These are the run's weights under any name, and the fingerprint decides which of its replies are reused.
    return replace(target, entry=entry.model_copy(update={"model": meta.entry.model}))


def find_run_target(meta: RunMeta, model: Any, models: PathLike | None, in_transformers: bool) -> Target:
    """Return a run's model, ready to be asked new prompts, and refuse any other model.

    A `model` of None means the one that the run names. With `in_transformers`, the target can be steered.
    """
    if model is None:
        model = _model_named_in_run(meta, models)
    if in_transformers and not meta.entry.can("steer"):
        target = model if isinstance(model, Target) else local_target(model, models)
        if "steer" not in target.backend.abilities:
            raise InputError(f"{target.name} cannot be steered. Name its weights with -m MODEL.")
        _require_same_hooks(meta, target)
        return isolate_if_hooked(target, uuid4().hex)

    target = find_target(model, models)
    if (target.entry.served, target.entry.model) != (meta.entry.served, meta.entry.model):
        raise InputError(f"The run is of {meta.entry.model}, and {target.name} is {target.entry.model}.")
    _require_same_hooks(meta, target)
    if target.version != meta.model_version and not target.hooks:
        warnings.warn(
            f"The run was made on {meta.model_version}, and this is {target.version}.", stacklevel=2
        )
        # The run's version is hashed in as a user's tag is, so that no reply of another version is reused.
        target = replace(target, fingerprint=digest(target.fingerprint, meta.model_version))
    return isolate_if_hooked(target, uuid4().hex)


def isolate_if_hooked(target: Target, call_id: str) -> Target:
    """Give a model with hooks a fingerprint that holds only for this call, whose id is `call_id`.

    What a hook does cannot be hashed, so such a model must not reuse the replies that another call stored.
    """
    if not target.hooks:
        return target
    return replace(target, version=f"{target.version}+hooks", fingerprint=digest(target.fingerprint, call_id))


def _require_same_hooks(meta: ModelMeta, target: Target) -> None:
    """Refuse a target whose hooks differ from those of the run's model, or a hooked run with batched trials."""
    run_hooks = meta.provenance.get("hooks", "")
    if run_hooks and meta.provenance.get("passes") != ONE_TRIAL_AT_A_TIME:
        raise InputError(
            f"The sweep's model had {run_hooks}, and its trials shared forward passes, in which a hook can miss "
            "most of them. Run the sweep again."
        )
    # Logs and servers do not show whether their model had hooks.
    if meta.weights is not None and run_hooks != target.hooks:
        raise InputError(
            f"The sweep's model had {run_hooks or 'no hooks'}, and {target.name} has {target.hooks or 'no hooks'}, "
            "so it may not behave as the model that wrote the replies. In Python, pass the model with the sweep's "
            "hooks and its tokenizer, or run the sweep again on this one."
        )


def _model_named_in_run(meta: RunMeta, models: PathLike | None) -> str | dict[str, Any]:
    """Return the run's name for its model if the user's models file agrees with it, or else an entry as a dict.

    A run may come from anyone, so the server address and the key that it names are never used.
    """
    with suppress(InputError):
        _, entry = find_entry(meta.model, models)
        if (entry.backend, entry.model) == (meta.entry.backend, meta.entry.model):
            return meta.model
    if meta.entry.served:
        raise InputError(
            f"The models file has no entry {meta.model} for {meta.entry.model}. Pass --models FILE, or -m MODEL."
        )
    prompting = {key: value for key, value in meta.entry.as_data().items() if key in PROMPTING_KEYS}
    return _stored_weights_entry(meta).as_data() | prompting


def _stored_weights_entry(meta: ModelMeta) -> ModelEntry:
    """Return an entry for the weights that a run records. A run may come from anyone, so its code is not trusted."""
    from attnprobe.engines.local_model import DTYPE_KEYS

    if meta.entry.logged:
        raise InputError(
            "Logs do not say which weights wrote them. Name a model: `attnprobe probe RUN -m MODEL`."
        )
    stored = meta.entry.as_data()
    if meta.weights is None and "/" not in stored["model"]:
        raise InputError(
            f"{stored['model']} is a server's name for its model. Name the weights with -m MODEL."
        )
    if stored["load"].get("trust_remote_code"):
        raise InputError(
            f"{stored['model']} runs code of its own. To allow that, name its entry with -m MODEL."
        )
    entry = {key: stored.get(key) for key in WEIGHTS_KEYS}
    if meta.weights and not Path(stored["model"]).is_dir():
        entry["revision"] = meta.weights["revision"]
    entry["backend"] = stored["backend"] if meta.weights else "transformers"
    safe_load_keys = (*DTYPE_KEYS, "quantization_config")
    entry["load"] = {key: value for key, value in stored["load"].items() if key in safe_load_keys}
    return validate_config(entry, ModelEntry, "model")
