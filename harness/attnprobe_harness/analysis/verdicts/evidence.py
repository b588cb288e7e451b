"""Turns the verdicts of a rule's cells into reasons, each with the step that would settle it."""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import median_low

from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.analysis.verdicts.groups import Group, by_question
from attnprobe_harness.analysis.verdicts.reason import Reason, doubt
from attnprobe_harness.scoring.cell_verdict import cell_verdict, fewest_repeats, question_verdict
from attnprobe_harness.stats.counts import FEWEST_REPEATS, REQUIRED, Counts, is_shown_under

MOST_REPEATS = 1000
MOST_PROJECTED = 25  # Of a large grid's undecided cells, a sample is enough to say how many repeats it needs.


def cell_reasons(maps: Sequence[ResultGrid], groups: list[Group]) -> Iterator[Reason]:
    asked = [group for group in groups if not group.is_skipped]
    yield from _on_adherence(maps, asked)
    yield from _on_single_questions(maps[0], asked)
    yield from _on_too_few(maps[0], asked)
    for kind, part, failure, control in (
        ("not_recalled", "recall", "the model fails the recall question, so it has lost the rule", "recall"),
        ("overreach", "restraint", "the rule also fires on questions that it does not cover", "counter"),
    ):
        obeyed = [group for group in asked if group.verdict.adherence != "fails"]
        if failing := [group for group in obeyed if getattr(group.verdict, part) == "fails"]:
            yield Reason(kind, "fails", f"In {count_cells(failing)} {failure}.")
        elif unknown := [group for group in asked if getattr(group.verdict, part) == "undecided"]:
            message = f"In {count_cells(unknown)}, too few replies to the {control} questions have a verdict."
            yield doubt(kind, message, maps[0].step_for_unscored)


def overall_counts(groups: Sequence[Group]) -> Counts:
    """Return a rule's counts over all of those groups."""
    counts = Counts.pooled(group.counts for group in groups)
    return counts.by_repeat() if groups and groups[0].surface.by_conversation else counts


def count_cells(groups: Sequence[Group]) -> str:
    count = sum(len(group.cells) for group in groups)
    return "1 cell" if count == 1 else f"{count:,} cells"


def more_evidence(surface: ResultGrid, repeats: int) -> str:
    """Return the step that gives a rule about that many repeats."""
    if surface.chats and not surface.chats.generated:
        return f"Add conversations{' in which the rule applies' if surface.rule.applies else ''}."
    if surface.shared_fillers and not surface.chats:
        return "Give the filler more documents, since repeats that read the same one count as one."
    if surface.rule.applies and surface.not_applicable:
        return "Add questions on which the rule applies."
    return f"Run it again with about {repeats:,} repeats."


def repeats_needed(groups: Sequence[Group]) -> int | None:
    """Return how many repeats would settle half of the cells that lack only those, if their estimates hold."""
    unsettled = short_of_repeats(groups)
    sample = unsettled[:: math.ceil(len(unsettled) / MOST_PROJECTED) or 1]
    return median_low(map(_repeats_to_settle, sample)) if sample else None


def short_of_repeats(groups: Sequence[Group]) -> list[Group]:
    undecided = (
        group for group in groups if group.verdict.adherence == "undecided" and not group.is_unclaimed
    )
    return [group for group in undecided if group.counts.total and not group.counts.unknown]


def repeats_until(counts: Counts, is_enough: Callable[[Counts], bool]) -> int:
    """Return about how many repeats are enough, if they go as these did. The search ends at MOST_REPEATS."""
    repeats = counts.repeats + 1
    while repeats < MOST_REPEATS:
        if is_enough(counts.projected(repeats)):
            return repeats
        repeats += math.ceil(repeats / 10)
    return max(MOST_REPEATS, counts.repeats + 1)


def _repeats_to_settle(group: Group) -> int:
    rule = group.surface.rule
    return repeats_until(group.counts, lambda counts: cell_verdict(rule, counts).adherence != "undecided")


def _on_adherence(maps: Sequence[ResultGrid], groups: list[Group]) -> Iterator[Reason]:
    first, overall = maps[0], overall_counts(groups)
    failing = [group for group in groups if group.verdict.adherence == "fails"]
    kind = "broken" if first.rule.kind == "prohibition" else "adherence"
    if failing and kind == "broken":
        unit = "conversations" if first.by_conversation else "trials"
        at_least = "at least " if overall.unknown or any(surface.is_partial for surface in maps) else ""
        yield Reason(kind, "fails", f"Broken in {at_least}{overall.broken:,} of {overall.total:,} {unit}.")
    elif failing:
        yield Reason(kind, "fails", f"In {count_cells(failing)} adherence is clearly under {REQUIRED:.0%}.")
    # An adaptive sweep's verdicts chose its trials, so their mean would be skewed.
    elif not any(surface.is_partial for surface in maps) and is_shown_under(overall, REQUIRED):
        yield Reason(kind, "fails", f"Over all cells it is obeyed in at most {overall.best:.0%} of trials.")
    else:
        yield from _on_undecided_cells(first, kind, groups)


def _on_undecided_cells(surface: ResultGrid, kind: str, groups: list[Group]) -> Iterator[Reason]:
    undecided = [
        group for group in groups if group.verdict.adherence == "undecided" and not group.is_unclaimed
    ]
    if unknown := [group for group in undecided if group.counts.unknown]:
        message = f"In {count_cells(unknown)}, trials with no verdict could change the result."
        yield doubt(kind, message, surface.step_for_unscored)
    elif close := [
        group for group in undecided if group.is_tail or group.counts.repeats >= fewest_repeats(surface.rule)
    ]:
        message = f"In {count_cells(close)}, adherence is not shown to be above or below {REQUIRED:.0%}."
        yield doubt(kind, message, more_evidence(surface, repeats_needed(close) or FEWEST_REPEATS))


def _on_single_questions(surface: ResultGrid, groups: list[Group]) -> Iterator[Reason]:
    others = [group for group in groups if group.verdict.adherence != "fails"]
    if failing := [group for group in others if group.verdict.questions == "fails"]:
        questions, counted = surface.rule.questions, by_question(failing[0].surface, failing[0].cells)
        at = [question_verdict(counts) for counts in counted].index("fails")
        # A question is named by its number, since this goes into CI logs.
        name = (
            f"question {questions.index(sorted(questions)[at]) + 1}"
            if len(counted) == len(questions)
            else "a question"
        )
        yield Reason(
            "question", "fails", f"In {count_cells(failing)} the rule is broken on {name} most of the time."
        )
    elif unknown := [group for group in others if group.verdict.questions == "undecided"]:
        message = f"In {count_cells(unknown)}, one question has too many trials with no verdict."
        yield doubt("question", message, surface.step_for_unscored)


def _on_too_few(surface: ResultGrid, groups: list[Group]) -> Iterator[Reason]:
    fewest = fewest_repeats(surface.rule)
    few = [group for group in groups if group.counts.repeats < fewest and not group.is_tail]
    if surface.is_partial:  # An adaptive sweep stops early in a cell that fails.
        few = [group for group in few if group.verdict.outcome != "fails"]
    if not few and groups:
        return
    least = min((group.counts.repeats for group in few), default=0)
    unit = "conversations" if surface.chats else "repeats"
    occasion = " in which the rule applies" if surface.rule.applies else ""
    message = f"A cell takes {fewest} {unit}{occasion} to hold, and one has {least}."
    step = more_evidence(surface, max(repeats_needed(few) or 0, fewest + 1))
    if few and surface.chats and not surface.chats.generated and groups[0] not in few:
        step = f"{step.removesuffix('.')}, or stop the suite before {few[0].cells[0].label(str)}."
    yield doubt("too_few", message, step)
