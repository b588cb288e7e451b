"""Runs trials of the suite under any set of fixes. Each set has a run folder of its own."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.slots import GridSubset
from attnprobe_harness.fixes.entry import FixEntry
from attnprobe_harness.fixes.search.aims import place_of, with_places
from attnprobe_harness.fixes.search.stages import Stage, fixes_together, setups
from attnprobe_harness.hashing import digest
from attnprobe_harness.runs.case_selection import GridSelector
from attnprobe_harness.runs.executor import Executor
from attnprobe_harness.runs.judging import JudgePlanner
from attnprobe_harness.runs.plan import Plan
from attnprobe_harness.runs.sweep import SweepPlanner
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.store.folder import DATABASE, RunFolder, open_run
from attnprobe_harness.store.tables import RunTables, read_tables
from attnprobe_harness.store.trials import holds_model
from attnprobe_harness.trials.case import Case
from attnprobe_harness.trials.cell import Cell


class Want(NamedTuple):
    """The trials of one context, by the places of `place_of`."""

    rule_id: str
    arm: str
    cell: Cell
    repeat: int


@dataclass(slots=True)
class _Variant:
    run: RunFolder
    asked: set[Want] = field(default_factory=set)
    tables: RunTables | None = None
    trials: pd.DataFrame | None = None


class Bench:
    def __init__(
        self,
        folder: Path,
        source: RunFolder,
        suite: Suite,
        target: Target,
        judge: Target | None,
        executor: Executor,
        stack: ExitStack,
    ) -> None:
        """`source` is the run being fixed, whose replies are reused. `stack` closes the folders."""
        self._folder, self._suite, self.target, self._judge = folder, suite, target, judge
        self._executor, self._stack = executor, stack
        self._model, swept = (target.entry.backend, target.entry.model), source.description().entry
        self._sources = [source] if (swept.backend, swept.model) == self._model else []
        self.setups = setups(suite, target)
        self._variants: dict[str, _Variant] = {}
        # An earlier call may have had other winners, and so have the same prompts under other fixes.
        for earlier in sorted(folder.glob(f"runs/*-*/{DATABASE}")):
            run = stack.enter_context(open_run(earlier.parent, create=True))
            if holds_model(run, self._model):
                self._variants[f"runs/{earlier.parent.name}"] = _Variant(run)

    def plan(
        self, fixes: Sequence[FixEntry], repeats: Collection[tuple[str, int]], stage: Stage = "choose"
    ) -> Plan:
        setup = self.setups[stage]
        fixes = fixes_together(self._suite, fixes) if stage == "together" else fixes
        suite = setup.suite.model_copy(update={"fixes": tuple(fixes)})
        return Plan(suite, setup.target, skip_unfit=True, slots=GridSubset(only=repeats), sampled=True)

    def ask(self, stage: Stage, fixes: Sequence[FixEntry], wanted: set[Want]) -> pd.DataFrame:
        """Those trials, as `with_places` gives them."""
        variant = self._variant(stage, fixes)
        if variant.trials is None or not wanted <= variant.asked:
            self._run(variant, stage, fixes, variant.asked | wanted)
        trials = self.all_trials(stage, fixes)
        places = zip(trials["rule_id"], trials["arm"], trials["cell"], trials["repeat"], strict=True)
        return trials.loc[[place in wanted for place in places]]

    def all_trials(self, stage: Stage, fixes: Sequence[FixEntry]) -> pd.DataFrame:
        trials = self._variant(stage, fixes).trials
        assert trials is not None
        return trials

    def tables(self, stage: Stage, fixes: Sequence[FixEntry]) -> RunTables:
        tables = self._variant(stage, fixes).tables
        assert tables is not None
        return tables

    def longest_replies(self, fixes: Sequence[FixEntry]) -> RunTables:
        """Return the trials of the proof, or those that were asked again because their replies were cut off."""
        return self._asked("longer", fixes) or self.tables("prove", fixes)

    def name(self, stage: Stage, fixes: Sequence[FixEntry]) -> str:
        """Of its folder."""
        return f"runs/{stage}-{digest(self._model, [fix.as_data() for fix in fixes])[:10]}"

    def failed_requests(self, *fixes: Sequence[FixEntry]) -> int:
        """Return how many requests failed under those sets of fixes, or else under any."""
        names = {self.name(stage, own) for stage in self.setups for own in fixes} or self._variants.keys()
        tables = (one.trials for name, one in self._variants.items() if name in names)
        return sum(
            int(((own["status"] == "error") | (own["judge_status"] == "error")).sum())
            for own in tables
            if own is not None
        )

    def _asked(self, stage: Stage, fixes: Sequence[FixEntry]) -> RunTables | None:
        variant = self._variants.get(self.name(stage, fixes))
        return variant.tables if variant else None

    def _variant(self, stage: Stage, fixes: Sequence[FixEntry]) -> _Variant:
        if (name := self.name(stage, fixes)) not in self._variants:
            self._variants[name] = _Variant(
                self._stack.enter_context(open_run(self._folder / name, create=True))
            )
        return self._variants[name]

    def _run(self, variant: _Variant, stage: Stage, fixes: Sequence[FixEntry], wanted: set[Want]) -> None:
        plan = self.plan(fixes, {(want.rule_id, want.repeat) for want in wanted}, stage)
        cases = [case for case in plan.cases if self._want_of(case, stage) in wanted]
        scorer = Scorer(plan.suite)
        # Two sets of fixes often give the same prompt, and then one reply serves both.
        others = (one.run for name, one in self._variants.items() if stage in name and one is not variant)
        run = replace(variant.run, bases=(*self._sources, *others))
        self._executor.run(SweepPlanner(plan, scorer, run, selector=GridSelector(cases)))
        if self._judge and stage not in ("ordinary", "longer"):
            self._executor.run(JudgePlanner(run, scorer, self._judge))
        variant.asked, variant.tables = wanted, (tables := read_tables(run))
        trials = with_places(tables.trials)
        variant.trials = trials.assign(cell=trials["cell"].map(self.setups[stage].original_cell))

    def _want_of(self, case: Case, stage: Stage) -> Want:
        arm, cell = place_of(case.arm, case.context.cell)
        return Want(case.context.rule.id, arm, self.setups[stage].original_cell(cell), case.context.repeat)
