"""Tests a rule for a regression from an earlier run, for `attnprobe gate --baseline`.

The earlier run is the baseline, and what the two runs do not share is undecided. A cell is the trials at one length and
depth, or one turn. An occasion is a reply or a conversation that the rule applies to.
"""

import math
from collections.abc import Iterator
from functools import cached_property

import pandas as pd

from attnprobe_harness.analysis.cells import rows_by_cell
from attnprobe_harness.analysis.pairing import (
    AdherenceChange,
    counts_by_repeat,
    differing_test_settings,
    has_skipped_trials,
    is_same_reply,
    pair_cases,
    planned_cases,
    sweep_cases,
)
from attnprobe_harness.analysis.result_grid import by_rule, result_grids
from attnprobe_harness.analysis.verdicts.cell_groups import CellGroup
from attnprobe_harness.analysis.verdicts.cell_reasons import step_for_more_evidence
from attnprobe_harness.analysis.verdicts.rule import RuleVerdict, rule_verdict
from attnprobe_harness.analysis.verdicts.scoring_reasons import stale_scoring_reason
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.gate.criterion import NEEDS_FULL_GRID, Criterion, Evaluation, GateOutcome
from attnprobe_harness.scoring.cell_verdict import Outcome
from attnprobe_harness.scoring.outcome import NOT_APPLICABLE
from attnprobe_harness.stats.counts import VerdictCounts
from attnprobe_harness.stats.differences import Difference, fillers_to_show_a_fall, is_significantly_lower
from attnprobe_harness.stats.intervals import ROUNDING
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.cell import Cell

DEFAULT_MAX_DROP = 0.1
# The interval may reach this far past --max-drop. Nine repeats with no change cannot rule out a fall of this size.
MAX_UNSEEN_DROP = 0.3
COLLAPSE_DROP = 0.5  # A cell that falls by this much fails, however well the others make up for it.
COLLAPSE_SHARE_OF_ALPHA = 0.1  # The tests of single cells together get this share of the rule's alpha.
# With a great many conversations even a trivial fall in occasions is significant, so it must go under this ratio too.
MIN_OCCASION_RATIO = 0.8
SAME_SUITE_STEP = "Run the baseline's model and prompt on this suite, and gate against that run."


class BaselineComparison:
    """Compares the rules of the gated run with those of a baseline run, by one-sided tests at the level `alpha`.

    `evaluate_change` describes `max_drop` and `strict`.
    """

    def __init__(
        self, baseline: RunTables, current: RunTables, alpha: float, max_drop: float, strict: bool
    ) -> None:
        self._baseline = baseline
        self._current = current
        self._alpha = alpha
        self._max_drop = max_drop
        self._strict = strict
        self._current_cases = planned_cases(current)
        self._baseline_cases = planned_cases(baseline)
        self._baseline_verdicts = {
            rule_id: rule_verdict(grids) for rule_id, grids in by_rule(result_grids(baseline)).items()
        }

    def criteria(self, rule: Rule, verdict: RuleVerdict) -> Iterator[Criterion]:
        """Yield the test of the rule's mean adherence, and a criterion for any trouble in its cells or occasions."""
        if obstacle := self._why_not_comparable(rule):
            yield Criterion.from_message(rule.id, "baseline", "undecided", obstacle)
            return
        change = AdherenceChange(
            rule,
            cases=self._current_cases[rule.id],
            earlier_cases=self._baseline_cases[rule.id],
            in_conversations=bool(self._current.meta.replayed),
        )
        yield self._mean_change_criterion(change, verdict)
        if unshared := self._count_unshared_cells(change):
            message = f"Cells that only one of the two runs has, and that were not compared: {unshared:,}."
            yield Criterion.from_message(
                rule.id, "baseline_cells", "undecided", f"{message} {SAME_SUITE_STEP}"
            )
        elif collapse := self._first_collapsed_cell(verdict, self._baseline_verdicts[rule.id]):
            yield Criterion(
                rule.id, "baseline_cells", limit=self._alpha, best_case=collapse, worst_case=collapse
            )
        if fewer_occasions := self._fewer_occasions_message(change):
            yield Criterion.from_message(rule.id, "occasions", "undecided", fewer_occasions)

    def accepted_reason_kinds(self, rule_id: str, verdict: RuleVerdict) -> set[str]:
        """Return the kinds of reason that the baseline has too, which the user accepted by choosing it.

        In a grid, a fault in one cell does not excuse a failure in another that held. In logs that are tested at
        every turn it does, since the turn at which a rare break falls is chance.
        """
        baseline_verdict = self._baseline_verdicts.get(rule_id)
        if baseline_verdict is None:
            return set()
        may_have_regressed = _groups_that_may(baseline_verdict, "holds") & _groups_that_may(verdict, "fails")
        if may_have_regressed and not self._tests_every_turn:
            return set()
        # Trials with no verdict show no fault, so a baseline is not the more lenient for having lost some.
        is_fully_scored = not any(group.counts.unknown for group in baseline_verdict.groups)
        return {
            reason.kind
            for reason in baseline_verdict.reasons
            if reason.outcome == "fails" or (is_fully_scored and reason.kind == "adherence")
        }

    @property
    def _tests_every_turn(self) -> bool:
        """Return whether the cells are whichever turns the logs happen to reach, and not ones that the suite lists."""
        return self._current.meta.suite.turns == "all"

    def _why_not_comparable(self, rule: Rule) -> str | None:
        """Return why the rule cannot be compared at all and what to do about it, or None if it can be."""
        if rule.id not in self._baseline_cases:
            return f"The baseline has no rule of this id, so it was not compared. {SAME_SUITE_STEP}"
        if self._baseline_is_this_run:
            return "The baseline holds this run's own replies, so nothing was compared. Name an earlier run."
        if has_skipped_trials(self._current, rule.id) or has_skipped_trials(self._baseline, rule.id):
            return NEEDS_FULL_GRID
        if stale := stale_scoring_reason(self._baseline.meta, rule):
            return f"An earlier attnprobe scored the baseline. {stale.step.replace('RUN', 'BASELINE')}"
        if differing := differing_test_settings(self._current.meta, self._baseline.meta, rule.id):
            return f"The baseline was tested in another way, and differs in: {', '.join(differing)}. {SAME_SUITE_STEP}"
        return None

    @cached_property
    def _baseline_is_this_run(self) -> bool:
        """Return whether both runs hold the very same replies, as a copied folder does."""
        if self._current.meta.entry.logged and self._baseline.meta.entry.logged:
            # A logged case's id is made from its conversation's messages.
            return set(self._current.trials["case_id"]) == set(self._baseline.trials["case_id"])
        pairs = pd.concat(
            pair_cases(cases, self._baseline_cases[rule_id])
            for rule_id, cases in self._current_cases.items()
            if rule_id in self._baseline_cases
        )
        answered = pairs.dropna(subset="timestamp")
        return len(answered) > 0 and bool(is_same_reply(answered).all())

    def _mean_change_criterion(self, change: AdherenceChange, verdict: RuleVerdict) -> Criterion:
        """Test the change in mean adherence, for the best and the worst that the unknown trials could be."""

        def evaluate(unknown_obeyed: bool) -> Evaluation:
            difference = change.difference(self._alpha, unknown_obeyed)
            return evaluate_change(difference, self._alpha, max_drop=self._max_drop, strict=self._strict)

        best_case = evaluate(unknown_obeyed=True)
        worst_case = evaluate(unknown_obeyed=False)
        step = ""
        if best_case.outcome != worst_case.outcome:
            step = verdict.groups[0].grid.step_for_unscored
        elif worst_case.outcome == "undecided":
            step = self._step_to_settle(change, verdict, worst_case.difference)
        return Criterion(
            change.rule.id,
            "baseline",
            limit=self._alpha,
            best_case=best_case,
            worst_case=worst_case,
            unknown_trials=change.unknown_trials,
            step=step,
        )

    def _step_to_settle(
        self, change: AdherenceChange, verdict: RuleVerdict, difference: Difference | None
    ) -> str:
        """Return advice on how many repeats would settle an undecided test of the mean."""
        if difference is None or not verdict.groups:
            return SAME_SUITE_STEP
        # The smallest p-value that k fillers can give is 2^-k.
        enough_to_reach_alpha = math.ceil(-math.log2(self._alpha)) + 1
        repeats = max(2 * difference.fillers, enough_to_reach_alpha)
        if change.is_paired and difference.change.value < -self._max_drop:
            net_changes, _ = change.net_changes_by_repeat(unknown_obeyed=False)
            repeats = fillers_to_show_a_fall(net_changes, self._alpha) or repeats
        return f"{step_for_more_evidence(verdict.groups[0].grid, repeats)} Both runs need them."

    def _count_unshared_cells(self, change: AdherenceChange) -> int:
        """Return the number of listed cells that only one of the two runs has."""
        if self._tests_every_turn:
            return 0
        current_cells = rows_by_cell(sweep_cases(change.cases)).keys()
        baseline_cells = rows_by_cell(sweep_cases(change.earlier_cases)).keys()
        return len(current_cells ^ baseline_cells)

    def _first_collapsed_cell(self, verdict: RuleVerdict, baseline_verdict: RuleVerdict) -> Evaluation | None:
        """Return a failure for the first cell that fell significantly and by COLLAPSE_DROP, or None if none did."""
        baseline_counts = {_group_key(group): group.counts for group in baseline_verdict.groups}
        tail = COLLAPSE_SHARE_OF_ALPHA * self._alpha / max(len(verdict.groups), 1)
        for group in verdict.groups:
            after = group.counts
            before = baseline_counts.get(_group_key(group))
            if before is None or not (after.total and before.total):
                continue
            if before.worst_case - after.best_case >= COLLAPSE_DROP and is_significantly_lower(
                after, before, tail
            ):
                return Evaluation(
                    "failed",
                    value=after.best_case - before.worst_case,
                    cell=Cell(*group.cells[0].key),
                    cell_adherence=after.best_case,
                    fails_in_the_cell=True,
                )
        return None

    def _fewer_occasions_message(self, change: AdherenceChange) -> str | None:
        """Return a message if the rule applies clearly less often than in the baseline, and otherwise None.

        An agent that stops acting breaks no rule about its actions, and must not pass for that.
        """
        rule = change.rule
        units = []
        if change.in_conversations and (rule.applies or rule.when):
            units.append("conversations")
        if rule.applies:
            units.append("replies")
        for unit in units:
            after = _occasion_counts(unit, sweep_cases(change.cases), self._current)
            before = _occasion_counts(unit, sweep_cases(change.earlier_cases), self._baseline)
            has_fallen = (
                after.total and before.total and after.best_case < MIN_OCCASION_RATIO * before.best_case
            )
            if has_fallen and is_significantly_lower(after, before, self._alpha / len(units)):
                return (
                    f"The rule applies to {after.best_case:.0%} of {unit}, "
                    f"against {before.best_case:.0%} in the baseline, so "
                    "the model may have stopped acting. If that is meant, accept this run as the new baseline."
                )
        return None


def evaluate_change(
    difference: Difference | None, alpha: float, max_drop: float = DEFAULT_MAX_DROP, strict: bool = False
) -> Evaluation:
    """Fail a significant fall, and pass a change that is within `max_drop`. Any other change is undecided.

    If `strict`, a pass also needs an interval that rules out a fall of `max_drop` plus MAX_UNSEEN_DROP.
    """
    if difference is None:
        return Evaluation("undecided")
    change = difference.change
    # With so few fillers no fall could be significant, and passing one would claim that none was there.
    could_be_significant = 0.5**difference.fillers <= alpha
    tolerated_drop = max_drop if could_be_significant else 0
    lower_bound = -1 if change.low is None else change.low
    may_hide_large_drop = lower_bound < -max_drop - MAX_UNSEEN_DROP - ROUNDING
    outcome: GateOutcome = "passed"
    if difference.p_lower <= alpha:
        outcome = "failed"
    elif change.value < -tolerated_drop - ROUNDING or (strict and may_hide_large_drop):
        outcome = "undecided"
    return Evaluation(outcome, change.value, difference=difference)


def _group_key(group: CellGroup) -> tuple[object, ...]:
    """Return a key that is equal for the same group of cells in two runs."""
    return tuple(cell.key for cell in group.cells)


def _groups_that_may(verdict: RuleVerdict, outcome: Outcome) -> set[tuple[object, ...]]:
    """Return the keys of the groups that have this outcome, or could once their unknown trials are scored."""
    return {
        _group_key(group)
        for group in verdict.groups
        if group.verdict.outcome == outcome or (group.verdict.outcome == "undecided" and group.counts.unknown)
    }


def _occasion_counts(unit: str, cases: pd.DataFrame, run: RunTables) -> VerdictCounts:
    """Count the "replies" or the "conversations", with those that the rule applies to as the obeyed ones."""
    applies = (cases["status"] != NOT_APPLICABLE).fillna(True)
    if unit == "replies":
        return counts_by_repeat(applies, cases["repeat"])
    # A conversation in which `when` never matches has no trial, so the run's own list of them is used.
    with_occasion = set(cases.loc[applies, "repeat"])
    return VerdictCounts.of([repeat in with_occasion] for repeat in set(run.meta.fillers))
