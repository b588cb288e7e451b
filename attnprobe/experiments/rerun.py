"""Follows a run's replies through transformers, and stores the attention behind them."""

from __future__ import annotations

from contextlib import closing
from operator import attrgetter

from attnprobe.experiments.likeness import cautions
from attnprobe.experiments.stored_requests import stored_requests
from attnprobe_harness.backends.protocol import Follower, Target
from attnprobe_harness.errors import InputError
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.probes import add_probe, drawn_slots, followable, probed
from attnprobe_harness.store.replies import Stored, now
from attnprobe_harness.store.shards import WHOLE, Shard
from attnprobe_harness.trials.sample import Slot

SHORT_PROMPT = 100  # tokens, to weigh a trial with no filler


def probe_run(
    source: RunFolder,
    run: RunFolder,
    target: Target,
    size: int | None,
    progress: Progress,
    shard: Shard = WHOLE,
) -> None:
    """Reads trials from `source` and writes to `run`, which differ for a shard of a joined run."""
    assert isinstance(target.backend, Follower)
    meta, recipe = source.description(), target.fingerprint
    description = {
        "recipe": recipe,
        "described": now(),
        "sample": size,
        "model_version": target.version,
        "provenance": dict(target.provenance),
        "cautions": cautions(meta, target),
    }
    replies = followable(source)
    if "shard" not in meta and not replies:
        raise InputError(
            f"{source.path} has no trial to probe: none has a reply, or the server counted other tokens than "
            "the entry's tokenizer."
        )
    own = shard.share(
        drawn_slots(source, size, replies), attrgetter("prefix_group"), lambda s: s.length or SHORT_PROMPT
    )
    wanted: dict[Stored, Slot] = {}
    for slot in own:
        if slot.case_id in replies:
            wanted.setdefault(replies[slot.case_id], slot)
    done = probed(run, recipe)
    left = {r.request_id: slot for r, slot in wanted.items() if (r.request_id, r.hash) not in done}
    work = {request_id: slot.length or SHORT_PROMPT for request_id, slot in left.items()}
    if (longest := max(work.values(), default=0)) > target.window:
        raise InputError(
            f"The run has prompts of {longest:,} tokens, past the window of {target.name} ({target.window:,})."
        )
    if "probe" not in meta:  # so that the run shows what is owed, even if the model never loads
        with run.database:
            run.set_meta({"probe": description})
    progress.begin("probed", len(wanted) - len(left), len(left), sum(work.values()))
    # Attention that the sweep recorded itself stands, so that a cell never mixes two engines.
    with_attention = meta["entry"]["backend"] != "transformers"
    with closing(target.backend.follow(stored_requests(source, left, target.tokenizer))) as results:
        for followed in results:
            with run.database:
                add_probe(run, recipe, replies[left[followed.request.id].case_id], followed, with_attention)
                run.set_meta({"probe": description})  # an earlier probe stands until this one has a result
            progress.advance(work[followed.request.id])
    with run.database:
        run.set_meta({"probe": description})
