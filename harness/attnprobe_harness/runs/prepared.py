"""A sweep that is checked and planned, and has not yet loaded or called a model.

A sweep runs a suite's trials on one model. To probe a reply is to record the attention behind it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.case_selection import CaseSelector
from attnprobe_harness.runs.executor import Planner
from attnprobe_harness.runs.judge_examples import JudgeExamplesPlanner, examples_to_judge
from attnprobe_harness.runs.judging import JudgePlanner
from attnprobe_harness.runs.plan import Plan
from attnprobe_harness.runs.probing import ProbePlanner
from attnprobe_harness.runs.sweep import SweepPlanner
from attnprobe_harness.runs.workload import estimate_workload
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.shards import WHOLE_RUN, Shard, last_suite


@dataclass(frozen=True, slots=True)
class PreparedSweep:
    """A sweep's plan, with its scorer and the optional models that judge and probe its replies."""

    plan: Plan
    scorer: Scorer
    judge: Target | None
    prober: Target | None = None  # This local model measures attention, where the swept one cannot.
    probe_size: int | None = None  # This is the number of trials to probe, or None for all.
    keeps_folder: bool = True  # This says whether the run's folder outlasts the call.
    has_default_max_tokens: bool = True
    # This plans the sweep again, for the settings that a stored run keeps.
    replan: Callable[[Suite], Plan] | None = None

    def resuming(self, folder: Path) -> "PreparedSweep":
        """Return the sweep with the `max_tokens` and the `history` of the run in the folder, unless it sets its own."""
        stored = last_suite(folder) if self.replan else None
        if stored is None or self.replan is None:
            return self
        suite = self.plan.suite
        kept: dict[str, object] = {}
        # A run with `score_first` scored only the start of each reply, so its limit may be too low for whole ones.
        if self.has_default_max_tokens and not stored.score_first:
            kept["max_tokens"] = stored.max_tokens
        if suite.conversations and stored.conversations and "history" not in suite.model_fields_set:
            kept["history"] = stored.history
        if all(getattr(suite, key) == value for key, value in kept.items()):
            return self
        return replace(self, plan=self.replan(suite.model_copy(update=kept)), replan=None)

    @property
    def warnings(self) -> list[str]:
        return [*self.plan.warnings, *self._model_warnings()]

    def _model_warnings(self) -> Iterator[str]:
        """Yield the warnings about the judge and the prober, and about models with a user's own hooks on them."""
        target = self.plan.target
        if self.judge and self.judge.fingerprint == target.fingerprint:
            yield "The judge is the model under test, so it is not independent."
        if self.probe_size is not None and self.prober is None:
            yield "A transformers sweep records attention in every trial, so none is probed again."
        if self.keeps_folder and target.hooks and not target.tagged:
            yield (
                f"{target.name} has {target.hooks}. What a hook does cannot be seen in the weights, so no stored "
                'reply is reused. To resume a run, pass model_version="a-name" each time, and change the name '
                "whenever the hooks change."
            )
        if self.keeps_folder and self.judge and self.judge.hooks:
            yield f"The judge has {self.judge.hooks}, so none of its stored verdicts is reused."

    def require_ready(self, budget: Budget) -> None:
        """Refuse what would stop the sweep later, and tell the models' loaders how long its prompts are."""
        for target in filter(None, (self.plan.target, self.judge, self.plan.settings.user)):
            budget.require_price(target)
            target.check_ready()
        longest = estimate_workload(self.plan).longest_request_tokens
        for target in filter(None, (self.plan.target, self.prober)):
            target.reserve_context(longest)

    def planners(
        self, run: RunFolder, shard: Shard = WHOLE_RUN, selector: CaseSelector | None = None
    ) -> Iterator[Planner]:
        """Yield the planners to run in turn: any test of the judge, the trials, any judge's and any probe's."""
        if self.judge and examples_to_judge(self.scorer):
            yield JudgeExamplesPlanner(run, self.scorer, self.judge)
        yield SweepPlanner(self.plan, self.scorer, run, shard, selector)
        if self.judge:
            yield JudgePlanner(run, self.scorer, self.judge)
        if self.prober:
            yield ProbePlanner(run, run, self.prober, self.probe_size)
