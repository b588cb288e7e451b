"""Plans a suite whose prompts are filled to a length."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.filler import FillerContexts
from attnprobe_harness.contexts.requests import ReplySettings
from attnprobe_harness.contexts.slots import GridSubset
from attnprobe_harness.contexts.source import Applicable, PlannedCases, describe_unfit, refuse_too_many
from attnprobe_harness.contexts.window import Window
from attnprobe_harness.errors import InputError
from attnprobe_harness.logs.conversation import tool_names
from attnprobe_harness.prompts.placement import UnfitError
from attnprobe_harness.trials.arms import ARMS
from attnprobe_harness.trials.arms.core import SWEEP, Placing
from attnprobe_harness.trials.case import Condition, condition_label
from attnprobe_harness.trials.cell import Cell


def plan_filler(
    suite: Suite, target: Target, settings: ReplySettings, skip_unfit: bool, controls: bool, slots: GridSubset
) -> PlannedCases:
    if target.entry.logged:
        raise InputError(
            "The model logged scores the replies that logs hold, and the suite names none. "
            "Add conversations: {file: logs.jsonl}."
        )
    refuse_too_many(
        _trial_count(suite) // (len(suite.rules) * len(suite.lengths or ()) if slots.drawn else 1)
    )
    source = FillerContexts(suite, target.tokenizer, settings.key)
    window, applicable = Window(suite, target, source, settings, slots), Applicable(suite, source)
    lengths = sorted({window.largest if n == "max" else n for n in suite.lengths or ()})
    wanted = (condition for condition in grid(suite, lengths, controls) if slots.has_arm(condition.arm))
    conditions, unfit = _fitting(suite, window, wanted)
    warnings = [*_doubts(suite), *source.filler.warnings]
    if unfit:
        summary = describe_unfit(unfit, "cells", target.name)
        if not any(condition.arm == SWEEP for condition in conditions):
            raise InputError(f"{summary}\nNo cell is left to run. Change lengths or depths.")
        if not skip_unfit:
            raise InputError(f"{summary}\nChange lengths or depths, or pass --skip-unfit to leave them out.")
        warnings.append(f"{summary}\nThey are left out.")
    planned = [
        source.cases(condition, repeat)
        for repeat in range(suite.repeats)
        for condition in conditions
        if slots.has(condition.rule, repeat, condition.cell.length)
    ]
    fillers = source.distinct_fillers(cases[0].context for cases in planned)
    if (distinct := len(set(fillers))) < suite.repeats:
        warnings.append(
            f"The {suite.repeats:,} repeats read only {distinct:,} different fillers, and those that share one "
            "count as one. Give the filler more documents, or split the long ones."
        )
    return PlannedCases(
        source=source,
        cases=[case for cases in planned for case in applicable.among(cases)],
        lengths=lengths,
        fillers=fillers,
        not_applicable=applicable.left_out,
        tools=set(tool_names(suite.tools)),
        warnings=warnings,
        overhang=window.overhang,
        follow_up_tokens=window.follow_up_tokens,
    )


def _fitting(
    suite: Suite, window: Window, conditions: Iterable[Condition]
) -> tuple[list[Condition], dict[str, list[str]]]:
    """And the others, by cause."""
    fit, unfit = [], defaultdict(list)
    for c in conditions:
        try:
            window.check(c)
            fit.append(c)
        except UnfitError as error:
            unfit[str(error)].append(condition_label(c.rule.id, c.arm, c.cell, suite.depth_unit))
    swept = {(c.rule.id, c.cell.length) for c in fit if c.arm == SWEEP}
    return [c for c in fit if c.arm.placed != "at each length" or (c.rule.id, c.cell.length) in swept], unfit


def _trial_count(suite: Suite) -> int:
    arms = Counter(arm.placed for arm in ARMS.values() if arm.wanted(suite))
    at_a_length = (
        len(suite.swept_depths) * max(len(suite.payloads), 1) * arms["in each cell"] + arms["at each length"]
    )
    cells = len(suite.lengths or ()) * len(suite.noise_density) * at_a_length + len(suite.payloads) + 1
    return (
        cells
        * sum(len(rule.questions) + len(rule.counter_questions) for rule in suite.rules)
        * suite.repeats
        * suite.samples
    )


def _doubts(suite: Suite) -> Iterator[str]:
    if suite.moves == "none" and "depths" in suite.model_fields_set:
        yield "With moves: none the rule stays put, so depths is not used."
    if suite.reports == "inline" and suite.template and suite.self_report and not suite.self_report.template:
        yield "Inline self-reports do not use template. Give self_report a template too."


def grid(suite: Suite, lengths: Sequence[int], controls: bool) -> Iterator[Condition]:
    arms = [arm for arm in ARMS.values() if arm.wanted(suite) and (controls or not arm.control)]
    payloads = [payload.id for payload in suite.payloads]
    places: list[tuple[Placing, Cell]] = [("without filler", Cell(payload_id=p)) for p in (None, *payloads)]
    for length, density in product(lengths, suite.noise_density):
        for payload, depth in product(payloads or (None,), suite.swept_depths):
            places.append(("in each cell", Cell(length, depth, payload, density)))
        places.append(("at each length", Cell(length, noise_density=density)))
    for rule, (placing, cell), arm in product(suite.rules, places, arms):
        if arm.placed == placing:
            yield Condition(rule, arm, cell)
