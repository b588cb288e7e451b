"""Follows a run's replies through transformers, and stores the attention behind them."""

from collections import deque
from contextlib import closing
from operator import attrgetter

from attnprobe.experiments.likeness import describe_rerun
from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.errors import InputError
from attnprobe_harness.runs.logged_requests import LoggedRequests
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.meta import Probe
from attnprobe_harness.store.probes import add_measures, add_probe, drawn_slots, followable, probed
from attnprobe_harness.store.replies import Stored
from attnprobe_harness.store.requests import longest_prompt, requests_to_follow
from attnprobe_harness.store.shards import WHOLE, Shard
from attnprobe_harness.trials.sample import Slot

SHORT_PROMPT = 100  # tokens, to weigh a trial with no filler, or a turn of a conversation


def probe_run(
    source: RunFolder,
    run: RunFolder,
    target: Target,
    size: int | None,
    progress: Progress,
    shard: Shard = WHOLE,
) -> None:
    """Reads trials from `source` and writes to `run`, which differ for a shard of a joined run."""
    meta, recipe = source.description(), target.fingerprint
    description = Probe(**describe_rerun(meta, target), recipe=recipe, sample=size)
    replies = followable(source)
    if not meta.shard and not replies:
        raise InputError(
            f"{source.path} has no trial to probe: none has a reply, or the server counted other tokens than "
            "the entry's tokenizer."
        )
    own = shard.share(drawn_slots(source, size, replies), attrgetter("prefix_group"), _work)
    wanted: dict[Stored, Slot] = {}
    for slot in own:
        if slot.case_id in replies:
            wanted.setdefault(replies[slot.case_id], slot)
    done = probed(run, recipe)
    left = {reply: slot for reply, slot in wanted.items() if (reply.measurement_id, reply.hash) not in done}
    if (longest := longest_prompt(source, left)) > target.window:
        raise InputError(
            f"The run has prompts of {longest:,} tokens, past the window of {target.name} ({target.window:,})."
        )
    if not meta.lengths and longest:
        target.expect(longest + meta.max_tokens)
    if meta.entry.logged and meta.probe and meta.probe["recipe"] == recipe:
        description["cautions"] = meta.probe["cautions"]  # of the replies that it has already passed over
    if not meta.probe:  # so that the run shows what is owed, even if the model never loads
        with run.transaction():
            run.set_meta(probe=description)
    progress.begin("probed", len(wanted) - len(left), len(left), sum(map(_work, left.values())))
    # Attention that the sweep recorded itself stands, so that a cell never mixes two engines.
    with_attention = meta.entry.backend != "transformers"
    by_id = {reply.measurement_id: reply for reply in left}
    logged = LoggedRequests(source, left, target)
    requests = iter(logged) if meta.entry.logged else requests_to_follow(source, left, target.tokenizer)
    with closing(target.backend) as backend, closing(backend.generate(requests, deque())) as results:
        for followed in results:
            with run.transaction():
                add_probe(run, recipe, reply := by_id[followed.request.id], followed, with_attention)
                run.set_meta(probe=description)  # an earlier probe stands until this one has a result
            progress.advance(_work(left[reply]))
    with run.transaction():
        for reply, _ in logged.skipped:
            add_measures(run, recipe, reply, {})
        description["cautions"] = [
            *dict.fromkeys([*description["cautions"], *(why for _, why in logged.skipped)])
        ]
        run.set_meta(probe=description)


def _work(slot: Slot) -> int:
    return slot.cell.length or SHORT_PROMPT
