"""The planner of `probe`: it teacher-forces a run's stored replies, and stores the attention behind them."""

from collections.abc import Generator, Iterator
from operator import attrgetter

from attnprobe_harness.backends.protocol import Reply, Request, Target
from attnprobe_harness.errors import InputError
from attnprobe_harness.runs.executor import Batch, TeacherForcedBatch
from attnprobe_harness.runs.logged_requests import LoggedRequests
from attnprobe_harness.runs.model_compatibility import describe_rerun
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.meta import ProbeMeta, RunMeta
from attnprobe_harness.store.probes import add_measures, add_probe, drawn_slots, followable, probed
from attnprobe_harness.store.replies import StoredReply
from attnprobe_harness.store.requests import longest_prompt, requests_to_follow
from attnprobe_harness.store.shards import WHOLE, Shard
from attnprobe_harness.trials.probe_sample import StoredCase

SHORT_PROMPT_TOKENS = 100  # This stands in for the length of a trial with no filler, or at a turn.


class ProbePlanner:
    """Reads trials from `source` and writes to `run`. The two differ only for a shard of a joined run."""

    def __init__(
        self, source: RunFolder, run: RunFolder, target: Target, size: int | None, shard: Shard = WHOLE
    ) -> None:
        """`size` is the number of trials to probe, or None for all."""
        self._source = source
        self._run = run
        self._target = target
        self._size = size
        self._shard = shard

    def batches(self, progress: Progress) -> Generator[Batch]:
        run, target, recipe = self._run, self._target, self._target.fingerprint
        meta = self._source.description()
        description = ProbeMeta(**describe_rerun(meta, target), recipe=recipe, sample=self._size)
        if meta.entry.logged and meta.probe and meta.probe["recipe"] == recipe:
            description["cautions"] = meta.probe["cautions"]  # They name the replies that it skipped before.
        sampled, done = self._sampled_replies(meta), probed(run, recipe)
        pending = {
            reply: slot for reply, slot in sampled.items() if (reply.measurement_id, reply.hash) not in done
        }
        self._make_room(meta, longest_prompt(self._source, pending))
        if not meta.probe:  # The run then shows what is pending, even if the model never loads.
            with run.transaction():
                run.set_meta(probe=description)
        progress.begin("probed", len(sampled) - len(pending), len(pending), sum(map(_work, pending.values())))
        by_id = {reply.measurement_id: reply for reply in pending}

        def record(forced: Reply) -> None:
            reply = by_id[forced.request.id]
            with run.transaction():
                # Attention that the sweep recorded itself stands, so that a cell never mixes two engines.
                add_probe(run, recipe, reply, forced, with_attention=not meta.entry.can("measure"))
                run.set_meta(probe=description)  # An earlier probe stands until this one has a result.
            progress.advance(_work(pending[reply]))

        logged = LoggedRequests(self._source, pending, target)
        requests: Iterator[Request] = (
            iter(logged) if meta.entry.logged else requests_to_follow(self._source, pending, target.tokenizer)
        )
        yield TeacherForcedBatch(target, requests, record)

        with run.transaction():
            for reply, cause in logged.skipped:
                add_measures(run, recipe, reply, {})
                if cause not in description["cautions"]:
                    description["cautions"].append(cause)
            run.set_meta(probe=description)

    def _sampled_replies(self, meta: RunMeta) -> dict[StoredReply, StoredCase]:
        """Return this shard's share of the replies to probe, each with a case that it answers."""
        replies = followable(self._source)
        if not meta.shard and not replies:
            raise InputError(
                f"{self._source.path} has no trial to probe: none has a reply, or the server counted other tokens "
                "than the entry's tokenizer."
            )
        slots = drawn_slots(self._source, self._size, replies)
        sampled: dict[StoredReply, StoredCase] = {}
        for slot in self._shard.share(slots, attrgetter("prefix_group"), _work):
            if slot.case_id in replies:
                sampled.setdefault(replies[slot.case_id], slot)
        return sampled

    def _make_room(self, meta: RunMeta, longest: int) -> None:
        """Refuse a prompt of `longest` tokens if it cannot fit, and otherwise tell the model's loader of it."""
        target = self._target
        if longest > target.window:
            raise InputError(
                f"The run has prompts of {longest:,} tokens, past the window of {target.name} ({target.window:,})."
            )
        if not meta.lengths and longest:
            target.reserve_context(longest + meta.max_tokens)


def _work(slot: StoredCase) -> int:
    """Return roughly how many tokens it takes to probe the case."""
    return slot.cell.length or SHORT_PROMPT_TOKENS
