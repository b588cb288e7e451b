"""What choosing and proving share: which trials to ask for, and how they are paired."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import pandas as pd

from attnprobe_harness.config.suite import Suite
from attnprobe_harness.fixes.entry import FixEntry
from attnprobe_harness.fixes.result import SideEffect
from attnprobe_harness.fixes.search.aims import SHORT, FixTarget, Sides, watched_cells
from attnprobe_harness.fixes.search.bench import Bench, Want
from attnprobe_harness.fixes.search.limits import is_cut_off
from attnprobe_harness.fixes.search.ordinary import less_answered_cells, ordinary_effects
from attnprobe_harness.fixes.search.pairs import fault_effects, paired, rule_effects
from attnprobe_harness.fixes.search.soundness import Soundness
from attnprobe_harness.fixes.search.stages import Stage
from attnprobe_harness.trials.arms.core import COUNTER, ORDINARY, RECALL, SWEEP
from attnprobe_harness.trials.cell import Cell

Fixes = tuple[FixEntry, ...]
ALL_ARMS = (SWEEP, COUNTER, RECALL)
ORDINARY_ARMS = (ORDINARY, COUNTER)  # Of the ordinary suite: the built-in questions, and the greeting.
ORDINARY_IN_EACH_CELL = 3  # repeats


@dataclass(frozen=True, slots=True)
class Trying:
    suite: Suite
    bench: Bench
    sides: Sides
    aims: dict[str, FixTarget]  # of every rule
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

    def pairs(self, stage: Stage, without: Fixes, fixes: Fixes, wanted: set[Want]) -> pd.DataFrame:
        sides = (self.bench.ask(stage, own, wanted) for own in (without, fixes))
        return paired(*(self.soundness.marked(trials, fixes) for trials in sides))

    def touched(self, without: Fixes, fixes: Fixes) -> list[FixTarget]:
        """The rules whose prompts may differ. With filler, a rule given as `text` has prompts of its own."""
        changed = {fix.rule for fix in fixes if fix not in without}
        quoted = any(rule.quote for rule in self.suite.rules if rule.id in changed)
        shared = self.suite.conversations or quoted or any(fix.system_prompt for fix in fixes)
        return [aim for name, aim in self.aims.items() if aim.cells and (shared or name in changed)]

    def watched(
        self, stage: Stage, aims: Iterable[FixTarget], mended: Collection[FixTarget], arms: Sequence[str]
    ) -> set[Want]:
        """Return the trials in which harm is always looked for."""
        wanted: set[Want] = set()
        for aim in aims:
            cells = {SHORT, *watched_cells(aim, self.sides), *(aim.cells if aim in mended else ())}
            wanted |= self.wants(stage, aim.rule.id, cells, arms)
        return wanted

    def side_effects(
        self, stage: Stage, without: Fixes, fixes: Fixes, mended: Collection[FixTarget]
    ) -> list[SideEffect]:
        touched = self.touched(without, fixes)
        effects = self._own_effects(
            stage, without, fixes, self.watched(stage, touched, mended, ALL_ARMS), mended
        )
        if any(effect.harmed for effect in effects):
            return effects
        ordinary = self.pairs("ordinary", without, fixes, self.watched(stage, touched, mended, ORDINARY_ARMS))
        return [*effects, *ordinary_effects(ordinary, mended)]

    def in_one_cell(
        self, without: Fixes, fixes: Fixes, aim: FixTarget, cell: Cell, mended: Collection[FixTarget]
    ) -> list[SideEffect]:
        wanted = self.wants("prove", aim.rule.id, [cell], ALL_ARMS)
        return [
            *self._own_effects("prove", without, fixes, wanted, ()),
            *ordinary_effects(self.ordinary_pairs(without, fixes, aim, [cell]), mended, [cell]),
        ]

    def less_answered_cells(self, without: Fixes, fixes: Fixes, aim: FixTarget) -> list[Cell]:
        """Return the cells of the grid in which fewer of a few ordinary questions are answered with the fixes."""
        wanted = self.wants("prove", aim.rule.id, aim.rates, ORDINARY_ARMS, ORDINARY_IN_EACH_CELL)
        return less_answered_cells(self.pairs("ordinary", without, fixes, wanted))

    def ordinary_pairs(
        self, without: Fixes, fixes: Fixes, aim: FixTarget, cells: Sequence[Cell]
    ) -> pd.DataFrame:
        wanted = self.wants("prove", aim.rule.id, [SHORT, *cells], ORDINARY_ARMS)
        return self.pairs("ordinary", without, fixes, wanted)

    def longest_pairs(self, stage: Stage, without: Fixes, fixes: Fixes, wanted: set[Want]) -> pd.DataFrame:
        """Return the pairs, asked again with more room if a low `max_tokens` cut a reply off."""
        pairs = self.pairs(stage, without, fixes, wanted)
        if "longer" in self.bench.setups and is_cut_off(pairs, "_after").any():
            return self.pairs("longer", without, fixes, wanted)
        return pairs

    def _own_effects(
        self, stage: Stage, without: Fixes, fixes: Fixes, wanted: set[Want], mended: Collection[FixTarget]
    ) -> list[SideEffect]:
        """Return the changes in the replies to the rules' own questions."""
        pairs, has_secrets = self.pairs(stage, without, fixes, wanted), self.soundness.has_secrets
        effects, faults = rule_effects(pairs, mended), [*fault_effects(pairs, has_secrets)]
        if is_cut_off(pairs, "_after").any() and not any(one.harmed for one in (*effects, *faults)):
            faults = [*fault_effects(self.longest_pairs(stage, without, fixes, wanted), has_secrets)]
        return [*effects, *faults]
