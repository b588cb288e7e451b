"""Evaluates a set of fixes against a baseline: it picks the trials to run, pairs them, and measures side effects.

A target is a rule with the cells (prompt length and rule position, or turn) in which it did worst. A repeat is one
filler text or conversation. An arm is a kind of trial, such as the rule's own question (SWEEP) or one on which it must
not fire (COUNTER). A pair is one trial without the fixes and with them. `Stage` lists the stages.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import pandas as pd

from attnprobe_harness.analysis.pairing import worst_trial_of_each_case
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.fixes.result import SideEffect
from attnprobe_harness.fixes.search.holdout import HoldoutSplit, SearchEffort
from attnprobe_harness.fixes.search.paired_effects import (
    REPLY_FAULTS,
    fault_effects,
    harmful,
    less_answered_cells,
    ordinary_effects,
    pair_trials,
    rule_effects,
)
from attnprobe_harness.fixes.search.questions import QuestionSplit
from attnprobe_harness.fixes.search.reply_validity import ReplyValidity
from attnprobe_harness.fixes.search.targets import FixTarget, watched_cells
from attnprobe_harness.fixes.search.trial_runner import (
    SHORT_PROMPT,
    Fixes,
    Stage,
    TrialKey,
    TrialRunner,
    is_cut_off,
)
from attnprobe_harness.trials.arms import COUNTER, ORDINARY, RECALL, SWEEP
from attnprobe_harness.trials.case import is_planned, planned_case_id
from attnprobe_harness.trials.cell import Cell

RULE_ARMS = (SWEEP, COUNTER, RECALL)  # These arms ask a rule's own questions.
# In the stage `ordinary`, these ask built-in easy questions and a greeting, to show that the model still answers.
ORDINARY_ARMS = (ORDINARY, COUNTER)
ORDINARY_REPEATS_PER_CELL = 3


@dataclass(frozen=True, slots=True)
class CandidateEvaluator:
    """Measures what a set of fixes changes. Selection and validation both use it, each on its own repeats.

    Its methods compare the trials under `fixes` with those under `baseline`, which are the fixes that were there
    before. `being_fixed` are the targets whose adherence the new fixes are meant to raise.
    """

    suite: Suite
    runner: TrialRunner
    split: HoldoutSplit
    questions: QuestionSplit
    effort: SearchEffort
    targets: dict[str, FixTarget]  # Every rule has one, under its id, whether it is lost or not.
    validity: ReplyValidity
    hides_text: bool  # If true, no reason in fix.json may quote a message.

    def trial_keys(
        self, stage: Stage, rule_id: str, cells: Iterable[Cell], arms: Sequence[str], count: int | None = None
    ) -> set[TrialKey]:
        """Return the keys of `count` repeats in each cell and arm, by default of as many as the stage ever runs.

        The stage `choose` takes selection repeats, and any other takes held-out ones.
        """
        keys: set[TrialKey] = set()
        for cell, arm in product(cells, arms):
            if stage == "choose":
                repeats = self.split.selection_repeats(rule_id, cell, count or self.effort.rounds[-1])
            else:
                repeats = self.split.held_out_repeats(rule_id, cell, count or self.effort.held_out)
            keys.update(TrialKey(rule_id, arm, cell, repeat) for repeat in repeats)
        return keys

    def watched_keys(
        self,
        stage: Stage,
        targets: Iterable[FixTarget],
        being_fixed: Collection[FixTarget],
        arms: Sequence[str],
    ) -> set[TrialKey]:
        """Return the keys of the trials in which these targets are always checked for harm."""
        keys: set[TrialKey] = set()
        for target in targets:
            cells = {SHORT_PROMPT, *watched_cells(target, self.split)}
            if target in being_fixed:
                cells.update(target.cells)
            keys |= self.trial_keys(stage, target.rule.id, cells, arms)
        return keys

    def affected_targets(self, baseline: Fixes, fixes: Fixes) -> list[FixTarget]:
        """Return the targets whose prompts may change. With filler, a rule given as `text` has prompts of its own."""
        changed_ids = {entry.rule for entry in fixes if entry not in baseline}
        changes_a_quote = any(rule.quote for rule in self.suite.rules if rule.id in changed_ids)
        affects_all = self.suite.conversations or changes_a_quote or FixSet(fixes).replaces_system_prompt
        return [
            target
            for rule_id, target in self.targets.items()
            if target.cells and (affects_all or rule_id in changed_ids)
        ]

    def pairs(self, stage: Stage, baseline: Fixes, fixes: Fixes, keys: set[TrialKey]) -> pd.DataFrame:
        """Run the trials under the baseline and under the fixes, and return them as a table of pairs."""
        before = self.validity.annotate(self.runner.run(stage, baseline, keys), fixes)
        after = self.validity.annotate(self.runner.run(stage, fixes, keys), fixes)
        return pair_trials(_one_row_per_case(before), _one_row_per_case(after))

    def longest_pairs(self, stage: Stage, baseline: Fixes, fixes: Fixes, keys: set[TrialKey]) -> pd.DataFrame:
        """Return the pairs, asked again with more room if a low `max_tokens` cut a reply off."""
        pairs = self.pairs(stage, baseline, fixes, keys)
        if self.runner.has_stage("longer") and is_cut_off(pairs, "_after").any():
            longer = self.pairs("longer", baseline, fixes, keys)
            return longer[~self.questions.in_held_out(longer)] if stage == "choose" else longer
        return pairs

    def ordinary_pairs(
        self, baseline: Fixes, fixes: Fixes, target: FixTarget, cells: Sequence[Cell]
    ) -> pd.DataFrame:
        """Return the held-out pairs that ask ordinary questions in these cells and in the short prompt."""
        keys = self.trial_keys("prove", target.rule.id, [SHORT_PROMPT, *cells], ORDINARY_ARMS)
        return self.pairs("ordinary", baseline, fixes, keys)

    def side_effects(
        self, stage: Stage, baseline: Fixes, fixes: Fixes, being_fixed: Collection[FixTarget]
    ) -> list[SideEffect]:
        """Return the side effects in the watched cells. Ordinary questions are asked only if nothing else is harmed."""
        affected = self.affected_targets(baseline, fixes)
        keys = self.watched_keys(stage, affected, being_fixed, RULE_ARMS)
        effects = self._rule_question_effects(stage, baseline, fixes, keys, being_fixed)
        if harmful(effects):
            return effects
        ordinary_keys = self.watched_keys(stage, affected, being_fixed, ORDINARY_ARMS)
        ordinary_pairs = self.pairs("ordinary", baseline, fixes, ordinary_keys)
        return [*effects, *ordinary_effects(ordinary_pairs, being_fixed)]

    def side_effects_in_cell(
        self, baseline: Fixes, fixes: Fixes, target: FixTarget, cell: Cell, being_fixed: Collection[FixTarget]
    ) -> list[SideEffect]:
        """Return the side effects in one cell of one rule, on all of its held-out repeats."""
        keys = self.trial_keys("prove", target.rule.id, [cell], RULE_ARMS)
        effects = self._rule_question_effects("prove", baseline, fixes, keys, being_fixed=())
        ordinary_pairs = self.ordinary_pairs(baseline, fixes, target, [cell])
        return [*effects, *ordinary_effects(ordinary_pairs, being_fixed, [cell])]

    def less_answered_cells(self, baseline: Fixes, fixes: Fixes, target: FixTarget) -> list[Cell]:
        """Ask a few ordinary questions in every cell, and return the cells where the fixes get fewer answered."""
        keys = self.trial_keys(
            "prove", target.rule.id, target.adherence, ORDINARY_ARMS, ORDINARY_REPEATS_PER_CELL
        )
        return less_answered_cells(self.pairs("ordinary", baseline, fixes, keys))

    def _rule_question_effects(
        self,
        stage: Stage,
        baseline: Fixes,
        fixes: Fixes,
        keys: set[TrialKey],
        being_fixed: Collection[FixTarget],
    ) -> list[SideEffect]:
        """Return the side effects on the replies to the rules' own questions."""
        has_secrets = self.validity.has_secrets
        pairs = self.pairs(stage, baseline, fixes, keys)
        # The model can copy its answer to a question that an example asks, which would hide a fall on the others.
        examples = FixSet(fixes).example_messages(self.suite.rules)
        is_in_example = pairs["question"].isin([message["content"] for message in examples])
        on_verdicts = rule_effects(pairs[~is_in_example], being_fixed)
        on_faults = list(fault_effects(pairs, has_secrets))
        # A loop, a recital or a leak may come after the point where a reply was cut off.
        if is_cut_off(pairs, "_after").any() and not harmful(on_verdicts + on_faults):
            on_faults = list(fault_effects(self.longest_pairs(stage, baseline, fixes, keys), has_secrets))
        return on_verdicts + on_faults


def _one_row_per_case(trials: pd.DataFrame) -> pd.DataFrame:
    """Return annotated trials that can be paired, although a live turn may take other steps with a fix than without."""
    if trials["case_id"].map(is_planned).all():
        return trials
    # A fault or an action in any step belongs to the whole turn.
    by_turn = trials.groupby(trials["case_id"].map(planned_case_id))
    in_any_step = by_turn[[*REPLY_FAULTS, "called"]].transform("max")
    return worst_trial_of_each_case(
        trials.assign(**{str(name): values for name, values in in_any_step.items()})
    )
