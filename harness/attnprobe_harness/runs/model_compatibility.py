"""Decides whether a model can stand in for the one that wrote a run's replies."""

import json
from collections.abc import Iterator

from attnprobe_harness.backends.protocol import Target, Weights
from attnprobe_harness.errors import InputError
from attnprobe_harness.store.meta import ModelMeta, RerunMeta
from attnprobe_harness.store.replies import now


def require_known_tokens(meta: ModelMeta) -> None:
    if not meta.template_counted and not meta.entry.logged:
        raise InputError(
            f"This run was counted in {meta.tokenizer}, so the token ids that its model read are not known. "
            "Sweep with the model's own tokenizer: in its entry."
        )


def describe_rerun(meta: ModelMeta, target: Target) -> RerunMeta:
    provenance = dict(target.provenance)
    return RerunMeta(
        described=now(), model_version=target.version, provenance=provenance, cautions=cautions(meta, target)
    )


def cautions(meta: ModelMeta, target: Target) -> list[str]:
    """Refuses a difference that makes the attention another model's, and returns those that may shift it."""
    if meta.entry.logged:  # nothing is known of the model that wrote the logs
        return []
    if meta.vocabulary != target.tokenizer.vocabulary:
        raise InputError(
            f"The tokenizer of {target.name} is not the run's ({meta.tokenizer}), so its token ids would "
            "spell other text. Name the run's own model."
        )
    swept, ours = meta.weights, target.weights
    if swept is None or ours is None:
        return [
            f"A server does not show its weights, adapter, RoPE or quantisation: {target.version} is taken on trust."
        ]
    for name, theirs, own in (
        ("shape", swept["shape"], ours["shape"]),
        ("adapter", swept["adapter"], ours["adapter"]),
        ("RoPE setting", swept["rope"], ours["rope"]),
    ):
        if theirs != own:
            raise InputError(
                f"The {name} of {target.name} ({_shown(own)}) is not the run's ({_shown(theirs)}), so its "
                "attention would not be that behind the replies. Give its entry the sweep's model, adapter and rope."
            )
    return list(_lesser_differences(meta, target, swept, ours))


def _lesser_differences(meta: ModelMeta, target: Target, swept: Weights, ours: Weights) -> Iterator[str]:
    if swept["quantisation"] != ours["quantisation"]:
        theirs, own = _shown(swept["quantisation"]), _shown(ours["quantisation"])
        yield f"The quantisation differs: {theirs} in the sweep, {own} in the rerun."
    if swept["revision"] != ours["revision"]:
        yield f"The weights may differ: {meta.model_version} in the sweep, {target.version} in the rerun."
    if target.hooks:
        yield f"The model has {target.hooks}, which is taken to do what it did in the sweep."
    if meta.provenance["dtype"] != target.provenance["dtype"]:
        yield f"The sweep ran in {meta.provenance['dtype']} and the rerun in {target.provenance['dtype']}."
    if meta.entry.load.get("hf_overrides"):
        yield "The sweep's hf_overrides are not applied in the rerun."
    if target.rope_depends_on_length and not meta.entry.can("measure"):
        yield "vLLM fixes this kind of RoPE by the window, and transformers by each prompt's length."


def _shown(value: object) -> str:
    return json.dumps(value) if value else "none"
