"""Puts a suite and a model together, and refuses what cannot run, before any model is called."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.errors import InputError
from attnprobe_harness.prompts.placement import UnfitError
from attnprobe_harness.runs.planning.planner import grid
from attnprobe_harness.runs.planning.requests import ReplySettings
from attnprobe_harness.runs.planning.window import Window
from attnprobe_harness.spec.sampling import Sampling
from attnprobe_harness.spec.suite import Suite
from attnprobe_harness.store.meta import Meta, describe_model
from attnprobe_harness.trials.arms import ARMS
from attnprobe_harness.trials.arms.core import SWEEP
from attnprobe_harness.trials.case import Case, Condition, by_context, condition_label
from attnprobe_harness.trials.filler_contexts import FillerContexts

MAX_TRIALS = 2_000_000
SMALL_WINDOW = 8000
UNFIT_SHOWN = 6


class Plan:
    def __init__(self, suite: Suite, target: Target, skip_unfit: bool = False, controls: bool = True) -> None:
        self.suite, self.target, self.settings = suite, target, ReplySettings.of(suite, target)
        _refuse_nonsense(suite, self.settings.sampling)
        self.warnings = [*target.warnings, *_doubts(suite, target)]
        self.source = FillerContexts(suite, target.tokenizer, self.settings.key)
        self.window = Window(suite, target, self.source, self.settings)
        self.lengths = sorted({self.window.largest if n == "max" else n for n in suite.lengths})
        conditions = self._fitting(grid(suite, self.lengths, controls), skip_unfit)
        cases = (case for n in range(suite.repeats) for c in conditions for case in self.source.cases(c, n))
        self.cases = sorted(cases, key=_cache_order)
        self.fillers = self.source.distinct_fillers(by_context(self.cases))
        if (distinct := len(set(self.fillers))) < suite.repeats:
            self.warnings.append(
                f"The {suite.repeats:,} repeats read only {distinct:,} different fillers, and those that share one "
                "count as one. Give the filler more documents, or split the long ones."
            )

    def description(self) -> Meta:
        suite, model = self.suite, vars(describe_model(self.target))
        has_role = suite.filler_role != "system" or self.target.tokenizer.has_system_role
        role = suite.filler_role if has_role else "user"
        axes: dict[str, Any] = {"lengths": self.lengths, "depths": suite.swept_depths}
        return Meta(
            **model, **axes, suite=suite, role=role, fillers=self.fillers, depth_unit=suite.depth_unit
        )

    def _fitting(self, conditions: Iterable[Condition], skip_unfit: bool) -> list[Condition]:
        fit, unfit = [], defaultdict(list)
        for c in conditions:
            try:
                self.window.check(c)
                fit.append(c)
            except UnfitError as error:
                unfit[str(error)].append(condition_label(c.rule.id, c.arm, c.cell, self.suite.depth_unit))
        if not unfit:
            return fit
        swept = {(c.rule.id, c.cell.length) for c in fit if c.arm == SWEEP}
        summary = _describe_unfit(unfit, self.target.name)
        if not swept:
            raise InputError(f"{summary}\nNo cell is left to run. Change lengths or depths.")
        if not skip_unfit:
            raise InputError(f"{summary}\nChange lengths or depths, or pass --skip-unfit to leave them out.")
        self.warnings.append(f"{summary}\nThey are left out.")
        return [c for c in fit if c.arm.placed != "at each length" or (c.rule.id, c.cell.length) in swept]


def _refuse_nonsense(suite: Suite, sampling: Sampling) -> None:
    if suite.samples > 1 and sampling.greedy:
        raise InputError(
            f"samples: {suite.samples} greedy replies to one prompt would all be the same. "
            "Add sampling: {temperature: 0.7}, or raise repeats instead."
        )
    arms = Counter(arm.placed for arm in ARMS.values() if arm.wanted(suite))
    at_a_length = (
        len(suite.swept_depths) * max(len(suite.payloads), 1) * arms["in each cell"] + arms["at each length"]
    )
    cells = len(suite.lengths) * len(suite.noise_density) * at_a_length + len(suite.payloads) + 1
    trials = cells * sum(len(rule.questions) for rule in suite.rules) * suite.repeats * suite.samples
    if trials > MAX_TRIALS:
        raise InputError(f"The suite has {trials:,} trials, over the limit of {MAX_TRIALS:,}. Split it.")


def _doubts(suite: Suite, target: Target) -> Iterator[str]:
    if suite.moves == "none" and "depths" in suite.model_fields_set:
        yield "With moves: none the rule stays put, so depths is not used."
    if suite.reports == "inline" and suite.template and suite.self_report and not suite.self_report.template:
        yield "Inline self-reports do not use template. Give self_report a template too."
    for rule in suite.rules:
        if rule.quote and not rule.stands_alone(suite.system_prompt):
            yield (
                f"The quote of {rule.id} is part of a sentence. Where the rule is taken out, the rest "
                "stays behind and may still act as a rule. Quote the whole policy."
            )
    if target.window < SMALL_WINDOW:
        size = f"{target.name} has a window of {target.window:,} tokens"
        yield f"{size}. Under 8k, a sweep says little about long prompts."


def _cache_order(case: Case) -> tuple[int, bool, float, int, int]:
    """Shallowest first, so that the cached prefix only ever grows."""
    context, cell = case.context, case.context.cell
    return context.repeat, cell.length is not None, cell.noise_density or 0, context.trunk, context.fork


def _describe_unfit(by_cause: Mapping[str, list[str]], model: str) -> str:
    lines = [
        f"  {cells[0]}{f' and {len(cells) - 1} more' if len(cells) > 1 else ''}: {cause}"
        for cause, cells in list(by_cause.items())[:UNFIT_SHOWN]
    ]
    return "\n".join([f"{sum(map(len, by_cause.values()))} of the suite's cells cannot fit {model}:", *lines])
