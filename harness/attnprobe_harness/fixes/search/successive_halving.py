"""Selects the best candidate for one rule. Each round runs more repeats, and only the better half goes on.

A candidate is one change that may fix the rule. A repeat is one filler text or conversation, and the selection repeats
are those that are not held out for validation. A pair is one trial without the candidate and with it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pandas as pd

from attnprobe_harness.fixes.result import CandidateRecord, SideEffect
from attnprobe_harness.fixes.search.candidates import Candidate
from attnprobe_harness.fixes.search.evaluator import CandidateEvaluator
from attnprobe_harness.fixes.search.paired_effects import (
    action_effects,
    applicable_pairs,
    harmful,
    retry_counts,
)
from attnprobe_harness.fixes.search.targets import FixTarget
from attnprobe_harness.fixes.search.trial_runner import Fixes, TrialKey
from attnprobe_harness.report.fix_output import harm_line
from attnprobe_harness.report.labels import rate_label
from attnprobe_harness.stats.intervals import ROUNDING

LEAST_GAIN = 0.1  # A candidate that gains less in the last round is not worth validating.
ADHERENCE_TIE = 0.05  # Candidates whose adherence differs by no more are equally good.
TOKEN_TIE = 3  # Candidates whose added tokens differ by no more are equally cheap.
FAULT_PHRASES = {"recital": "recite the rule", "degenerate": "loop, are garbled or hold no answer"}


@dataclass(frozen=True, slots=True, eq=False)
class Contender:
    """A candidate, and its record in fix.json, which the search updates as it learns more."""

    candidate: Candidate
    record: CandidateRecord

    @property
    def adherence(self) -> float:
        """Return the adherence with the candidate in its latest round, or 0 if none was measured."""
        return self.record.adherence or 0.0

    def reject(self, harm: list[SideEffect]) -> None:
        """Record that the candidate is rejected because of this harm."""
        self.record.fate = "rejected"
        self.record.reason = harm_line(harm)
        self.record.harm = harm


class SuccessiveHalving:
    """Compares the candidates for one rule on the selection repeats."""

    def __init__(
        self,
        evaluator: CandidateEvaluator,
        target: FixTarget,
        baseline: Fixes,
        announce: Callable[[str], None],
        to_beat: Contender | None = None,
    ) -> None:
        """Each candidate is tried on top of `baseline`: the suite's own fixes, and the winners of earlier rules.

        If the candidates are stacked on a winner, that is `to_beat`, and they must gain on it.
        """
        self._to_beat = to_beat
        self.baseline_adherence = 0.0  # This is the latest adherence measured under `baseline` alone.
        self._evaluator = evaluator
        self._target = target
        self._baseline = baseline
        self._announce = announce
        self._rounds = evaluator.effort.rounds

    def select(self, contenders: Sequence[Contender]) -> Contender | None:
        """Return the best contender that harms nothing, or None. Each other one's record says why it lost."""
        remaining = list(contenders)
        while leader := self._run_rounds(remaining):
            self._announce(f"{self._target.rule.id}: checking that '{leader.candidate.name}' harms nothing")
            fixes = leader.candidate.added_to(self._baseline)
            harm = harmful(self._evaluator.side_effects("choose", self._baseline, fixes, [self._target]))
            if not harm:
                return leader
            leader.reject(harm)
            remaining.remove(leader)
        return None

    def _run_rounds(self, contenders: list[Contender]) -> Contender | None:
        """Return the contender that is left after the last round, or None if none gains enough."""
        for repeats in self._rounds:
            if not contenders:
                return None
            self._announce(
                f"{self._target.rule.id}: {repeats} repeats each for the candidates left: {len(contenders):,}"
            )
            promising = self._promising(contenders, repeats)
            places = 1 if repeats == self._rounds[-1] else max(math.ceil(len(promising) / 2), 2)
            contenders = _keep_best(promising, places)
        return contenders[0] if contenders else None

    def _promising(self, contenders: list[Contender], repeats: int) -> list[Contender]:
        """Run one round, and return the contenders that may still win. The others' records say why they cannot."""
        target = self._target
        keys = self._evaluator.trial_keys("choose", target.rule.id, target.cells, [target.arm], repeats)
        first_by_prompts: dict[tuple[str, ...], str] = {}  # This maps request ids to a candidate's name.
        promising = []
        for contender in contenders:
            pairs = self._measure(contender, keys)
            if pairs is None:
                continue
            request_ids = tuple(pairs["request_id_after"].fillna(""))
            first_with_same_prompts = first_by_prompts.setdefault(request_ids, contender.record.candidate)
            if self._eliminate(contender, pairs, repeats, first_with_same_prompts):
                contender.record.reason += _fault_remarks(pairs)
            else:
                promising.append(contender)
        return promising

    def _measure(self, contender: Contender, keys: set[TrialKey]) -> pd.DataFrame | None:
        """Run a contender's trials, record its adherence, and return the pairs, or None if the model cannot take it."""
        record, runner = contender.record, self._evaluator.runner
        fixes = contender.candidate.added_to(self._baseline)
        try:
            pairs = self._evaluator.pairs("choose", self._baseline, fixes, keys)
        except runner.model.backend.unsupported_errors as error:
            # Only the loaded model shows whether a fix that needs its weights can work on it.
            if not contender.candidate.needs_weights:
                raise
            record.reason = str(error)
            return None
        applicable = applicable_pairs(pairs)
        if not applicable.empty:
            self.baseline_adherence = float(applicable["obeyed"].fillna(0).mean())
            record.unfixed = self.baseline_adherence
            record.adherence = float(applicable["obeyed_after"].fillna(0).mean())
        record.trials = len(applicable)
        record.retries = retry_counts(applicable)
        record.fate = "dropped"  # This stands unless it is chosen, or is given a more exact fate.
        record.run = runner.folder_name("choose", fixes)
        return pairs

    def _eliminate(
        self, contender: Contender, pairs: pd.DataFrame, repeats: int, first_with_same_prompts: str
    ) -> bool:
        """Return whether this round rules the contender out, whatever its rivals did. If so, record the reason."""
        record = contender.record
        if pairs["request_id"].equals(pairs["request_id_after"]):
            record.fate = "same prompts"
            record.reason = "It leaves these prompts as they are."
        elif first_with_same_prompts != record.candidate:  # A duplicate would take the place of a real rival.
            record.fate = "same prompts"
            record.reason = f"In these cells it gives the same prompts as '{first_with_same_prompts}'."
        elif harm := [effect for effect in action_effects(pairs) if effect.harmed and (effect.high or 0) < 0]:
            contender.reject(harm)
        elif not record.trials and repeats == self._rounds[-1]:
            record.reason = "In no trial did the rule apply both with it and without it."
        elif record.trials and contender.adherence < self._least_adherence(repeats):
            rival = f"of '{self._to_beat.candidate.name}' alone" if self._to_beat else "without it"
            record.reason = f"It gains too little on the {rate_label(self._adherence_to_beat)} {rival}."
        else:
            return False
        return True

    @property
    def _adherence_to_beat(self) -> float:
        return self._to_beat.adherence if self._to_beat else self.baseline_adherence

    def _least_adherence(self, repeats: int) -> float:
        """Return the adherence that a contender needs to survive the round with this many repeats."""
        if repeats == self._rounds[-1]:
            # Near 100% there is no room for the whole of that gain.
            return min(self._adherence_to_beat + LEAST_GAIN, 1 if self._to_beat else math.inf) - ROUNDING
        # The first round has too few trials to compare with the baseline, so one success will do.
        if repeats == self._rounds[0]:
            return ROUNDING
        return self.baseline_adherence + ROUNDING


def _fault_remarks(pairs: pd.DataFrame) -> str:
    """Return a sentence, led by a space, for each fault that made some replies with the fix count as broken."""
    remarks = ""
    for fault, phrase in FAULT_PHRASES.items():
        count = int(pairs[f"{fault}_after"].eq(True).sum())
        if count:
            remarks += f" Of its {len(pairs):,} replies, {count:,} {phrase}, which counts as broken."
    if gave_up := int(pairs["gave_up_after"].eq(True).sum()):
        remarks += f" It gave up on {gave_up:,} of {len(pairs):,} replies, which counts as broken."
    return remarks


def _keep_best(contenders: list[Contender], places: int) -> list[Contender]:
    """Return the best `places` contenders in their original order, and record why the others lost."""
    ranked = _best_first(contenders)
    kept = ranked[:places]
    for loser in ranked[places:]:
        is_as_good = loser.adherence >= kept[-1].adherence - ADHERENCE_TIE - ROUNDING
        loser.record.reason = "Others did as well, and cost no more." if is_as_good else "Others did better."
    return [contender for contender in contenders if contender in kept]


def _best_first(contenders: list[Contender]) -> list[Contender]:
    """Rank by adherence.

    A tie goes to a change of the prompt alone, which works with any client and can be streamed. Then it goes to the
    fewest tokens, then to keeping the cache, and then to needing no weights.
    """

    def tokens(contender: Contender) -> float:
        retries = contender.record.retries
        return contender.record.added_tokens + (retries.extra_tokens / retries.replies if retries else 0)

    def drawbacks(contender: Contender) -> tuple[bool, bool]:
        return not contender.candidate.keeps_cache, contender.candidate.needs_weights

    unranked = list(contenders)
    ranked = []
    while unranked:
        best_adherence = max(rival.adherence for rival in unranked)
        tied = [rival for rival in unranked if rival.adherence >= best_adherence - ADHERENCE_TIE - ROUNDING]
        tied = [rival for rival in tied if not rival.candidate.acts_on_reply] or tied
        fewest_tokens = min(map(tokens, tied))
        cheapest = [rival for rival in tied if tokens(rival) <= fewest_tokens + TOKEN_TIE]
        best = min(cheapest, key=drawbacks)
        ranked.append(best)
        unranked.remove(best)
    return ranked
