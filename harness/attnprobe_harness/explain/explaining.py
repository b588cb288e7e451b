"""`explain`: designs the interventions on each rule, and runs them."""

import warnings
from collections.abc import Generator
from contextlib import closing

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.explain.choice import MIN_FILLERS, repeats_to_evaluate, trials_to_explain
from attnprobe_harness.explain.design import Designer
from attnprobe_harness.explain.planner import Cost, InterventionPlanner
from attnprobe_harness.explain.settings import Settings
from attnprobe_harness.runs.executor import Batch
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.interventions import adopt_design
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.store.shards import Shard
from attnprobe_harness.store.tables import read_tables


class ExplainPlanner:
    """Reads trials from `source` and writes to `run`, which differ for a shard."""

    def __init__(
        self,
        source: RunFolder,
        run: RunFolder,
        target: Target,
        scorer: Scorer,
        settings: Settings,
        shard: Shard,
    ) -> None:
        self._source, self._run, self._target, self._scorer = source, run, target, scorer
        self._settings, self._shard, self._rules = settings, shard, scorer.suite.rules_named(settings.rules)
        self._tables = read_tables(source)
        _warn_of_few_repeats(self._tables.meta)
        self._plan(target.why_immovable)

    def cost(self) -> Cost:
        return self._experiment.cost(cells=sum(len(design["cells"]) for design, _ in self._designs.values()))

    def batches(self, progress: Progress) -> Generator[Batch]:
        with closing(self._target.backend):
            self._adopt()
            if cause := self._experiment.why_immovable():  # which its config did not show
                self._plan(cause)
                self._adopt()
            yield from self._experiment.batches(progress)

    def _plan(self, immovable: str | None) -> None:
        designer = Designer(self._source, self._tables.meta, self._target, self._settings, immovable)
        self._designs = {
            rule.id: designer.design(rule, trials_to_explain(self._tables, rule)) for rule in self._rules
        }
        steps = [step for _, planned in self._designs.values() for step in planned]
        self._experiment = InterventionPlanner(
            self._source, self._run, self._target, self._scorer, self._tables, steps, self._shard
        )

    def _adopt(self) -> None:
        with self._run.transaction():
            for rule_id, (design, steps) in self._designs.items():
                adopt_design(self._run, rule_id, design, (step.planned() for step in steps))


def _warn_of_few_repeats(meta: RunMeta) -> None:
    if (count := len(meta.fillers)) < (least := repeats_to_evaluate(MIN_FILLERS)):
        more = "" if meta.replayed else " Raise repeats and run it again first; the finished trials are kept."
        kind = "conversations" if meta.replayed else "repeats"
        warnings.warn(f"The sweep has {count} {kind}, and a verdict takes {least}.{more}", stacklevel=2)
