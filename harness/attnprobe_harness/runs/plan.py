"""Puts a suite and a model together, and refuses what cannot run, before any model is called."""

from collections.abc import Iterator

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.over_filler import plan_filler
from attnprobe_harness.contexts.over_turns import plan_conversations
from attnprobe_harness.contexts.requests import ReplySettings, require_heads
from attnprobe_harness.contexts.slots import WHOLE_GRID, GridSubset
from attnprobe_harness.contexts.source import PlannedCases, part_of_a_sentence
from attnprobe_harness.errors import InputError
from attnprobe_harness.prompts.whole_prompt import dropped_rule
from attnprobe_harness.runs.case_selection import AdaptiveSelector, CaseSelector, GridSelector
from attnprobe_harness.runs.tool_support import obstacle_to_calls
from attnprobe_harness.store.meta import KnownTools, RunMeta, describe_model
from attnprobe_harness.trials.arms.core import RECALL, SWEEP
from attnprobe_harness.trials.case import Case

SMALL_WINDOW = 8000


class Plan:
    def __init__(
        self,
        suite: Suite,
        target: Target,
        skip_unfit: bool = False,
        controls: bool = True,
        adaptive: bool = False,
        slots: GridSubset = WHOLE_GRID,
        sampled: bool = False,
    ) -> None:
        """It is `sampled` where a planner of the caller's will pick from its cases, and leave no grid to map."""
        self.adaptive, self._sampled = adaptive, sampled
        if adaptive and (target.entry.logged or any(rule.rubric for rule in suite.rules)):
            raise InputError(
                "--adaptive decides from each verdict what to ask next, so it takes a model, and no judge's check."
            )
        self.suite, self.target, self.settings = suite, target, ReplySettings.of(suite, target)
        if suite.samples > 1 and self.settings.sampling.greedy and not target.entry.logged:
            raise InputError(
                f"samples: {suite.samples} greedy replies to one prompt would all be the same. "
                "Add sampling: {temperature: 0.7}, or raise repeats instead."
            )
        _refuse_unusable_fixes(suite, target)
        lay_out = plan_conversations if suite.conversations else plan_filler
        self.planned = planned = lay_out(suite, target, self.settings, skip_unfit, controls, slots)
        _refuse_dropped_rules(suite, planned)
        self.source, self.lengths, self.cases = (
            planned.source,
            planned.lengths,
            sorted(planned.cases, key=_cache_order),
        )
        if not suite.controls:
            self.cases = [case for case in self.cases if case.arm != RECALL]
        untestable = self.description().untestable.values()
        if not any(case.arm == SWEEP for case in self.cases):
            raise InputError(f"No trial is left to run. {' '.join(untestable)}")
        self.warnings = [*target.warnings, *_doubts(suite, target), *planned.warnings, *untestable]

    def selector(self) -> CaseSelector:
        entry = self.target.entry
        at_once = entry.concurrency if entry.served else 1
        return (
            AdaptiveSelector(self.cases, self.planned.fillers, at_once)
            if self.adaptive
            else GridSelector(self.cases)
        )

    def description(self) -> RunMeta:
        suite, planned = self.suite, self.planned
        has_role = suite.filler_role != "system" or self.target.tokenizer.has_system_role
        return RunMeta(
            **vars(describe_model(self.target)),
            suite=suite,
            role="history" if suite.conversations else suite.filler_role if has_role else "user",
            depth_unit=suite.depth_unit,
            lengths=self.lengths,
            depths=suite.swept_depths,
            fillers=planned.fillers,
            replayed=planned.replayed,
            not_applicable=dict(+planned.not_applicable),
            tools=KnownTools(
                offered=sorted(planned.tools),
                called=planned.called,
                obstacle=obstacle_to_calls(suite, self.target),
            ),
            adaptive="unfinished" if self.adaptive else None,
            sampled=self._sampled,
            idle={} if self._sampled else dict(_idle(suite, planned)),
        )


def _refuse_unusable_fixes(suite: Suite, target: Target) -> None:
    if suite.fixes and target.entry.logged:
        raise InputError("Logged replies were written without the suite's fixes. Replay the logs on a model.")
    if suite.is_steered and "steer" not in target.backend.abilities:
        raise InputError(
            f"A fix steers attention, which needs backend: transformers, and {target.name} has {target.entry.backend}."
        )
    if suite.is_steered and suite.reports:
        raise InputError("A self-report would be asked for without the steering. Remove self_report.")
    for fix in suite.fixes:
        if fix.steer and target.weights:
            require_heads(fix.steer, target.weights["shape"])


def _refuse_dropped_rules(suite: Suite, planned: PlannedCases) -> None:
    """Refuse fixes that take a rule out of the prompt, since its trials would then test nothing."""
    if not suite.fixes:
        return
    if rule := dropped_rule(suite, sorted(planned.source.system_prompts())):
        raise InputError(
            f"The fixes leave the rule {rule.id} out of the system prompt. Keep its words there, or give its new "
            f"ones under fixes, as {{rule: {rule.id}, wording: ...}}."
        )


def _idle(suite: Suite, planned: PlannedCases) -> Iterator[tuple[str, str]]:
    swept = {case.context.rule.id for case in planned.cases if case.arm == SWEEP}
    for rule in (rule for rule in suite.rules if rule.id not in swept):
        if rule.when and planned.not_applicable[rule.id]:
            yield rule.id, f"{rule.id} applies to no trial: no last message passes its when."
        elif suite.conversations:
            yield (
                rule.id,
                f"{rule.id} has no trial: no conversation reaches a turn or length at which to test it.",
            )


def _doubts(suite: Suite, target: Target) -> Iterator[str]:
    for rule in suite.rules:
        if rule.quote and suite.system_prompt and not rule.stands_alone(suite.system_prompt):
            yield part_of_a_sentence(rule)
    if 0 < target.window < SMALL_WINDOW:
        size = f"{target.name} has a window of {target.window:,} tokens"
        yield f"{size}. Under 8k, a sweep says little about long prompts."


def _cache_order(case: Case) -> tuple[int, bool, float, int, int]:
    """Shallowest first, so that the cached prefix only ever grows."""
    context, cell = case.context, case.context.cell
    return (
        context.repeat,
        cell.length_or_turn is not None,
        cell.noise_density or 0,
        context.prefix_id,
        context.shared_prefix_tokens,
    )
