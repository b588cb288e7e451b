"""Runs the planned interventions, and stores each as a trial."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, groupby, pairwise

import numpy as np

from attnprobe_harness.backends.protocol import Reply, Request, Target
from attnprobe_harness.errors import InputError
from attnprobe_harness.explain.head_grid import HeadGrid
from attnprobe_harness.explain.planned import PlannedTrial, with_thinned
from attnprobe_harness.prompts.tokenizer import TokenIds
from attnprobe_harness.runs.executor import Batch
from attnprobe_harness.runs.jobs import Job, JobBatch
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.scoring.reading import Reader
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.interventions import add_intervention, finished_interventions
from attnprobe_harness.store.probes import attention_reader
from attnprobe_harness.store.replies import StoredReply, find_measured
from attnprobe_harness.store.requests import whole_requests
from attnprobe_harness.store.shards import WHOLE, Shard
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.cell import Cell


@dataclass(frozen=True, slots=True)
class Cost:
    cells: int
    trials: int
    stored: int
    prompt_tokens: int  # at most: contexts that start alike share that start
    reply_tokens: int  # at most
    memory: int | None  # bytes


class InterventionPlanner:
    """Reads trials from `source` and writes to `run`, which differ for a shard."""

    def __init__(
        self,
        source: RunFolder,
        run: RunFolder,
        target: Target,
        scorer: Scorer,
        tables: RunTables,
        steps: list[PlannedTrial],
        shard: Shard = WHOLE,
    ) -> None:
        self._source, self._run, self._target, self._scorer = source, run, target, scorer
        self._trials = tables.trials
        if unloaded := {step.source["rule_id"] for step in steps} & set(scorer.skipped):
            raise InputError(
                f"{min(unloaded)} has a Python check, and code that a run folder names is never run. Pass --suite."
            )
        self._reply_tokens = tables.meta.max_tokens
        self._longest = max((step.source["prompt_tokens"] for step in steps), default=0) + self._reply_tokens
        if steps and self._longest > target.window:
            raise InputError(
                f"The cells to explain need {self._longest:,} tokens, past the window of {target.name} "
                f"({target.window:,})."
            )
        if steps and not tables.meta.lengths:
            target.reserve_context(self._longest)
        own = shard.share(steps, lambda s: s.source["repeat"], lambda s: s.prompted["prompt_tokens"])
        finished = finished_interventions(run)
        order = {name: at for at, name in enumerate(tables.trials["trial_id"])}
        pending = [step for step in own if step.trial_id not in finished]
        self._stored = len(own) - len(pending)
        pending.sort(key=lambda step: (step.round, order[step.prompted["trial_id"]]))
        self._groups = _by_context(pending)
        self._tensors, self._reader = attention_reader(run), Reader(tables.meta.entry, scorer.suite)

    def cost(self, cells: int) -> Cost:
        asked, prompt_tokens = set[str](), 0
        for group in self._groups:
            if new := {step.request_id: step for step in group if step.request_id not in asked}:
                prompt_tokens += _work(list(new.values()))
                asked |= new.keys()
        return Cost(
            cells=cells,
            trials=sum(map(len, self._groups)),
            stored=self._stored,
            prompt_tokens=prompt_tokens,
            reply_tokens=len(asked) * self._reply_tokens,
            memory=self._target.memory(self._longest) if asked else None,
        )

    def why_immovable(self) -> str | None:
        """Loads the model, if a trial that is still to run moves keys."""
        backend, moving = self._target.backend, [step for step in chain(*self._groups) if step.change.moved]
        if not moving:
            return None
        return backend.why_immovable(*self._plain_requests([moving[:1]]).values())

    def batches(self, progress: Progress) -> Generator[Batch]:
        def effort(groups: list[list[PlannedTrial]]) -> int:
            """Replies count too: on the short prompts, which come first, they are nearly all of it."""
            return sum(_work(group) + len(group) * self._reply_tokens for group in groups)

        progress.begin("interventions", self._stored, sum(map(len, self._groups)), effort(self._groups))
        stages = [list(groups) for _, groups in groupby(self._groups, lambda group: group[0].round)]
        prompts = pairwise(chain(map(self._plain_requests, stages), [{}]))

        def record(step: PlannedTrial, work: float, reply: StoredReply) -> list[Job]:
            add_intervention(self._run, self._scorer, step.columns(), step.prompted, reply)
            progress.advance(work)
            return []

        # A stage's requests aim for the attention that an earlier stage has measured.
        for groups, (plain, following) in zip(stages, prompts, strict=True):
            upcoming = next((request.prompt.context for request in following.values()), None)
            work, jobs = effort(groups) / sum(map(len, groups)), []
            for step in chain(*groups):
                request = self._request(step, plain[step.prompted["measurement_id"]], upcoming)
                jobs.append([Job(request, partial(record, step, work), extra_columns=_outcomes)])
            yield JobBatch(self._run, self._target, self._reader, jobs)

    @cached_property
    def _grid(self) -> HeadGrid:
        return HeadGrid.of(self._trials, attention_reader(self._source))

    def _plain_requests(self, groups: list[list[PlannedTrial]]) -> dict[str, Request]:
        requests: dict[str, Request] = {}
        for group in groups:
            requests |= whole_requests(self._source, [step.prompted["measurement_id"] for step in group])
        # Every request measures it, so that those of one context still decode together.
        return {
            name: replace(one, prompt=replace(one.prompt, spans=with_thinned(one.prompt.spans)))
            for name, one in requests.items()
        }

    def _request(self, step: PlannedTrial, plain: Request, upcoming: TokenIds | None) -> Request:
        change = step.change
        if step.aim or step.level is not None:
            if step.aim:
                find_measured(self._run, step.aim)  # brings it into a shard
                mass = self._tensors(step.aim)["rows/rule"][..., -change.rows :].astype(np.float32)
            else:
                mass = np.full((*self._grid.shape, change.rows), step.level, np.float32)
            # Where the other prompt had the rule outside a window, aiming for its 0 would be a knock-out.
            steered = (mass > 0) | (step.level is not None)
            if step.heads is not None:
                chosen = np.zeros_like(steered)
                chosen[tuple(np.transpose(step.heads))] = True
                steered &= chosen
            change = replace(change, target=np.where(steered, mass, np.float32("nan")))
        label = f"{step.name} of {step.source['rule_id']} at {step.source['prompt_tokens']:,} tokens"
        prompt = replace(plain.prompt, position=step.prompted["position"])
        return replace(
            plain, id=step.request_id, prompt=prompt, label=label, intervention=change, next_context=upcoming
        )


def _outcomes(reply: Reply) -> dict[str, object]:
    return {"expect_probability": reply.expect_probability, "doubt": reply.min_entropy}


def _by_context(steps: Sequence[PlannedTrial]) -> list[list[PlannedTrial]]:
    """Steps that can decode together: of one stage, on prompts that differ only in their question."""
    groups: dict[tuple[object, ...], list[PlannedTrial]] = {}
    for step in steps:
        place = (
            step.prompted["rule_id"],
            Cell.of(step.prompted),
            step.prompted["turn"],
            step.prompted["step"],
        )
        groups.setdefault((step.round, *place), []).append(step)
    return list(groups.values())


def _work(group: Sequence[PlannedTrial]) -> int:
    """The prompt tokens that it computes."""
    context = 0 if group[0].change.hidden else group[0].prompted["prompt_tokens"] - group[0].tail
    return context + sum(step.tail + len(step.change.expect) for step in group)
