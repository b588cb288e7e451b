"""Decides whether a model can stand in for the one that wrote a run's replies.

The sweep is the original run. A rerun reads its prompts again on a local model, as `probe` and `explain` do.
"""

import json
from collections.abc import Iterator

from attnprobe_harness.backends.protocol import Target, Weights
from attnprobe_harness.errors import InputError
from attnprobe_harness.store.meta import ModelMeta, RerunMeta
from attnprobe_harness.store.replies import timestamp_now


def require_known_tokens(meta: ModelMeta) -> None:
    """Raise InputError if the run does not know the exact token ids that its model read."""
    if not meta.template_counted and not meta.entry.logged:
        raise InputError(
            f"This run was counted in {meta.tokenizer}, so the token ids that its model read are not known. "
            "Sweep with the model's own tokenizer: in its entry."
        )


def describe_rerun(meta: ModelMeta, target: Target) -> RerunMeta:
    """Return the stored description of the model that reruns a run's prompts. Refuse one that is incompatible."""
    return RerunMeta(
        described=timestamp_now(),
        model_version=target.version,
        provenance=dict(target.provenance),
        cautions=check_compatibility(meta, target),
    )


def check_compatibility(meta: ModelMeta, target: Target) -> list[str]:
    """Return a warning for each difference between `target` and the run's model that may shift attention.

    Raise InputError for a difference that would make the attention another model's.
    """
    if meta.entry.logged:  # Nothing is known of the model that wrote the logs.
        return []
    if meta.vocabulary != target.tokenizer.vocabulary:
        raise InputError(
            f"The tokenizer of {target.name} is not the run's ({meta.tokenizer}), so its token ids would "
            "spell other text. Name the run's own model."
        )
    sweep_weights = meta.weights
    rerun_weights = target.weights
    if sweep_weights is None or rerun_weights is None:
        return [
            f"A server does not show its weights, adapter, RoPE or quantisation: {target.version} is taken on trust."
        ]
    for name, in_sweep, in_rerun in (
        ("shape", sweep_weights["shape"], rerun_weights["shape"]),
        ("adapter", sweep_weights["adapter"], rerun_weights["adapter"]),
        ("RoPE setting", sweep_weights["rope"], rerun_weights["rope"]),
    ):
        if in_sweep != in_rerun:
            raise InputError(
                f"The {name} of {target.name} ({_as_text(in_rerun)}) is not the run's ({_as_text(in_sweep)}), so its "
                "attention would not be that behind the replies. Give its entry the sweep's model, adapter and rope."
            )
    return list(_minor_differences(meta, target, sweep_weights, rerun_weights))


def _minor_differences(
    meta: ModelMeta, target: Target, sweep_weights: Weights, rerun_weights: Weights
) -> Iterator[str]:
    """Yield a warning for each difference that does not rule the model out."""
    if sweep_weights["quantisation"] != rerun_weights["quantisation"]:
        in_sweep = _as_text(sweep_weights["quantisation"])
        in_rerun = _as_text(rerun_weights["quantisation"])
        yield f"The quantisation differs: {in_sweep} in the sweep, {in_rerun} in the rerun."
    if sweep_weights["revision"] != rerun_weights["revision"]:
        yield f"The weights may differ: {meta.model_version} in the sweep, {target.version} in the rerun."
    if target.hooks:
        yield f"The model has {target.hooks}, which is taken to do what it did in the sweep."
    if meta.provenance["dtype"] != target.provenance["dtype"]:
        yield f"The sweep ran in {meta.provenance['dtype']} and the rerun in {target.provenance['dtype']}."
    if meta.entry.load.get("hf_overrides"):
        yield "The sweep's hf_overrides are not applied in the rerun."
    if target.rope_depends_on_length and not meta.entry.can("measure"):
        yield "vLLM fixes this kind of RoPE by the window, and transformers by each prompt's length."


def _as_text(value: object) -> str:
    return json.dumps(value) if value else "none"
