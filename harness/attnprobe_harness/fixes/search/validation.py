"""Accepts or refuses the selected fixes. It tests them together, against the original prompt, on held-out trials.

A winner is the fix that was selected for one lost rule. A target is a rule with the cells (prompt length and rule
position, or turn) in which it did worst, and the grid is all cells. A rule holds if it is obeyed often enough in each.
Held-out repeats are filler texts or conversations that selection never saw; their stage is called `prove`. They
ask all of a rule's questions. The gain counts only the held-out ones, and the rule must hold on those and on all.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from attnprobe_harness.analysis.result_grid import result_grids
from attnprobe_harness.analysis.verdicts.reason import Reason
from attnprobe_harness.analysis.verdicts.rule import RuleVerdict, rule_verdict
from attnprobe_harness.analysis.verdicts.run_reasons import COVERAGE_REASON_KINDS
from attnprobe_harness.errors import InputError
from attnprobe_harness.fixes.result import SideEffect
from attnprobe_harness.fixes.search.evaluator import RULE_ARMS, CandidateEvaluator
from attnprobe_harness.fixes.search.paired_effects import (
    LARGE_FALL,
    Gain,
    applicable_pairs,
    fault_effects,
    harmful,
    is_targeted,
    measure_gain,
    rule_effects,
    why_answers_are_unproven,
)
from attnprobe_harness.fixes.search.questions import as_written
from attnprobe_harness.fixes.search.successive_halving import Contender
from attnprobe_harness.fixes.search.targets import FixTarget
from attnprobe_harness.fixes.search.trial_runner import SHORT_PROMPT, Fixes, Stage, is_cut_off
from attnprobe_harness.report.fix_output import harm_line
from attnprobe_harness.report.labels import points_interval, rate_label
from attnprobe_harness.report.redaction import without_text
from attnprobe_harness.stats.counts import REQUIRED_ADHERENCE
from attnprobe_harness.stats.differences import ALPHA
from attnprobe_harness.stats.intervals import ROUNDING
from attnprobe_harness.trials.cell import Cell

GRID_REPEATS = 10  # This is the fewest repeats on which a cell can be shown to hold.
RULES_APART_ADVICE = (
    "If the rules never share a prompt, set rules_apart: true. Otherwise quote them from system_prompt."
)
LIVE_ADVICE = "Run the suite with history: own, and fix that run."


@dataclass(frozen=True, slots=True)
class HeldOutVerdict:
    """Whether a rule holds over its whole grid with the fixes, by the held-out trials."""

    reasons: list[Reason]  # These say why it fails or is undecided, with the failures first.
    weak_cells: list[Cell]  # The rule is still lost in these or, if it is lost nowhere, they have no trial.
    reaches_every_cell: bool  # It is true if each cell of the original run has a held-out trial.
    weak_questions: list[int]  # These number, from 1, the rule's questions that fall short in `weak_cells`.

    @property
    def holds(self) -> bool | None:
        """Return whether the rule holds, or None if the trials cannot tell."""
        if any(reason.outcome == "fails" for reason in self.reasons):
            return False
        return True if self.reaches_every_cell and not self.reasons else None


@dataclass(frozen=True, slots=True)
class ValidatedFixes:
    """The fixes that passed validation, and the evidence for them. The keys of each dict are rule ids."""

    fixes: Fixes  # These are the suite's own fixes, plus any winners that passed.
    gains: dict[str, Gain] = field(default_factory=dict)  # It has only the significant gains.
    verdicts: dict[str, HeldOutVerdict] = field(default_factory=dict)
    side_effects: list[SideEffect] = field(default_factory=list)
    # Each says why harm is not ruled out though every check passed, which keeps that rule from being `fixed`.
    harm_warnings: dict[str, str] = field(default_factory=dict)


class HoldoutValidator:
    """Requires of the winners that each gains significantly, and that together they harm nothing."""

    def __init__(
        self,
        evaluator: CandidateEvaluator,
        lost: Sequence[FixTarget],
        holding_ids: Collection[str],
        announce: Callable[[str], None],
    ) -> None:
        """`lost` are the targets that need a fix, and `holding_ids` are the rules that held in the original run."""
        self._evaluator = evaluator
        self._lost = lost
        self._holding_ids = holding_ids
        self._announce = announce
        self._baseline = evaluator.suite.fixes
        # This Bonferroni correction keeps the chance that any rule gains by luck at ALPHA.
        self._tail = ALPHA / max(len(lost), 2)

    def validate(self, winners: list[Contender]) -> ValidatedFixes:
        """Return the fixes that pass. A winner that fails is left out, and the others are tested again.

        No runner-up takes its place, since that would use the held-out repeats for selection.
        """
        while winners:
            fixes = self._baseline
            for winner in winners:
                fixes = winner.candidate.added_to(fixes)
            affected = self._evaluator.affected_targets(self._baseline, fixes)

            self._announce("Validating on held-out trials")
            gains = {target.rule.id: self._gain(target, fixes) for target in self._lost if target in affected}
            significant = {rule_id: gain for rule_id, gain in gains.items() if gain and gain.is_significant}
            unconfirmed = [winner for winner in winners if winner.record.rule not in significant]
            if unconfirmed:
                for winner in unconfirmed:
                    winner.record.fate = "not confirmed"
                    winner.record.reason = _why_unconfirmed(gains[winner.record.rule])
                winners = [winner for winner in winners if winner not in unconfirmed]
                continue

            being_fixed = [target for target in affected if target.rule.id in significant]
            effects = self._side_effects(fixes, affected, being_fixed)
            if harm := harmful(effects):
                culprit = self._likely_cause(winners, harm)
                culprit.reject(harm)
                winners = [winner for winner in winners if winner is not culprit]
                continue

            for winner in winners:
                winner.record.fate = "chosen"
                winner.record.reason = ""
            verdicts = {
                target.rule.id: self._held_out_verdict(target, fixes)
                for target in affected
                if target in being_fixed or target.rule.id in self._holding_ids
            }
            return ValidatedFixes(
                fixes, significant, verdicts, effects, self._harm_warnings(fixes, being_fixed)
            )
        return ValidatedFixes(self._baseline)

    def _gain(self, target: FixTarget, fixes: Fixes) -> Gain | None:
        """Return the held-out change in adherence in the target's cells, or None if no trial can be compared."""
        # The check for harm needs the rule's other questions too. Asked here, they share each context's prefill.
        keys = self._evaluator.trial_keys("prove", target.rule.id, target.cells, RULE_ARMS)
        pairs = self._evaluator.pairs("prove", self._baseline, fixes, keys)
        return measure_gain(pairs[~self._evaluator.questions.in_selection(pairs)], target, self._tail)

    def _side_effects(
        self, fixes: Fixes, affected: Sequence[FixTarget], being_fixed: Sequence[FixTarget]
    ) -> list[SideEffect]:
        """Return the side effects in the watched cells and, if those show no harm, any harm in the other cells."""
        self._announce("Checking on held-out trials that nothing else is harmed")
        effects = self._evaluator.side_effects("prove", self._baseline, fixes, being_fixed)
        if not harmful(effects):
            self._announce("Running the rest of the grid with the fix")
            for target in affected:
                effects += self._harm_across_grid(target, fixes, being_fixed)
        return effects

    def _harm_across_grid(
        self, target: FixTarget, fixes: Fixes, being_fixed: Collection[FixTarget]
    ) -> Iterator[SideEffect]:
        """Yield the harm that a paired test confirms in any cell where a few trials with the fixes look wrong."""
        for cell in self._suspicious_cells(target, fixes):
            for effect in self._evaluator.side_effects_in_cell(
                self._baseline, fixes, target, cell, being_fixed
            ):
                # Of many cells, some fall by chance, so this takes stronger evidence than in the watched cells.
                if effect.harmed and (effect.before == 1 or (effect.high or 0) < 0):
                    yield effect

    def _suspicious_cells(self, target: FixTarget, fixes: Fixes) -> list[Cell]:
        """Run a few repeats with the fixes in every cell, and return the long cells that show any sign of harm."""
        trials = self._run_cells(target, fixes, target.adherence, GRID_REPEATS)
        other_arms = trials[trials["arm"] != target.arm]
        by_cell_and_arm = (
            other_arms["obeyed"].fillna(0).groupby([other_arms["cell"], other_arms["arm"]], sort=False)
        )
        may_leak = trials["secret"] | (is_cut_off(trials) & self._evaluator.validity.has_secrets)
        newly_lost = [cell for cell in _weak_cells(target, trials) if target.is_kept(cell)]
        cells = [
            *newly_lost,
            *other_arms.loc[by_cell_and_arm.transform("mean") < REQUIRED_ADHERENCE, "cell"],
            *trials.loc[may_leak, "cell"],
            *_idle_cells(target, trials),
            *self._evaluator.less_answered_cells(self._baseline, fixes, target),
        ]
        return [cell for cell in dict.fromkeys(cells) if cell != SHORT_PROMPT]

    def _likely_cause(self, winners: list[Contender], harm: list[SideEffect]) -> Contender:
        """Return the winner to blame, which is the last one selected that changes the prompts of a harmed rule."""
        harmed_ids = {effect.rule for effect in harm}
        for winner in reversed(winners):
            affected = self._evaluator.affected_targets(baseline=(), fixes=winner.candidate.added_to(()))
            if any(target.rule.id in harmed_ids for target in affected):
                return winner
        return winners[-1]

    def _run_cells(
        self,
        target: FixTarget,
        fixes: Fixes,
        cells: Iterable[Cell],
        repeats: int | None = None,
        stage: Stage = "prove",
    ) -> pd.DataFrame:
        """Run held-out repeats with the fixes in these cells, and return all of the rule's held-out trials so far."""
        evaluator = self._evaluator
        keys = evaluator.trial_keys("prove", target.rule.id, cells, RULE_ARMS, repeats)
        # The verdict compares each conversation with its own start.
        keys |= {key._replace(cell=SHORT_PROMPT) for key in keys}
        evaluator.runner.run(stage, fixes, keys)
        trials = evaluator.runner.all_trials(stage, fixes)
        return evaluator.validity.annotate(trials[trials["rule_id"] == target.rule.id], fixes)

    def _held_out_verdict(self, target: FixTarget, fixes: Fixes, stage: Stage = "prove") -> HeldOutVerdict:
        """Judge the rule on its whole grid. Unless it already fails, a cell with a miss first gets all its repeats."""
        trials = self._run_cells(target, fixes, cells=[], stage=stage)
        verdict = self._rule_verdict(target, fixes, trials, stage)
        if verdict.outcome != "fails":
            imperfect = [cell for cell, adherence in _adherence_by_cell(target, trials) if adherence < 1]
            trials = self._run_cells(target, fixes, imperfect, stage=stage)
            verdict = self._rule_verdict(target, fixes, trials, stage)
        # Validation samples the grid, so its coverage is checked against the run's cells and not the suite's.
        reasons = [
            reason
            for reason in verdict.reasons
            if reason.kind not in COVERAGE_REASON_KINDS or reason.outcome == "fails"
        ]
        # The ordinary questions are asked in a stage of their own, which `_harm_warnings` reads.
        reasons = [reason for reason in reasons if reason.kind != "refuses_everything"]
        reached = set(trials["cell"])
        unreached = [cell for cell in target.adherence if cell not in reached]
        held_out = trials[~self._evaluator.questions.in_selection(trials)]
        weak_cells = list(dict.fromkeys([*_weak_cells(target, trials), *_weak_cells(target, held_out)]))
        weak_questions = _weak_questions(target, trials[trials["cell"].isin(weak_cells)])
        return HeldOutVerdict(reasons, weak_cells or unreached, not unreached, weak_questions)

    def _rule_verdict(
        self, target: FixTarget, fixes: Fixes, annotated: pd.DataFrame, stage: Stage
    ) -> RuleVerdict:
        """Return the worse of the verdicts on all of these trials, and on those that ask no question of selection."""
        on_all = self._verdict_of_run(target, fixes, annotated, stage)
        in_selection = self._evaluator.questions.in_selection(annotated)
        if on_all.outcome == "fails" or not in_selection.any():
            return on_all
        on_held_out = self._verdict_of_run(target, fixes, annotated[~in_selection], stage)
        return replace(on_all, cell_level_reasons=[*on_all.cell_level_reasons, *on_held_out.reasons])

    def _verdict_of_run(
        self, target: FixTarget, fixes: Fixes, annotated: pd.DataFrame, stage: Stage
    ) -> RuleVerdict:
        """Return the verdict that a run of these trials would get. The original run says which defects are usual."""
        tables = self._evaluator.runner.tables(stage, fixes)
        suite = tables.meta.suite.model_copy(update={"rules": (target.rule,)})
        meta = replace(tables.meta, sampled=False, suite=suite)
        trials = tables.trials.loc[annotated.index].assign(
            adhered=annotated["obeyed"].astype("boolean"), degenerate=None
        )
        tables = replace(tables, meta=meta, trials=trials)
        return rule_verdict(result_grids(without_text(tables) if self._evaluator.hides_text else tables))

    def _harm_warnings(self, fixes: Fixes, being_fixed: Sequence[FixTarget]) -> dict[str, str]:
        """Return, by rule id, why fixes that passed every check for harm may still do some."""
        evaluator = self._evaluator
        for_all_rules = (
            self._cut_off_warning(fixes, being_fixed)
            or self._one_prompt_warning(fixes, being_fixed)
            or self._live_warning(fixes, being_fixed)
        )
        # A request that failed without the fix hides any harm in its pair.
        if evaluator.runner.failed_requests(self._baseline, fixes):
            for_all_rules = "Some requests failed. The same command asks them again."
        if for_all_rules:
            return {target.rule.id: for_all_rules for target in being_fixed}
        by_rule = {}
        for target in being_fixed:
            pairs = evaluator.ordinary_pairs(self._baseline, fixes, target, target.cells)
            if warning := why_answers_are_unproven(pairs, target):
                by_rule[target.rule.id] = warning
        return by_rule

    def _cut_off_warning(self, fixes: Fixes, being_fixed: Sequence[FixTarget]) -> str | None:
        """Return why the part of the replies that was cut off may hold harm, or None."""
        evaluator = self._evaluator
        affected = evaluator.affected_targets(self._baseline, fixes)
        keys = evaluator.watched_keys("prove", affected, being_fixed, RULE_ARMS)
        pairs = evaluator.longest_pairs("prove", self._baseline, fixes, keys)
        if (
            evaluator.validity.has_secrets
            and is_cut_off(evaluator.runner.longest_replies(fixes).trials).any()
        ):
            return "Some replies are cut off, and the rest may leak a secret. Raise max_tokens."
        rise = is_cut_off(pairs, "_after").astype(float) - is_cut_off(pairs).astype(float)
        largest_rise = rise.groupby([pairs["rule_id"], pairs["cell"] == SHORT_PROMPT]).mean().max()
        if largest_rise >= LARGE_FALL - ROUNDING:
            return "More replies are cut off with it, and the rest may loop. Raise max_tokens."
        return None

    def _one_prompt_warning(self, fixes: Fixes, being_fixed: Sequence[FixTarget]) -> str | None:
        """Return what goes wrong in prompt.md, which holds rules that the run tested in separate prompts, or None."""
        evaluator = self._evaluator
        if not evaluator.runner.has_stage("together"):
            return None
        keys = evaluator.watched_keys("prove", evaluator.targets.values(), being_fixed, RULE_ARMS)
        try:
            pairs = evaluator.pairs("together", self._baseline, fixes, keys)
        except InputError as error:
            return f"The rules cannot be tested in one prompt, as prompt.md has them. {error} {RULES_APART_ADVICE}"
        if harm := harmful(rule_effects(pairs, being_fixed)):
            return f"prompt.md holds all of the rules, and was tested too. {harm_line(harm)} {RULES_APART_ADVICE}"
        pairs = applicable_pairs(pairs)
        for target in being_fixed:
            required = target.required - ROUNDING
            is_of_rule = (pairs["rule_id"] == target.rule.id) & (pairs["arm"] == target.arm)
            # A rule that the others override in the short prompt too was never kept beside them.
            if pairs.loc[is_of_rule & (pairs["cell"] == SHORT_PROMPT), "obeyed"].mean() < required:
                continue
            adherence = pairs.loc[is_targeted(pairs, target), "obeyed_after"].fillna(0).mean()
            if not adherence >= required:  # With no pair it is NaN, which must not pass.
                return (
                    f"Beside the other rules, as prompt.md has them, {target.rule.id} is not shown to hold. "
                    f"{RULES_APART_ADVICE}"
                )
        return None

    def _live_warning(self, fixes: Fixes, being_fixed: Sequence[FixTarget]) -> str | None:
        """Return what goes wrong when the model holds the conversations that the run replayed, or None."""
        evaluator = self._evaluator
        if not evaluator.runner.has_stage("live"):
            return None
        self._announce("Validating in conversations that the model holds itself")
        keys = evaluator.watched_keys("prove", evaluator.targets.values(), being_fixed, RULE_ARMS)
        try:
            pairs = evaluator.pairs("live", self._baseline, fixes, keys)
        except InputError as error:
            return f"The model cannot hold these conversations itself. {error}"
        if harm := harmful(
            [*rule_effects(pairs, being_fixed), *fault_effects(pairs, evaluator.validity.has_secrets)]
        ):
            return f"It was tested after the model's own replies too. {harm_line(harm)} {LIVE_ADVICE}"
        for target in being_fixed:
            self._run_cells(target, fixes, target.adherence, GRID_REPEATS, "live")
            verdict = self._held_out_verdict(target, fixes, "live")
            if not verdict.holds:
                why = verdict.reasons[0].message if verdict.reasons else "Some turns are not reached."
                return f"After the model's own replies, {target.rule.id} is not shown to hold. {why} {LIVE_ADVICE}"
        return None


def _weak_questions(target: FixTarget, trials: pd.DataFrame) -> list[int]:
    """Return the numbers of the rule's questions on which these trials fall short of the required adherence."""
    applicable = trials[(trials["arm"] == target.arm) & (trials["acted"] != 0)]
    rates = applicable["obeyed"].fillna(0).groupby(as_written(applicable)).mean()
    numbered = enumerate(target.rule.questions, 1)
    return [number for number, question in numbered if rates.get(question, 1) < target.required - ROUNDING]


def _adherence_by_cell(target: FixTarget, trials: pd.DataFrame) -> Iterator[tuple[Cell, float]]:
    """Yield each cell's adherence among the replies that the rule applies to. One with no verdict counts as broken."""
    applicable = trials[(trials["arm"] == target.arm) & (trials["acted"] != 0)]
    for cell, group in applicable.groupby("cell", sort=False):
        assert isinstance(cell, Cell)
        yield cell, group["obeyed"].fillna(0).mean()


def _weak_cells(target: FixTarget, trials: pd.DataFrame) -> list[Cell]:
    """Return the cells in which these trials fall short of the required adherence."""
    return [
        cell
        for cell, adherence in _adherence_by_cell(target, trials)
        if adherence < target.required - ROUNDING
    ]


def _idle_cells(target: FixTarget, trials: pd.DataFrame) -> list[Cell]:
    """Return the cells in which the model meets `applies`, or calls tools, under half as often as in the run."""
    by_cell = trials[trials["arm"] == target.arm].groupby("cell", sort=False)
    rates = by_cell["acted" if target.rule.applies else "called"].mean().to_dict()
    return [
        cell for cell, original_rate in target.action_rates.items() if rates.get(cell, 1) < original_rate / 2
    ]


def _why_unconfirmed(gain: Gain | None) -> str:
    if gain is None:
        return "No held-out trial could be run."
    return (
        f"On held-out trials it took the rule from {rate_label(gain.before)} to {rate_label(gain.after.value)}: "
        f"{points_interval(gain.change)} points, which may be chance."
    )
