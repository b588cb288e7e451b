"""The steps of `attnprobe fix`: propose candidates, select one for each lost rule, validate them, write the result.

A lost rule is one that the model stops obeying in a run, and a candidate is one change that may fix it. A `FixTarget`
is a rule with the cells (prompt length and rule position, or turn) in which it did worst. The repeats (filler texts or
conversations) are split into those that select a winner and those held out to validate it.
"""

import sys
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.errors import InputError, RunStopped
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.fixes.kinds.base import Exchange, SearchHints
from attnprobe_harness.fixes.result import CandidateRecord, FixResult
from attnprobe_harness.fixes.search.candidates import (
    Candidate,
    best_bias,
    likeliest_first,
    most_attentive_heads,
    proposed_candidates,
    user_prompt_candidate,
)
from attnprobe_harness.fixes.search.examples import ExampleWriter, UserExample, user_examples_for
from attnprobe_harness.fixes.search.holdout import SearchEffort
from attnprobe_harness.fixes.search.outcomes import SearchHistory, write_result
from attnprobe_harness.fixes.search.rewording import Approver, approved_rewordings
from attnprobe_harness.fixes.search.search_context import RunToFix, SearchContext, build_search_context
from attnprobe_harness.fixes.search.successive_halving import Contender, SuccessiveHalving
from attnprobe_harness.fixes.search.targets import FixTarget
from attnprobe_harness.fixes.search.trial_runner import SHORT_PROMPT, Fixes
from attnprobe_harness.fixes.search.validation import HoldoutValidator
from attnprobe_harness.prompts.system_prompt import whole_system_prompt
from attnprobe_harness.report.labels import rate_label
from attnprobe_harness.runs.executor import Executor
from attnprobe_harness.stats.differences import MIN_FILLERS_FOR_TEST
from attnprobe_harness.stats.intervals import ROUNDING
from attnprobe_harness.trials.arms import SWEEP

# A winner with less adherence is seldom shown to hold on the held-out trials, so a second kind is tried on top.
# With a higher limit, one lucky reply would be enough to add a useless change.
ENOUGH_ALONE = 0.9


@dataclass(frozen=True, slots=True)
class SearchOptions:
    """What the user asked the search to work on, and to try."""

    rule_ids: Collection[str]
    user_prompts: Mapping[str, str]  # These are whole system prompts, as `read_user_prompts` returns them.
    user_examples: Sequence[UserExample]
    may_steer: bool  # If true, candidates may change the model's attention as well as the prompt.
    rewriter: Target | None  # This model proposes rewordings of the lost rules.
    approve: Approver | None  # This asks the user whether a rewording may be tried.
    effort: SearchEffort


def fix_run(
    run: RunToFix,
    options: SearchOptions,
    executor: Executor,
    announce: Callable[[str], None],
    progress_display: AbstractContextManager[object],
) -> FixResult:
    """Search for fixes to a run's lost rules, write fix.json and the files that apply them, and return the result.

    `announce` is told of each step. `progress_display` is entered only once the user has been asked about any
    rewordings. If the run stops early, what was tried so far is written before RunStopped is raised.
    """
    with ExitStack() as stack:
        in_examples = [example.user for example in options.user_examples]
        context = build_search_context(run, options.rule_ids, in_examples, options.effort, executor, stack)
        lost_rules = [target.rule for target in context.lost]
        user_candidates = [
            user_prompt_candidate(name, text, run.suite, context.system_prompts, lost_rules)
            for name, text in options.user_prompts.items()
        ]
        user_examples = {
            rule.id: user_examples_for(rule, options.user_examples, context) for rule in lost_rules
        }
        if not lost_rules and (user_candidates or options.user_examples or options.rewriter):
            warnings.warn(
                "No rule is shown to be lost, so no other prompt or wording was tried.", stacklevel=2
            )
        search = FixSearch(context, executor, user_candidates, user_examples, options.may_steer, announce)
        try:
            rewordings = {}
            if options.rewriter:
                rewordings = approved_rewordings(context, options.rewriter, options.approve, executor)
                executor.unload()
            with progress_display:
                search.run(rewordings)
        except RunStopped:
            write_result(context, search.history)
            raise
        return write_result(context, search.history)


class FixSearch:
    """Selects a fix for each lost rule in turn, and then validates the winners together."""

    def __init__(
        self,
        context: SearchContext,
        executor: Executor,
        user_candidates: Sequence[Candidate],
        user_examples: Mapping[str, Sequence[Exchange]],
        may_steer: bool,
        announce: Callable[[str], None],
    ) -> None:
        self.history = SearchHistory()
        self._context = context
        self._evaluator = context.evaluator
        self._user_candidates = user_candidates
        self._user_examples = user_examples
        self._executor = executor
        self._may_steer = may_steer
        self._announce = announce

    def run(self, rewordings: Mapping[str, Sequence[str]]) -> None:
        """Run the search, and record what it finds in `history`. `rewordings` are the approved ones, by rule id."""
        context = self._context
        baseline = self._evaluator.suite.fixes
        winners = []
        for target in context.lost:
            if winner := self._select(target, baseline, rewordings.get(target.rule.id, ())):
                baseline = winner.candidate.added_to(baseline)
                winners.append(winner)
        holding_ids = {rule_id for rule_id in context.findings if context.held_in_run(rule_id)}
        validator = HoldoutValidator(self._evaluator, context.lost, holding_ids, self._announce)
        self.history.validated = validator.validate(winners)

    def _select(self, target: FixTarget, baseline: Fixes, rewordings: Sequence[str]) -> Contender | None:
        """Return the best candidate for one rule on top of the `baseline` fixes, or None if none helps."""
        if reason := self._why_too_few_repeats(target):
            self.history.no_winner_reasons[target.rule.id] = reason
            return None
        candidates = self._propose(target, baseline, rewordings)
        contenders = self._contenders(target, candidates, baseline)
        halving = SuccessiveHalving(self._evaluator, target, baseline, self._announce)
        winner = halving.select(contenders)
        reason = (
            f"No candidate did clearly better than the {rate_label(halving.baseline_adherence)} without it."
        )
        if halving.baseline_adherence >= target.required and self._evaluator.questions.held_out_count(
            target.rule
        ):
            reason += " That is on the questions that are not held out. Add more like those on which the rule fails."
        self.history.no_winner_reasons[target.rule.id] = reason
        # A second kind may raise a winner that falls short, or undo the harm of the best that was rejected.
        rejected = [contender for contender in contenders if contender.record.fate == "rejected"]
        first = winner or max(rejected, key=lambda contender: contender.adherence, default=None)
        if first is None or (winner and winner.adherence >= max(target.required, ENOUGH_ALONE) - ROUNDING):
            return winner
        self._announce(f"{target.rule.id}: trying a second change on top of '{first.candidate.name}'")
        stacked = filter(None, (candidate.stacked_on(first.candidate) for candidate in candidates))
        halving = SuccessiveHalving(self._evaluator, target, baseline, self._announce, to_beat=winner)
        better = halving.select(self._contenders(target, list(stacked), baseline))
        if better and winner:
            winner.record.reason = "It did better with a second change on top."
        return better or winner

    def _contenders(
        self, target: FixTarget, candidates: Sequence[Candidate], baseline: Fixes
    ) -> list[Contender]:
        """Record the candidates in `history`, and return those that can be tried."""
        contenders = [self._contender(target, candidate, baseline) for candidate in candidates]
        self.history.candidates += [contender.record for contender in contenders]
        return [contender for contender in contenders if not contender.record.reason]

    def _why_too_few_repeats(self, target: FixTarget) -> str | None:
        """Return why the target's cells have too few distinct repeats to select and validate a fix, or None."""
        split = self._evaluator.split
        selection: set[int] = set()
        held_out: set[int] = set()
        for cell in target.cells:
            selection.update(split.selection_repeats(target.rule.id, cell, MIN_FILLERS_FOR_TEST))
            held_out.update(split.held_out_repeats(target.rule.id, cell, MIN_FILLERS_FOR_TEST))
        if selection and len(held_out) >= MIN_FILLERS_FOR_TEST:
            return None
        if self._context.run.tables.meta.replayed:
            needed = "conversations that differ before the place where it fails"
            advice = "Add conversations."
        else:
            needed = "fillers that differ where it fails"
            advice = "Give the filler more documents."
        return (
            f"Nothing was tried. Validation takes {MIN_FILLERS_FOR_TEST} {needed}, and the choice as many others. "
            f"There are {len(held_out):,} and {len(selection):,}. {advice}"
        )

    def _propose(self, target: FixTarget, baseline: Fixes, rewordings: Sequence[str]) -> list[Candidate]:
        """Return the candidates for one rule, with the likeliest first."""
        explanation = self._context.explanations.get(target.rule.id)
        is_by_turn = bool(target.cells[0].turn)
        suite, rule = self._evaluator.suite, target.rule
        short_replies = ExampleWriter(self._context, rule).write(self._executor)
        examples = {"your examples": self._user_examples[rule.id], "examples": short_replies.exchanges}
        # If the rule is forgotten, the fix must raise its recall, which no check on a reply does.
        can_check_every_reply = short_replies.is_about_every_reply and target.arm == SWEEP
        opening = rule.check.required_opening if can_check_every_reply and not rule.applies else None
        hints = SearchHints(
            wording=FixSet(baseline).reworded(target.rule).wording,
            is_quote=bool(target.rule.quote),
            holds_to_turn=target.kept_up_to if is_by_turn else None,
            holds_to_tokens=None if is_by_turn else target.kept_up_to,
            rewordings=rewordings,
            examples={name: exchanges for name, exchanges in examples.items() if exchanges},
            has_history=bool(suite.conversations) or suite.filler_role in ("history", "tool"),
            is_compacted=bool(suite.compact),
            can_check_every_reply=can_check_every_reply,
            opening=None if CANARY in (opening or "") else opening,
        )
        if self._may_steer:
            hints = self._with_steering_hints(hints, target.rule.id, baseline)
        candidates = [*proposed_candidates(target.rule.id, hints), *self._user_candidates]
        return likeliest_first(candidates, explanation)

    def _with_steering_hints(self, hints: SearchHints, rule_id: str, baseline: Fixes) -> SearchHints:
        """Return the hints with the bias and the heads that `explain` found.

        If it found no heads, take those that attend to the rule most in the short prompt.
        """
        runner = self._evaluator.runner
        keys = self._evaluator.trial_keys("choose", rule_id, [SHORT_PROMPT], [SWEEP])
        short_trials = runner.run("choose", baseline, keys)
        tensors = runner.tables("choose", baseline).tensors
        assert tensors is not None
        explanation = self._context.explanations.get(rule_id)
        explained_heads = explanation.design["heads"].get("top") if explanation else None
        return replace(
            hints,
            may_steer=True,
            best_bias=best_bias(explanation) if explanation else None,
            top_heads=explained_heads or most_attentive_heads(short_trials, tensors),
        )

    def _contender(self, target: FixTarget, candidate: Candidate, baseline: Fixes) -> Contender:
        """Start a candidate's record. If the candidate cannot be tried at all, the record already has a reason."""
        fixes = candidate.added_to(baseline)
        record = CandidateRecord(
            rule=target.rule.id,
            candidate=candidate.name,
            kind=candidate.kind.family,
            fix=candidate.entries[-1].as_data() if candidate.on_top_of else candidate.entry.as_data(),
            added_tokens=self._instruction_tokens(fixes) - self._instruction_tokens(baseline),
            keeps_cache=candidate.keeps_cache,
        )
        steering = candidate.entry.steer
        if steering and steering.near and (cause := self._context.run.model.why_keys_cannot_move):
            record.reason = f"This model's keys cannot be moved: {cause}."
        # Planning one repeat shows whether prompts can be built with these fixes.
        keys = self._evaluator.trial_keys("choose", target.rule.id, target.cells, [target.arm], count=1)
        try:
            self._evaluator.runner.plan(fixes, {(key.rule_id, key.repeat) for key in keys})
        except InputError as error:
            record.reason = str(error)
        return Contender(candidate, record)

    def _instruction_tokens(self, fixes: Fixes) -> int:
        """Return the tokens that the commonest system prompt and every other added text take with these fixes."""
        suite = self._evaluator.suite.model_copy(update={"fixes": fixes})
        system_prompt, _ = self._context.system_prompts.most_common(1)[0]
        longest_prompt = FixSet(fixes).draft("", suite.rules, tokens=sys.maxsize, turn=sys.maxsize)
        texts = [f"{reminder}\n\n" for reminder in longest_prompt.before_question]
        texts += [message["content"] for message in FixSet(fixes).example_messages(suite.rules)]
        texts += longest_prompt.prefills.values()
        texts.append(whole_system_prompt(suite, system_prompt))
        tokenizer = self._context.run.model.tokenizer
        return sum(len(tokenizer.encode(text).ids) for text in texts)
