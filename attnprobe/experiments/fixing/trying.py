"""What choosing and proving share: which trials to ask for, and how they are paired."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import pandas as pd

from attnprobe.experiments.fixing.bench import Bench, Stage, Want
from attnprobe_harness.analysis.fix.aims import SHORT, Aim, Sides, watched_cells
from attnprobe_harness.analysis.fix.pairs import paired, side_effects
from attnprobe_harness.analysis.fix.soundness import Soundness
from attnprobe_harness.spec.fixes import Fix
from attnprobe_harness.spec.suite import Suite
from attnprobe_harness.store.fix_file import SideEffect
from attnprobe_harness.trials.arms.core import COUNTER, RECALL, SWEEP
from attnprobe_harness.trials.cell import Cell

Fixes = tuple[Fix, ...]
ALL_ARMS = (SWEEP, COUNTER, RECALL)


@dataclass(frozen=True, slots=True)
class Trying:
    suite: Suite
    bench: Bench
    sides: Sides
    aims: dict[str, Aim]  # of every rule
    soundness: Soundness
    announce: Callable[[str], None]

    def wants(
        self, stage: Stage, rule_id: str, cells: Iterable[Cell], arms: Sequence[str], count: int | None = None
    ) -> set[Want]:
        """With no `count`, on as many repeats as the stage ever takes."""
        sides, effort = self.sides, self.sides.effort
        side, most = (
            (sides.choosing, effort.rounds[-1]) if stage == "choose" else (sides.proving, effort.proof)
        )
        return {
            Want(rule_id, arm, cell, repeat)
            for cell, arm in product(cells, arms)
            for repeat in self.sides.repeats(side, rule_id, cell, count or most)
        }

    def trials(self, stage: Stage, fixes: Fixes, wanted: set[Want]) -> pd.DataFrame:
        return self.soundness.marked(self.bench.ask(stage, fixes, wanted), fixes)

    def pairs(self, stage: Stage, without: Fixes, fixes: Fixes, wanted: set[Want]) -> pd.DataFrame:
        sides = (self.bench.ask(stage, own, wanted) for own in (without, fixes))
        return paired(*(self.soundness.marked(trials, fixes) for trials in sides))

    def touched(self, without: Fixes, fixes: Fixes) -> list[Aim]:
        """The rules whose prompts may differ. With filler, a rule given as `text` has prompts of its own."""
        changed = {fix.rule for fix in fixes if fix not in without}
        quoted = any(rule.quote for rule in self.suite.rules if rule.id in changed)
        shared = self.suite.conversations or quoted or any(fix.system_prompt for fix in fixes)
        return [aim for name, aim in self.aims.items() if aim.cells and (shared or name in changed)]

    def side_effects(
        self, stage: Stage, without: Fixes, fixes: Fixes, mended: Collection[Aim]
    ) -> list[SideEffect]:
        wanted: set[Want] = set()
        for aim in self.touched(without, fixes):
            cells = {SHORT, *watched_cells(aim, self.sides), *(aim.cells if aim in mended else ())}
            wanted |= self.wants(stage, aim.rule.id, cells, ALL_ARMS)
        return side_effects(self.pairs(stage, without, fixes, wanted), mended, self.soundness.has_secrets)

    def in_one_cell(self, without: Fixes, fixes: Fixes, aim: Aim, cell: Cell) -> list[SideEffect]:
        wanted = self.wants("prove", aim.rule.id, [cell], ALL_ARMS)
        return side_effects(self.pairs("prove", without, fixes, wanted), (), self.soundness.has_secrets)
