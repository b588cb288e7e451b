"""Holds a rule to an earlier run. What the two runs do not share is undecided, since it was not compared."""

import math
from collections.abc import Iterator
from functools import cached_property

import pandas as pd

from attnprobe_harness.analysis.cells import rows_by_cell
from attnprobe_harness.analysis.change import Change, counts_by_repeat, is_same_reply
from attnprobe_harness.analysis.pairing import has_skipped, pairs, planned, swept, unlike_tests
from attnprobe_harness.analysis.result_grid import by_rule, result_grids
from attnprobe_harness.analysis.verdicts.evidence import more_evidence
from attnprobe_harness.analysis.verdicts.groups import Group
from attnprobe_harness.analysis.verdicts.rule import RuleVerdict, rule_verdict
from attnprobe_harness.analysis.verdicts.scoring_doubts import stale_verdicts
from attnprobe_harness.config.suite import Rule
from attnprobe_harness.gate.criterion import NEEDS_THE_GRID, Criterion, Outcome, Ruling
from attnprobe_harness.scoring.outcome import NOT_APPLICABLE
from attnprobe_harness.stats.counts import Counts
from attnprobe_harness.stats.differences import Difference, fillers_to_show_a_fall
from attnprobe_harness.stats.intervals import ROUNDING
from attnprobe_harness.stats.unpaired import is_clearly_lower
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.cell import Cell

MAX_DROP = 0.1
MAX_UNSEEN_DROP = 0.3  # beyond --max-drop. It is what nine repeats that all agree leave unseen.
COLLAPSE = 0.5  # A cell that falls by this much fails, however well the others make up for it.
COLLAPSE_SHARE = 0.1  # of the false alarms that are allowed
FEWER_OCCASIONS = 0.8  # With a great many conversations, even a trivial fall in occasions is significant.
SAME_SUITE = "Run the baseline's model and prompt on this suite, and gate against that run."


class EarlierRun:
    def __init__(
        self, earlier: RunTables, tables: RunTables, alpha: float, max_drop: float, strict: bool
    ) -> None:
        self._earlier, self._tables = earlier, tables
        self._alpha, self._max_drop, self._strict = alpha, max_drop, strict
        self._cases, self._earlier_cases = planned(tables), planned(earlier)
        self._verdicts = {name: rule_verdict(maps) for name, maps in by_rule(result_grids(earlier)).items()}

    def accepted_kinds(self, rule_id: str, verdict: RuleVerdict) -> set[str]:
        """Return the kinds of reason that the user accepted along with this run.

        In a grid, a fault in one cell does not excuse a failure in another that held. In logs, the turn at which a
        rare break falls is chance.
        """
        if (earlier := self._verdicts.get(rule_id)) is None:
            return set()
        if self._tables.meta.suite.turns != "all":
            may_have_held = {
                _place(one) for one in earlier.groups if one.verdict.outcome == "holds" or _is_open(one)
            }
            may_fail = {
                _place(one) for one in verdict.groups if one.verdict.outcome == "fails" or _is_open(one)
            }
            if may_have_held & may_fail:
                return set()
        # Trials with no verdict show no fault, so a baseline is not the more lenient for having lost some.
        is_whole = not any(group.counts.unknown for group in earlier.groups)
        return {
            reason.kind
            for reason in earlier.reasons
            if reason.outcome == "fails" or (is_whole and reason.kind == "adherence")
        }

    def against(self, rule: Rule, verdict: RuleVerdict) -> Iterator[Criterion]:
        if obstacle := self._obstacle(rule):
            yield Criterion.stating(rule.id, "baseline", "undecided", obstacle)
            return
        in_conversations = bool(self._tables.meta.replayed)
        change = Change(rule, self._cases[rule.id], self._earlier_cases[rule.id], in_conversations)
        yield self._against_the_mean(change, verdict)
        if uncompared := self._uncompared_cells(change):
            finding = f"Cells that only one of the two runs has, and that were not compared: {uncompared:,}."
            yield Criterion.stating(rule.id, "baseline_cells", "undecided", f"{finding} {SAME_SUITE}")
        elif collapsed := self._collapsed_cell(verdict, self._verdicts[rule.id]):
            yield Criterion(rule.id, "baseline_cells", self._alpha, collapsed, collapsed, 0)
        if fewer := self._fewer_occasions(change):
            yield Criterion.stating(rule.id, "occasions", "undecided", fewer)

    def _obstacle(self, rule: Rule) -> str | None:
        """Return why the rule cannot be compared at all, and the step that mends that."""
        if rule.id not in self._earlier_cases:
            return f"The baseline has no rule of this id, so it was not compared. {SAME_SUITE}"
        if self._is_this_run:
            return "The baseline holds this run's own replies, so nothing was compared. Name an earlier run."
        if has_skipped(self._tables, rule.id) or has_skipped(self._earlier, rule.id):
            return NEEDS_THE_GRID
        if stale := stale_verdicts(self._earlier.meta, rule):
            return f"An earlier attnprobe scored the baseline. {stale.step.replace('RUN', 'BASELINE')}"
        if unlike := unlike_tests(self._tables.meta, self._earlier.meta, rule.id):
            return (
                f"The baseline was tested in another way, and differs in: {', '.join(unlike)}. {SAME_SUITE}"
            )
        return None

    @cached_property
    def _is_this_run(self) -> bool:
        if self._tables.meta.entry.logged and self._earlier.meta.entry.logged:
            # A logged case's id is made from its conversation's messages.
            return set(self._tables.trials["case_id"]) == set(self._earlier.trials["case_id"])
        shared = (
            pairs(cases, self._earlier_cases[name])
            for name, cases in self._cases.items()
            if name in self._earlier_cases
        )
        paired = pd.concat(shared).dropna(subset="timestamp")
        return len(paired) > 0 and bool(is_same_reply(paired).all())

    def _against_the_mean(self, change: Change, verdict: RuleVerdict) -> Criterion:
        best, worst = (
            judge_fall(change.difference(self._alpha, obeyed), self._alpha, self._max_drop, self._strict)
            for obeyed in (True, False)
        )
        step = (
            self._step(change, verdict, worst.difference)
            if "undecided" in (best.outcome, worst.outcome)
            else ""
        )
        if best.outcome != worst.outcome:
            step = verdict.groups[0].surface.step_for_unscored
        return Criterion(change.rule.id, "baseline", self._alpha, best, worst, change.unknown, step)

    def _step(self, change: Change, verdict: RuleVerdict, found: Difference | None) -> str:
        if found is None or not verdict.groups:
            return SAME_SUITE
        repeats = max(2 * found.fillers, math.ceil(-math.log2(self._alpha)) + 1)
        if change.is_paired and found.change.value < -self._max_drop:
            repeats = fillers_to_show_a_fall(change.by_repeat(False)[0], self._alpha) or repeats
        return f"{more_evidence(verdict.groups[0].surface, repeats)} Both runs need them."

    def _uncompared_cells(self, change: Change) -> int:
        if self._tables.meta.suite.turns == "all":  # Logs reach whichever turns they happen to.
            return 0
        own, earlier = (rows_by_cell(swept(cases)).keys() for cases in (change.cases, change.earlier))
        return len(own ^ earlier)

    def _collapsed_cell(self, verdict: RuleVerdict, earlier: RuleVerdict) -> Ruling | None:
        before = {_place(group): group.counts for group in earlier.groups}
        tail = COLLAPSE_SHARE * self._alpha / max(len(verdict.groups), 1)
        for group in verdict.groups:
            now, then = group.counts, before.get(_place(group))
            if then is None or not (now.total and then.total):
                continue
            if then.worst - now.best >= COLLAPSE and is_clearly_lower(now, then, tail):
                return Ruling("failed", now.best - then.worst, Cell(*group.cells[0].key), now.best, True)
        return None

    def _fewer_occasions(self, change: Change) -> str | None:
        """An agent that stops acting breaks no rule about its actions."""
        rule = change.rule
        units = ["conversations"] if change.in_conversations and (rule.applies or rule.when) else []
        units += ["replies"] if rule.applies else []
        for unit in units:
            now = _occasions(unit, swept(change.cases), self._tables)
            then = _occasions(unit, swept(change.earlier), self._earlier)
            has_fallen = now.total and then.total and now.best < FEWER_OCCASIONS * then.best
            if has_fallen and is_clearly_lower(now, then, self._alpha / len(units)):
                return (
                    f"The rule applies to {now.best:.0%} of {unit}, against {then.best:.0%} in the baseline, so the "
                    "model may have stopped acting. If that is meant, accept this run as the new baseline."
                )
        return None


def _is_open(group: Group) -> bool:
    return group.verdict.outcome == "undecided" and group.counts.unknown > 0


def _place(group: Group) -> tuple[object, ...]:
    return tuple(cell.key for cell in group.cells)


def _occasions(unit: str, cases: pd.DataFrame, run: RunTables) -> Counts:
    """Return counts in which a trial passes by having an occasion. A `when` that does not match leaves no trial."""
    applies = (cases["status"] != NOT_APPLICABLE).fillna(True)
    if unit == "replies":
        return counts_by_repeat(applies, cases["repeat"])
    reached = set(cases.loc[applies, "repeat"])
    return Counts.of([repeat in reached] for repeat in set(run.meta.fillers))


def judge_fall(
    found: Difference | None, alpha: float, max_drop: float = MAX_DROP, strict: bool = False
) -> Ruling:
    if found is None:
        return Ruling("undecided")
    # With so few fillers no fall could be significant, and passing would claim that none was there.
    tolerated = 0 if 0.5**found.fillers > alpha else max_drop
    lowest = -1 if found.change.low is None else found.change.low
    outcome: Outcome = "passed"
    if found.p_lower <= alpha:
        outcome = "failed"
    elif found.change.value < -tolerated - ROUNDING or (
        strict and lowest < -max_drop - MAX_UNSEEN_DROP - ROUNDING
    ):
        outcome = "undecided"
    return Ruling(outcome, found.change.value, difference=found)
