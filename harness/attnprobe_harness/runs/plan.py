"""Puts a suite and a model together, and refuses what cannot run, before any model is called.

A case is one question in one prompt. The sweep's cases put a rule in a long prompt, and the control arms are the cases
that they are compared with, such as the same prompt without the rule. A `Target` is the model under test.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts import choose_source
from attnprobe_harness.contexts.plan_inputs import WHOLE_GRID, GridSubset, ReplySettings
from attnprobe_harness.contexts.requests import require_heads_exist
from attnprobe_harness.contexts.source import ContextSource, partial_quote_warning
from attnprobe_harness.errors import InputError
from attnprobe_harness.fixes.guard import ReplyGuard
from attnprobe_harness.prompts.system_prompt import dropped_rule
from attnprobe_harness.prompts.template_probing import SAMPLE_QUESTION, SAMPLE_TOOL, sample_call
from attnprobe_harness.prompts.tokenizer import Tokenizer
from attnprobe_harness.runs.case_selection import AdaptiveSelector, CaseSelector, GridSelector
from attnprobe_harness.scoring.tool_calls import extract_calls, extract_harmony_calls
from attnprobe_harness.scoring.toolset import Toolset, UnparsedError
from attnprobe_harness.store.meta import KnownTools, RunMeta, describe_model
from attnprobe_harness.trials.arms import RECALL, SWEEP
from attnprobe_harness.trials.case import Case

SMALL_WINDOW = 8000  # A model whose window is under this many tokens gets a warning.


class Plan:
    """A suite's cases for one model, in the order in which they run, with the source that builds their prompts."""

    def __init__(
        self,
        suite: Suite,
        target: Target,
        skip_unfit: bool = False,
        controls: bool = True,
        adaptive: bool = False,
        subset: GridSubset = WHOLE_GRID,
        sampled: bool = False,
        user: Target | None = None,
        guarded: Suite | None = None,
        skipped_rules: Sequence[Rule] = (),
    ) -> None:
        """Lay out the cases, or raise InputError.

        With `skip_unfit`, prompts that cannot fit the model are left out and not refused. Without `controls`, the
        control arms are left out. An `adaptive` plan runs only the cases that the verdicts so far call for. In a
        `sampled` one the caller runs only some cases, so the run is not expected to cover every length and depth.
        `subset` limits which repeats and rules are laid out.
        `user` is the model that the suite names to play the user. `guarded` has the checks by which the fixes prefill
        and retry, where those are not the checks that the trials are scored by. `skipped_rules` were taken out of
        the suite because they need a judge.
        """
        self.suite = suite
        self.target = target
        self.adaptive = adaptive
        self._sampled = sampled
        self._skipped_rules = skipped_rules
        self._guarded = guarded or suite
        if adaptive and (target.entry.logged or any(rule.rubric for rule in suite.rules)):
            raise InputError(
                "--adaptive decides from each verdict what to ask next, so it takes a model, and no judge's check."
            )
        self.settings = ReplySettings.of(suite, target, user)
        if suite.samples > 1 and self.settings.sampling.greedy and not target.entry.logged:
            raise InputError(
                f"samples: {suite.samples} greedy replies to one prompt would all be the same. "
                "Add sampling: {temperature: 0.7}, or raise repeats instead."
            )
        _refuse_unusable_fixes(suite, target)

        source_class = choose_source(suite, target)
        self.source = source_class(suite, target, self.settings, subset)
        self.planned = self.source.lay_out(skip_unfit=skip_unfit, controls=controls)
        _refuse_dropped_rules(suite, self.source)
        self.lengths = self.planned.lengths
        self.cases = sorted(self.planned.cases, key=_cache_order)
        if not suite.controls:
            self.cases = [case for case in self.cases if case.arm != RECALL]

        untestable = self.description().untestable.values()
        if not any(case.arm == SWEEP for case in self.cases):
            raise InputError(f"No trial is left to run. {' '.join(untestable)}")
        self.warnings = [*target.warnings, *_warnings(suite, target), *self.planned.warnings, *untestable]

    @cached_property
    def guard(self) -> ReplyGuard:
        """Return what applies the suite's prefills and retries. This loads their checks."""
        return ReplyGuard(self._guarded)

    def selector(self) -> CaseSelector:
        """Return a new selector, which chooses the cases to run: all of them, or those of an adaptive sweep."""
        if not self.adaptive:
            return GridSelector(self.cases)
        entry = self.target.entry
        concurrency = entry.concurrency if entry.served else 1
        return AdaptiveSelector(self.cases, self.planned.fillers, concurrency)

    def description(self) -> RunMeta:
        """Return what a run folder stores about the plan."""
        suite, planned = self.suite, self.planned
        return RunMeta(
            **vars(describe_model(self.target)),
            suite=suite,
            role=self.source.context_role(),
            depth_unit=suite.depth_unit,
            lengths=self.lengths,
            depths=suite.swept_depths,
            fillers=planned.fillers,
            replayed=planned.replayed,
            not_applicable={rule_id: count for rule_id, count in planned.not_applicable.items() if count},
            tools=KnownTools(
                offered=sorted(planned.offered_tools),
                called=planned.called_tools,
                obstacle=obstacle_to_calls(suite, self.target),
            ),
            adaptive="unfinished" if self.adaptive else None,
            sampled=self._sampled,
            idle={} if self._sampled else self._reasons_for_no_trial(),
            skipped_rules={rule.id: rule.wording for rule in self._skipped_rules},
        )

    def _reasons_for_no_trial(self) -> dict[str, str]:
        """Return, for each rule that has no trial in the sweep, a sentence that says why."""
        swept_rule_ids = {case.context.rule.id for case in self.planned.cases if case.arm == SWEEP}
        reasons = {}
        for rule in self.suite.rules:
            if rule.id in swept_rule_ids:
                continue
            if rule.when and self.planned.not_applicable[rule.id]:
                reasons[rule.id] = f"{rule.id} applies to no trial: no last message passes its when."
            elif reason := self.source.why_no_trial(rule):
                reasons[rule.id] = reason
        return reasons


def obstacle_to_calls(suite: Suite, target: Target) -> str | None:
    """Return why the suite cannot test this model's tool calls, as the end of a sentence, or None if it can."""
    if not suite.may_call_tools or not target.tokenizer.exact:
        return None
    if not target.tokenizer.traits.shows_tools:
        left_out = f"the chat template of {target.name} leaves the tools out of the prompt"
        if not target.entry.served:
            return f"{left_out}. Use a model that takes tools."
        if not any(rule.reads_calls for rule in suite.rules):  # Asking the server costs two requests.
            return f"{left_out}. Run a suite with that rule, to ask the server whether it offers them."
        # A server may have another template, or its own way to offer tools.
        why_not = target.why_tools_are_not_offered()
        return f"{left_out}, and {why_not}" if why_not else None
    if not target.entry.served and not _notices_calls(target.tokenizer):
        return f"{target.name} writes them in a form that attnprobe cannot read. Run it behind a server that can."
    return None


def _notices_calls(tokenizer: Tokenizer) -> bool:
    """Return False if a call that is written as the chat template writes it would be taken for plain text."""
    with_tool = tokenizer.with_tools([SAMPLE_TOOL])
    text = with_tool.as_written([SAMPLE_QUESTION], sample_call("call00001"))
    if not text or with_tool.parse_reply(text, ""):
        return True
    try:
        return bool(extract_harmony_calls(text)[1] or extract_calls(text, Toolset(["find_weather"]))[1])
    except UnparsedError:
        return True  # Such a reply gets no verdict, so it cannot pass for obeyed.


def _refuse_unusable_fixes(suite: Suite, target: Target) -> None:
    """Raise InputError if the suite has fixes that cannot be applied on this model."""
    if suite.fixes and target.entry.logged:
        raise InputError("Logged replies were written without the suite's fixes. Replay the logs on a model.")
    if suite.is_steered and "steer" not in target.backend.abilities:
        raise InputError(
            f"A fix steers attention, which needs backend: transformers, and {target.name} has {target.entry.backend}."
        )
    if suite.self_report_mode and (suite.is_steered or suite.guards_replies):
        raise InputError(
            "A self-report would be asked for without the steering, prefill or retry. Remove self_report."
        )
    if any(entry.prefill for entry in suite.fixes) and (cause := target.why_no_prefill()):
        raise InputError(f"A fix starts the reply for the model, and {target.name} cannot do that: {cause}")
    for fix in suite.fixes:
        if fix.steer and target.weights:
            require_heads_exist(fix.steer, target.weights["shape"])


def _refuse_dropped_rules(suite: Suite, source: ContextSource) -> None:
    """Raise InputError if the fixes take a rule out of the prompt, since its trials would then test nothing."""
    if not suite.fixes:
        return
    if rule := dropped_rule(suite, sorted(source.system_prompts())):
        raise InputError(
            f"The fixes leave the rule {rule.id} out of the system prompt. Keep its words there, or give its new "
            f"ones under fixes, as {{rule: {rule.id}, wording: ...}}."
        )


def _warnings(suite: Suite, target: Target) -> Iterator[str]:
    """Yield the warnings that apply whatever the source of the contexts is."""
    for rule in suite.rules:
        if rule.quote and rule.matches_in(suite.system_prompt) and not rule.stands_alone(suite.system_prompt):
            yield partial_quote_warning(rule)
    if retries := max((entry.retry.times for entry in suite.fixes if entry.retry), default=0):
        yield (
            f"A fix retries, so a reply may take up to {retries + 1} requests. Estimates count one, and the limits on "
            "cost and tokens count all."
        )
    if 0 < target.window < SMALL_WINDOW:
        yield (
            f"{target.name} has a window of {target.window:,} tokens. "
            "Under 8k, a sweep says little about long prompts."
        )


def _cache_order(case: Case) -> tuple[int, bool, float, int, int]:
    """Return a sort key that keeps a prefix's cases together, shallowest first, so that its cache only grows."""
    context, cell = case.context, case.context.cell
    return (
        context.repeat,
        cell.length_or_turn is not None,
        cell.noise_density or 0,
        context.prefix_id,
        context.shared_prefix_tokens,
    )
