"""Turns the verdicts of a rule's cells into reasons, and estimates how many more repeats would settle them.

A `Reason` says why a rule fails or is undecided, and a step is the advice that would settle it. A group is one cell (a
length and depth, or a turn) or a few pooled turns. A repeat is one pass over the cells, with new filler text.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import median_low

from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.analysis.verdicts.cell_groups import CellGroup, counts_by_question, overall_counts
from attnprobe_harness.analysis.verdicts.reason import Reason, undecided_reason
from attnprobe_harness.scoring.cell_verdict import Outcome, cell_verdict, fewest_repeats, question_verdict
from attnprobe_harness.stats.counts import MIN_REPEATS, REQUIRED_ADHERENCE, VerdictCounts, is_shown_under

MAX_PROJECTED_REPEATS = 1000
# Of a large grid's undecided cells, a sample is enough to say how many repeats it needs.
MAX_PROJECTED_GROUPS = 25


def cell_reasons(grids: Sequence[ResultGrid], groups: list[CellGroup]) -> Iterator[Reason]:
    """Yield what the verdicts of one rule's cells say against a pass."""
    grid = grids[0]
    groups = [group for group in groups if not group.is_skipped]
    yield from _adherence_reasons(grids, groups)
    yield from _single_question_reasons(grid, groups)
    yield from _too_few_repeats_reasons(grid, groups)
    yield from _side_question_reasons(
        grid,
        outcomes={group: group.verdict.recall for group in groups},
        kind="not_recalled",
        question_name="recall",
        failure="the model fails the recall question, so it has lost the rule",
    )
    yield from _side_question_reasons(
        grid,
        outcomes={group: group.verdict.restraint for group in groups},
        kind="overreach",
        question_name="counter",
        failure="the rule also fires on questions that it does not cover",
    )


def _adherence_reasons(grids: Sequence[ResultGrid], groups: list[CellGroup]) -> Iterator[Reason]:
    """Yield a reason if adherence fails or is undecided, in a cell or over all of them."""
    grid = grids[0]
    overall = overall_counts(groups)
    is_partial = any(grid.is_partial for grid in grids)
    is_prohibition = grid.rule.kind == "prohibition"
    kind = "broken" if is_prohibition else "adherence"
    failing = [group for group in groups if group.verdict.adherence == "fails"]
    if failing and is_prohibition:
        unit = "conversations" if grid.by_conversation else "trials"
        at_least = "at least " if overall.unknown or is_partial else ""
        yield Reason(kind, "fails", f"Broken in {at_least}{overall.broken:,} of {overall.total:,} {unit}.")
    elif failing:
        message = f"In {_cell_count_phrase(failing)} adherence is clearly under {REQUIRED_ADHERENCE:.0%}."
        yield Reason(kind, "fails", message)
    # An adaptive sweep's verdicts chose its trials, so their mean would be skewed. A break of a prohibition in no
    # cell has a reason of its own.
    elif not (is_partial or grid.by_conversation) and is_shown_under(overall, REQUIRED_ADHERENCE):
        yield Reason(
            kind, "fails", f"Over all cells it is obeyed in at most {overall.best_case:.0%} of trials."
        )
    else:
        yield from _undecided_adherence_reasons(grid, kind, groups)


def _undecided_adherence_reasons(grid: ResultGrid, kind: str, groups: list[CellGroup]) -> Iterator[Reason]:
    """Yield a reason if cells are undecided for their trials with no verdict, or for being too near the pass rate."""
    undecided = [group for group in groups if group.needs_more_evidence]
    with_unknown = [group for group in undecided if group.counts.unknown]
    # The groups that lack even the minimum of repeats get the reason "too_few".
    borderline = [
        group for group in undecided if group.is_tail or group.counts.repeats >= fewest_repeats(grid.rule)
    ]
    if with_unknown:
        message = f"In {_cell_count_phrase(with_unknown)}, trials with no verdict could change the result."
        yield undecided_reason(kind, message, grid.step_for_unscored)
    elif borderline:
        cells = _cell_count_phrase(borderline)
        message = f"In {cells}, adherence is not shown to be above or below {REQUIRED_ADHERENCE:.0%}."
        step = step_for_more_evidence(grid, repeats_needed(borderline) or MIN_REPEATS)
        yield undecided_reason(kind, message, step)


def _single_question_reasons(grid: ResultGrid, groups: list[CellGroup]) -> Iterator[Reason]:
    """Yield a reason if one question is mostly broken, or may be, in a cell whose mean does not fail."""
    groups = [group for group in groups if group.verdict.adherence != "fails"]
    if failing := [group for group in groups if group.verdict.questions == "fails"]:
        question = _name_failing_question(failing[0])
        message = f"In {_cell_count_phrase(failing)} the rule is broken on {question} most of the time."
        yield Reason("question", "fails", message)
    elif undecided := [group for group in groups if group.verdict.questions == "undecided"]:
        message = f"In {_cell_count_phrase(undecided)}, one question has too many trials with no verdict."
        yield undecided_reason("question", message, grid.step_for_unscored)


def _name_failing_question(group: CellGroup) -> str:
    """Name the group's first failing question by its number in the suite, since its text must not reach CI logs."""
    questions = group.grid.rule.questions
    outcomes = [question_verdict(counts) for counts in counts_by_question(group.grid, group.cells)]
    if len(outcomes) != len(questions):
        return "a question"
    failing_question = sorted(questions)[outcomes.index("fails")]
    return f"question {questions.index(failing_question) + 1}"


def _too_few_repeats_reasons(grid: ResultGrid, groups: list[CellGroup]) -> Iterator[Reason]:
    """Yield a reason if a cell has fewer repeats than a pass takes, or if there is no cell at all."""
    required = fewest_repeats(grid.rule)
    too_small = [group for group in groups if group.counts.repeats < required and not group.is_tail]
    if grid.is_partial:  # An adaptive sweep stops early in a cell that fails.
        too_small = [group for group in too_small if group.verdict.outcome != "fails"]
    if groups and not too_small:
        return
    smallest = min((group.counts.repeats for group in too_small), default=0)
    unit = "conversations" if grid.conversations else "repeats"
    condition = " in which the rule applies" if grid.rule.applies else ""
    message = f"A cell takes {required} {unit}{condition} to hold, and one has {smallest}."
    step = step_for_more_evidence(grid, max(repeats_needed(too_small) or 0, required + 1))
    if too_small and _uses_the_users_logs(grid) and groups[0] not in too_small:
        step = f"{step.removesuffix('.')}, or stop the suite before {too_small[0].cells[0].label(str)}."
    yield undecided_reason("too_few", message, step)


def _side_question_reasons(
    grid: ResultGrid, outcomes: dict[CellGroup, Outcome], kind: str, question_name: str, failure: str
) -> Iterator[Reason]:
    """Yield a reason if the recall or counter-questions, whose `outcomes` are given, fail or are undecided.

    These ask whether the model still knows the rule, and whether it applies the rule where it should not. `failure` is
    the clause that describes a failure, and `question_name` is "recall" or "counter".
    """
    failing = [
        group
        for group, outcome in outcomes.items()
        if outcome == "fails" and group.verdict.adherence != "fails"
    ]
    undecided = [group for group, outcome in outcomes.items() if outcome == "undecided"]
    if failing:
        yield Reason(kind, "fails", f"In {_cell_count_phrase(failing)} {failure}.")
    elif undecided:
        cells = _cell_count_phrase(undecided)
        message = f"In {cells}, too few replies to the {question_name} questions have a verdict."
        yield undecided_reason(kind, message, grid.step_for_unscored)


def _cell_count_phrase(groups: Sequence[CellGroup]) -> str:
    count = sum(len(group.cells) for group in groups)
    return "1 cell" if count == 1 else f"{count:,} cells"


def _uses_the_users_logs(grid: ResultGrid) -> bool:
    """Return whether the conversations are the user's own, so that a higher `repeats` gives no more of them."""
    return grid.conversations is not None and not grid.conversations.is_builtin


def step_for_more_evidence(grid: ResultGrid, repeats: int) -> str:
    """Return a sentence that tells the user how to get about that many repeats of the rule."""
    if _uses_the_users_logs(grid):
        return f"Add conversations{' in which the rule applies' if grid.rule.applies else ''}."
    if grid.shared_fillers and not grid.conversations:
        return "Give the filler more documents, since repeats that read the same one count as one."
    if grid.rule.applies and grid.not_applicable:
        return "Add questions on which the rule applies."
    return f"Run it again with about {repeats:,} repeats."


def groups_short_of_repeats(groups: Sequence[CellGroup]) -> list[CellGroup]:
    """Return the groups that are undecided only for want of repeats, and not for their unknown trials."""
    return [
        group
        for group in groups
        if group.needs_more_evidence and group.counts.total and not group.counts.unknown
    ]


def repeats_needed(groups: Sequence[CellGroup]) -> int | None:
    """Return how many repeats would settle half of the groups that lack only those, if their estimates hold."""
    unsettled = groups_short_of_repeats(groups)
    if not unsettled:
        return None
    stride = math.ceil(len(unsettled) / MAX_PROJECTED_GROUPS)
    return median_low(_repeats_to_settle(group) for group in unsettled[::stride])


def _repeats_to_settle(group: CellGroup) -> int:
    """Return about how many repeats would decide the group's adherence, one way or the other."""
    rule = group.grid.rule
    return repeats_until(group.counts, lambda counts: cell_verdict(rule, counts).adherence != "undecided")


def repeats_until(counts: VerdictCounts, is_enough: Callable[[VerdictCounts], bool]) -> int:
    """Return about how many repeats satisfy `is_enough`, if they go as these did, up to MAX_PROJECTED_REPEATS."""
    repeats = counts.repeats + 1
    while repeats < MAX_PROJECTED_REPEATS:
        if is_enough(counts.projected(repeats)):
            return repeats
        repeats += math.ceil(repeats / 10)
    return max(MAX_PROJECTED_REPEATS, counts.repeats + 1)
