"""Takes each lost rule through the choice, proves the winners together, and says what came of it."""

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from attnprobe_harness.analysis.findings.rule import RuleFindings
from attnprobe_harness.analysis.notes import KINDS_SHOWN_BY_THE_MAP
from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.errors import InputError
from attnprobe_harness.explain.explanation import Explanation
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.fixes.kinds.base import SearchHints
from attnprobe_harness.fixes.result import RuleFix, Tried
from attnprobe_harness.fixes.search.aims import SHORT, FixTarget
from attnprobe_harness.fixes.search.candidates import (
    Candidate,
    best_bias,
    likeliest_first,
    proposed_candidates,
    reading_heads,
)
from attnprobe_harness.fixes.search.choice import Race, Runner
from attnprobe_harness.fixes.search.proof import Proof, Prover, Standing
from attnprobe_harness.fixes.search.trying import Fixes, Trying
from attnprobe_harness.prompts.whole_prompt import whole_system_prompt
from attnprobe_harness.report.labels import cell_label, rate_label
from attnprobe_harness.report.words.answers import where_it_fails
from attnprobe_harness.stats.differences import MIN_FILLERS_FOR_TEST
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.trials.arms.core import SWEEP

# These reasons are about the suite and its controls, which the proof does not test again.
LASTING = (
    "hidden_by_when",
    "passes_absent",
    "control_unknown",
    "disputed",
    "quote_missing",
    "early_turns_only",
    "untested_cells",
)
CELLS_NAMED = 3


@dataclass(frozen=True, slots=True)
class Options:
    files: Sequence[Candidate]  # the user's whole system prompts
    steer: bool
    rewordings: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by rule


def needs_a_fix(found: RuleFindings, aim: FixTarget) -> bool:
    """No candidate makes a rule fire less, so overreach alone is not worked on."""
    verdict = found.verdict
    if not aim.cells:
        return False
    if any(reason.outcome == "fails" and reason.kind != "overreach" for reason in verdict.reasons):
        return True
    return verdict.outcome == "undecided" and aim.is_lost(aim.cells[0])


def _holds(found: RuleFindings) -> bool | None:
    return {"holds": True, "fails": False, "undecided": None}[found.verdict.outcome]


class Search:
    def __init__(
        self,
        trying: Trying,
        target: Target,
        meta: RunMeta,
        system_prompt: str,
        found: Sequence[RuleFindings],
        named: Collection[str],
        explained: Mapping[str, Explanation],
    ) -> None:
        """`found` is what the run says of every rule, and `named` are those that were asked for."""
        self._trying, self._target, self._meta, self._system_prompt = trying, target, meta, system_prompt
        self._found, self._named, self._explained = found, named, explained
        asked_for = (one for one in found if one.rule_id in named)
        self.lost = [aim for one in asked_for if needs_a_fix(one, aim := trying.aims[one.rule_id])]
        self.tried: list[Tried] = []
        self.proof: Proof | None = None  # until the search has ended
        self._why_none: dict[str, str] = {}

    def run(self, options: Options) -> None:
        base, winners = self._trying.suite.fixes, list[Runner]()
        for aim in self.lost:
            if cause := self._why_unprovable(aim):
                self._why_none[aim.rule.id] = cause
                continue
            runners = [self._runner(aim, one, base) for one in self._candidates(aim, base, options)]
            self.tried += [runner.record for runner in runners]
            race = Race(self._trying, aim, base)
            if winner := race.winner([runner for runner in runners if not runner.record.reason]):
                base = winner.candidate.added_to(base)
                winners.append(winner)
            self._why_none[aim.rule.id] = (
                f"No candidate did clearly better than the {rate_label(race.unfixed)} without it."
            )
        self.proof = Prover(self._trying, self.lost, self._holding).prove(winners)

    @property
    def _holding(self) -> set[str]:
        return {found.rule_id for found in self._found if _holds(found)}

    def outcomes(self) -> Iterator[RuleFix]:
        for found in self._found:
            aim, holds = self._trying.aims[found.rule_id], _holds(found)
            standing = self.proof.standings.get(aim.rule.id) if self.proof else None
            if holds and standing and not standing.holds:  # it was fine until another rule was fixed
                yield RuleFix(
                    aim.rule.id, "nothing to fix", holds=standing.holds, reason=self._standing_line(standing)
                )
            elif aim.rule.id not in self._named:
                continue
            elif aim not in self.lost:
                yield RuleFix(aim.rule.id, "nothing to fix", holds=holds, reason=self._as_it_is(found))
            elif self.proof is None:
                yield RuleFix(
                    aim.rule.id, "unfinished", reason="The search stopped early. The same command goes on."
                )
            elif aim.rule.id in self.proof.gains:
                yield self._mended(aim, self.proof)
            else:
                cells = [cell.place() for cell in aim.cells]
                yield RuleFix(
                    aim.rule.id, "no fix found", holds=holds, reason=self._why_no_fix(aim), cells=cells
                )

    def _as_it_is(self, found: RuleFindings) -> str:
        step = found.verdict.reasons[0].step if found.verdict.outcome == "undecided" else ""
        return f"{where_it_fails(found, self._meta)} {step}".rstrip()

    def _why_unprovable(self, aim: FixTarget) -> str | None:
        sides, name = self._trying.sides, aim.rule.id
        choosing, proving = (
            len(
                {
                    repeat
                    for cell in aim.cells
                    for repeat in sides.repeats(side, name, cell, MIN_FILLERS_FOR_TEST)
                }
            )
            for side in (sides.choosing, sides.proving)
        )
        if choosing and proving >= MIN_FILLERS_FOR_TEST:
            return None
        kind = (
            "conversations that differ before the place where it fails"
            if self._meta.replayed
            else "fillers that differ where it fails"
        )
        more = "Add conversations." if self._meta.replayed else "Give the filler more documents."
        return (
            f"Nothing was tried. A proof takes {MIN_FILLERS_FOR_TEST} {kind}, and the choice as many others. "
            f"There are {proving:,} and {choosing:,}. {more}"
        )

    def _candidates(self, aim: FixTarget, base: Fixes, options: Options) -> list[Candidate]:
        trying, name = self._trying, aim.rule.id
        explained, by_turn = self._explained.get(name), bool(aim.cells[0].turn)
        hints = SearchHints(
            wording=FixSet(base).worded(aim.rule).wording,
            is_quote=bool(aim.rule.quote),
            holds_to_turn=aim.kept_up_to if by_turn else None,
            holds_to_tokens=None if by_turn else aim.kept_up_to,
            rewordings=options.rewordings.get(name, ()),
        )
        if options.steer:
            short = trying.bench.ask("choose", base, trying.wants("choose", name, [SHORT], [SWEEP]))
            tensors = trying.bench.tables("choose", base).tensors
            assert tensors is not None
            explained_heads = explained.design["heads"].get("top") if explained else None
            hints = replace(
                hints,
                may_steer=True,
                best_bias=best_bias(explained) if explained else None,
                top_heads=explained_heads or reading_heads(short, tensors),
            )
        return likeliest_first([*proposed_candidates(name, hints), *options.files], explained)

    def _runner(self, aim: FixTarget, candidate: Candidate, base: Fixes) -> Runner:
        """One that cannot be tried has a reason already."""
        fixes, fix = candidate.added_to(base), candidate.fix
        added = self._tokens(fixes) - self._tokens(base)
        record = Tried(
            aim.rule.id, candidate.name, candidate.kind.family, fix.as_data(), added, candidate.keeps_cache
        )
        if fix.steer and fix.steer.near and (cause := self._target.why_immovable):
            record.reason = f"This model's keys cannot be moved: {cause}."
        try:
            wanted = self._trying.wants("choose", aim.rule.id, aim.cells, [aim.arm], 1)
            self._trying.bench.plan(fixes, {(want.rule_id, want.repeat) for want in wanted})
        except InputError as error:
            record.reason = str(error)
        return Runner(candidate, record)

    def _tokens(self, fixes: Fixes) -> int:
        """Of the system prompt, and of every reminder."""
        suite = self._trying.suite.model_copy(update={"fixes": fixes})
        longest_prompt = FixSet(fixes).draft("", suite.rules, tokens=sys.maxsize, turn=sys.maxsize)
        texts = [f"{text}\n\n" for text in longest_prompt.before_question]
        texts.append(whole_system_prompt(suite, self._system_prompt))
        return sum(len(self._target.tokenizer.encode(text).ids) for text in texts)

    def _mended(self, aim: FixTarget, proof: Proof) -> RuleFix:
        name, chosen = aim.rule.id, [one for one in self.tried if one.fate == "chosen"]
        gain, standing, own = (
            proof.gains[name],
            proof.standings[name],
            [one for one in chosen if one.rule == name],
        )
        holds, reason = standing.holds, self._standing_line(standing)
        if holds and (doubt := proof.doubts.get(name)):
            holds, reason = None, f"With the fix the rule is obeyed, but harm is not ruled out. {doubt}"
        (found,) = (one for one in self._found if one.rule_id == name)
        if holds and (lasting := [one.text for one in found.verdict.reasons if one.kind in LASTING]):
            holds, reason = (
                None,
                f"With the fix the check passes, but the run leaves that in doubt. {lasting[0]}",
            )
        return RuleFix(
            *(name, "fixed" if holds else "improved"),
            candidate=own[0].candidate
            if own
            else " and ".join(f"{one.candidate} ({one.rule})" for one in chosen),
            before=gain.before,
            after=gain.after.value,
            gain=gain.change.value,
            low=gain.change.low,
            high=gain.change.high,
            added_tokens=own[0].added_tokens if own else 0,
            after_low=gain.after.low,
            after_high=gain.after.high,
            holds=holds,
            reason=reason,
            cells=[cell.place() for cell in aim.cells],
            pairs=gain.pairs,
            fillers=gain.fillers,
            example=gain.example,
        )

    def _standing_line(self, standing: Standing) -> str:
        if standing.holds:
            return "With the fix, the rule holds in every cell of the grid."
        if standing.reasons and standing.reasons[0].kind not in KINDS_SHOWN_BY_THE_MAP:
            return f"With the fix: {standing.reasons[0].text}"
        labels = [cell_label(cell, self._meta) or "the short prompt" for cell in standing.weak_cells]
        more = f"; and {len(labels) - CELLS_NAMED:,} more" if len(labels) > CELLS_NAMED else ""
        places = f" at: {'; '.join(labels[:CELLS_NAMED])}{more}" if labels else " everywhere"
        if standing.holds is None:
            return f"The fresh trials are too few to show that it now holds{places}."
        return f"With the fix, the rule does not hold{places}."

    def _why_no_fix(self, aim: FixTarget) -> str:
        own = [
            one for one in self.tried if one.rule == aim.rule.id and one.fate in ("not confirmed", "rejected")
        ]
        lines = [f"'{one.candidate}' was {one.fate}. {one.reason}" for one in own[:CELLS_NAMED]]
        lines += [f"'{one.candidate}' was {one.fate} too." for one in own[CELLS_NAMED:]]
        return " ".join(lines) or self._why_none[aim.rule.id]
