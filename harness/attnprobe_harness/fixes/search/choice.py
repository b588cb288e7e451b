"""Races the candidates for one rule. Each round takes more fillers, and only the better half goes on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from attnprobe_harness.fixes.result import Tried
from attnprobe_harness.fixes.search.aims import FixTarget
from attnprobe_harness.fixes.search.candidates import Candidate
from attnprobe_harness.fixes.search.pairs import occasion_effects, with_occasions
from attnprobe_harness.fixes.search.trying import Fixes, Trying
from attnprobe_harness.report.fix_output import harm_line
from attnprobe_harness.report.labels import rate_label
from attnprobe_harness.stats.intervals import ROUNDING

WORTH_PROVING = 0.1  # the least gain
EQUALLY_GOOD = 0.05
EQUALLY_CHEAP = 3  # tokens


@dataclass(frozen=True, slots=True, eq=False)
class Runner:
    candidate: Candidate
    record: Tried

    @property
    def rate(self) -> float:
        return self.record.adherence or 0.0


class Race:
    def __init__(self, trying: Trying, aim: FixTarget, base: Fixes) -> None:
        """Each candidate is tried on top of `base`: the suite's own fixes, and those of earlier rules."""
        self._trying, self._aim, self._base = trying, aim, base
        self._rounds = trying.sides.effort.rounds
        self.unfixed = 0.0  # the adherence under `base` alone

    def winner(self, runners: Sequence[Runner]) -> Runner | None:
        """The best that harms nothing. Every runner's record says what became of it."""
        left = list(runners)
        while leader := self._leader(left):
            self._trying.announce(
                f"{self._aim.rule.id}: checking that '{leader.candidate.name}' harms nothing"
            )
            fixes = leader.candidate.added_to(self._base)
            effects = self._trying.side_effects("choose", self._base, fixes, [self._aim])
            if not (harm := [effect for effect in effects if effect.harmed]):
                return leader
            leader.record.fate, leader.record.reason, leader.record.harm = "rejected", harm_line(harm), harm
            left.remove(leader)
        return None

    def _leader(self, runners: list[Runner]) -> Runner | None:
        running = runners
        for count in self._rounds:
            if not running:
                return None
            self._trying.announce(
                f"{self._aim.rule.id}: {count} repeats each for the candidates left: {len(running):,}"
            )
            running = self._promising(running, count)
            ranked = _best_first(running)
            kept = 1 if count == self._rounds[-1] else max(math.ceil(len(running) / 2), 2)
            for runner in ranked[kept:]:
                as_good = runner.rate >= ranked[kept - 1].rate - EQUALLY_GOOD - ROUNDING
                runner.record.reason = (
                    "Others did as well, and cost no more." if as_good else "Others did better."
                )
            running = [runner for runner in running if runner in ranked[:kept]]
        return running[0] if running else None

    def _promising(self, runners: list[Runner], count: int) -> list[Runner]:
        trying, aim = self._trying, self._aim
        wanted = trying.wants("choose", aim.rule.id, aim.cells, [aim.arm], count)
        promising, first_with = [], dict[tuple[str, ...], str]()
        for runner in runners:
            record, fixes = runner.record, runner.candidate.added_to(self._base)
            try:
                pairs = trying.pairs("choose", self._base, fixes, wanted)
            except trying.bench.target.backend.unsupported_errors as error:
                # Only the loaded model tells whether its keys can move.
                if not runner.candidate.fix.steer:
                    raise
                record.reason = str(error)
                continue
            if not (scored := with_occasions(pairs)).empty:
                self.unfixed = record.unfixed = float(scored["obeyed"].fillna(0).mean())
                record.adherence = float(scored["obeyed_after"].fillna(0).mean())
            record.trials = len(scored)
            record.fate, record.run = "dropped", trying.bench.name("choose", fixes)
            # The first round has too few trials to hold a candidate against the original.
            least = {self._rounds[0]: ROUNDING, self._rounds[-1]: self.unfixed + WORTH_PROVING - ROUNDING}
            twin = first_with.setdefault(tuple(pairs["request_id_after"].fillna("")), record.candidate)
            if pairs["request_id"].equals(pairs["request_id_after"]):
                record.fate, record.reason = "same prompts", "It leaves these prompts as they are."
            elif twin != record.candidate:  # it would take the place of a real rival
                record.fate = "same prompts"
                record.reason = f"In these cells it gives the same prompts as '{twin}'."
            elif harm := [one for one in occasion_effects(pairs) if one.harmed and (one.high or 0) < 0]:
                record.fate, record.reason, record.harm = "rejected", harm_line(harm), harm
            elif scored.empty and count == self._rounds[-1]:
                record.reason = "In no trial did the rule apply both with it and without it."
            elif not scored.empty and runner.rate < least.get(count, self.unfixed + ROUNDING):
                record.reason = f"It gains too little on the {rate_label(self.unfixed)} without it."
            else:
                promising.append(runner)
                continue
            for fault, words in (
                ("recital", "recite the rule"),
                ("degenerate", "loop, are garbled or hold no answer"),
            ):
                if faulty := int(pairs[f"{fault}_after"].eq(True).sum()):
                    record.reason += (
                        f" Of its {len(pairs):,} replies, {faulty:,} {words}, which counts as broken."
                    )
        return promising


def _best_first(runners: list[Runner]) -> list[Runner]:
    """Among equals: the fewest tokens, then one that keeps the cache, then one that any backend can apply."""
    left, ranked = list(runners), []
    while left:
        best = max(runner.rate for runner in left)
        equals = [runner for runner in left if runner.rate >= best - EQUALLY_GOOD - ROUNDING]
        fewest = min(runner.record.added_tokens for runner in equals)
        cheap = (runner for runner in equals if runner.record.added_tokens <= fewest + EQUALLY_CHEAP)
        ranked.append(
            min(cheap, key=lambda one: (not one.candidate.keeps_cache, bool(one.candidate.fix.steer)))
        )
        left.remove(ranked[-1])
    return ranked
