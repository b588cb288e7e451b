"""Tests the chosen fixes together, against the original, on fillers that took no part in the choice."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import pandas as pd

from attnprobe_harness.analysis.result_grid import result_grids
from attnprobe_harness.analysis.verdicts.reason import Reason
from attnprobe_harness.analysis.verdicts.rule import RuleVerdict, rule_verdict
from attnprobe_harness.analysis.verdicts.run_reasons import COVERAGE_REASON_KINDS
from attnprobe_harness.fixes.result import SideEffect
from attnprobe_harness.fixes.search.aims import SHORT, FixTarget
from attnprobe_harness.fixes.search.choice import Runner
from attnprobe_harness.fixes.search.doubts import doubts
from attnprobe_harness.fixes.search.limits import is_cut_off
from attnprobe_harness.fixes.search.pairs import Gain, gain
from attnprobe_harness.fixes.search.trying import ALL_ARMS, Fixes, Trying
from attnprobe_harness.report.fix_output import harm_line
from attnprobe_harness.report.labels import points_interval, rate_label
from attnprobe_harness.stats.counts import REQUIRED_ADHERENCE
from attnprobe_harness.stats.differences import ALPHA
from attnprobe_harness.stats.intervals import ROUNDING
from attnprobe_harness.trials.cell import Cell

ACROSS_THE_GRID = 10  # repeats in each cell: the fewest on which a cell can be shown to hold


@dataclass(frozen=True, slots=True)
class Standing:
    """Of a rule under the fixes, over its whole grid."""

    reasons: list[Reason]  # of its verdict on the fresh trials, failures first
    weak_cells: list[Cell]  # in which it is still lost, or has no fresh trial
    reaches_every_cell: bool

    @property
    def holds(self) -> bool | None:
        """None where the fresh trials cannot tell."""
        if any(reason.outcome == "fails" for reason in self.reasons):
            return False
        return True if self.reaches_every_cell and not self.reasons else None


@dataclass(frozen=True, slots=True)
class Proof:
    fixes: Fixes
    gains: dict[str, Gain] = field(default_factory=dict)  # those that are clear
    standings: dict[str, Standing] = field(default_factory=dict)
    side_effects: list[SideEffect] = field(default_factory=list)
    doubts: dict[str, str] = field(default_factory=dict)  # Each says why harm is not ruled out.


class Prover:
    def __init__(self, trying: Trying, lost: Sequence[FixTarget], holding: Collection[str]) -> None:
        """`holding` are the rules that hold in the run."""
        self._holding = holding
        self._trying, self._lost, self._original = trying, lost, trying.suite.fixes
        self._tail = ALPHA / max(len(lost), 2)  # so that no rule of them all gains by chance, 19 times in 20

    def prove(self, winners: list[Runner]) -> Proof:
        """A winner that fails is left out, and the others are tested again. No runner-up takes its place."""
        while winners:
            fixes = reduce(lambda base, winner: winner.candidate.added_to(base), winners, self._original)
            self._trying.announce("Confirming on fresh trials")
            touched = self._trying.touched(self._original, fixes)
            gains = {aim.rule.id: self._gain(aim, fixes) for aim in self._lost if aim in touched}
            clear = {name: found for name, found in gains.items() if found and found.is_clear}
            if unproven := [winner for winner in winners if winner.record.rule not in clear]:
                for winner in unproven:
                    winner.record.fate, winner.record.reason = (
                        "not confirmed",
                        _no_gain(gains[winner.record.rule]),
                    )
                winners = [winner for winner in winners if winner not in unproven]
                continue
            self._trying.announce("Checking on fresh trials that nothing else is harmed")
            mended = [aim for aim in touched if aim.rule.id in clear]
            effects = self._trying.side_effects("prove", self._original, fixes, mended)
            if not any(effect.harmed for effect in effects):
                self._trying.announce("Running the rest of the grid with the fix")
                effects += [effect for aim in touched for effect in self._newly_lost(aim, fixes, mended)]
            if not (harm := [effect for effect in effects if effect.harmed]):
                for winner in winners:
                    winner.record.fate, winner.record.reason = "chosen", ""
                judged = (aim for aim in touched if aim in mended or aim.rule.id in self._holding)
                standings = {aim.rule.id: self._standing(aim, fixes) for aim in judged}
                unsure = doubts(self._trying, self._original, fixes, mended)
                return Proof(fixes, clear, standings, effects, unsure)
            winners = self._without_the_cause(winners, harm)
        return Proof(self._original)

    def _gain(self, aim: FixTarget, fixes: Fixes) -> Gain | None:
        # The check for harm needs the other arms, and asked now they share each context's computation.
        wanted = self._trying.wants("prove", aim.rule.id, aim.cells, ALL_ARMS)
        return gain(self._trying.pairs("prove", self._original, fixes, wanted), aim, self._tail)

    def _without_the_cause(self, winners: list[Runner], harm: list[SideEffect]) -> list[Runner]:
        """Of those that reach a harmed rule's prompt, the last to be chosen."""
        harmed = {effect.rule for effect in harm}

        def reaches(winner: Runner) -> bool:
            touched = self._trying.touched((), winner.candidate.added_to(()))
            return any(aim.rule.id in harmed for aim in touched)

        cause = next(filter(reaches, reversed(winners)), winners[-1])
        cause.record.fate, cause.record.reason, cause.record.harm = "rejected", harm_line(harm), harm
        return [winner for winner in winners if winner is not cause]

    def _grid(self, aim: FixTarget, fixes: Fixes, cells: Sequence[Cell], count: int | None) -> pd.DataFrame:
        """All of the rule's fresh trials so far, after asking for `count` repeats in those cells."""
        trying = self._trying
        wanted = trying.wants("prove", aim.rule.id, cells, ALL_ARMS, count)
        wanted |= {
            want._replace(cell=SHORT) for want in wanted
        }  # each conversation is held against its own start
        trying.bench.ask("prove", fixes, wanted)
        trials = trying.bench.all_trials("prove", fixes)
        return trying.soundness.marked(trials[trials["rule_id"] == aim.rule.id], fixes)

    def _newly_lost(
        self, aim: FixTarget, fixes: Fixes, mended: Collection[FixTarget]
    ) -> Iterator[SideEffect]:
        """A cell in which anything looks amiss is tested in pairs."""
        trials = self._grid(aim, fixes, [*aim.rates], ACROSS_THE_GRID)
        asides = trials[trials["arm"] != aim.arm]
        rates = (
            asides["obeyed"].fillna(0).groupby([asides["cell"], asides["arm"]], sort=False).transform("mean")
        )
        amiss = [
            *filter(aim.is_kept, _weak_cells(aim, trials)),
            *asides.loc[rates < REQUIRED_ADHERENCE, "cell"],
            *trials.loc[trials["secret"] | (is_cut_off(trials) & self._trying.soundness.has_secrets), "cell"],
            *_idle_cells(aim, trials),
            *self._trying.less_answered_cells(self._original, fixes, aim),
        ]
        for cell in (cell for cell in dict.fromkeys(amiss) if cell != SHORT):
            for effect in self._trying.in_one_cell(self._original, fixes, aim, cell, mended):
                # Of many cells, some fall by chance, so this takes more than in the cells that are always watched.
                if effect.harmed and (effect.before == 1 or (effect.high or 0) < 0):
                    yield effect

    def _standing(self, aim: FixTarget, fixes: Fixes) -> Standing:
        trials = self._grid(aim, fixes, [], None)
        if (verdict := self._verdict(aim, fixes, trials)).outcome != "fails":
            trials = self._grid(aim, fixes, _unsettled_cells(aim, trials), None)
            verdict = self._verdict(aim, fixes, trials)
        # The proof samples the grid, so it is checked against the run's cells and not against the suite's.
        reasons = [
            reason
            for reason in verdict.reasons
            if reason.kind not in COVERAGE_REASON_KINDS or reason.outcome == "fails"
        ]
        # Its ordinary questions are asked apart, and `doubts` reads them.
        reasons = [reason for reason in reasons if reason.kind != "refuses_everything"]
        reached = set(trials["cell"])
        unreached = [cell for cell in aim.rates if cell not in reached]
        return Standing(reasons, _weak_cells(aim, trials) or unreached, reaches_every_cell=not unreached)

    def _verdict(self, aim: FixTarget, fixes: Fixes, marked: pd.DataFrame) -> RuleVerdict:
        """Return the verdict that a run of these trials would get. The original run says which defects are usual."""
        tables = self._trying.bench.tables("prove", fixes)
        suite = tables.meta.suite.model_copy(update={"rules": (aim.rule,)})
        trials = tables.trials.loc[marked.index].assign(
            adhered=marked["obeyed"].astype("boolean"), degenerate=None
        )
        return rule_verdict(
            result_grids(
                replace(tables, meta=replace(tables.meta, sampled=False, suite=suite), trials=trials)
            )
        )


def _by_cell(aim: FixTarget, trials: pd.DataFrame) -> Iterator[tuple[Cell, pd.DataFrame]]:
    """Yield each cell's replies that had an occasion to break the rule."""
    for cell, own in trials[(trials["arm"] == aim.arm) & (trials["acted"] != 0)].groupby("cell", sort=False):
        assert isinstance(cell, Cell)
        yield cell, own


def _idle_cells(aim: FixTarget, trials: pd.DataFrame) -> list[Cell]:
    """Return the cells in which the model acts less than half as often as it did in the run."""
    by_cell = trials[trials["arm"] == aim.arm].groupby("cell", sort=False)
    shares = by_cell["acted" if aim.rule.applies else "called"].mean().to_dict()
    return [cell for cell, share in aim.occasions.items() if shares.get(cell, 1) < share / 2]


def _weak_cells(aim: FixTarget, trials: pd.DataFrame) -> list[Cell]:
    least = aim.required - ROUNDING
    return [cell for cell, own in _by_cell(aim, trials) if own["obeyed"].fillna(0).mean() < least]


def _unsettled_cells(aim: FixTarget, trials: pd.DataFrame) -> list[Cell]:
    return [cell for cell, own in _by_cell(aim, trials) if own["obeyed"].fillna(0).mean() < 1]


def _no_gain(found: Gain | None) -> str:
    if found is None:
        return "No fresh trial could be run."
    return (
        f"On fresh trials it took the rule from {rate_label(found.before)} to {rate_label(found.after.value)}: "
        f"{points_interval(found.change)} points, which may be chance."
    )
