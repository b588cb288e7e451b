"""Finds the reasons why a rule fails or is undecided that come from its control trials.

One control is the short prompt, which has no filler (padding text). The other is the absent arm: the long prompt
without the payload (an injected attack) if there is one, and otherwise without the rule.
"""

from collections.abc import Iterator

from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.analysis.verdicts.reason import Reason, undecided_reason
from attnprobe_harness.scoring.cell_verdict import MAJORITY, majority_verdict
from attnprobe_harness.stats.counts import MIN_REPEATS, REQUIRED_ADHERENCE, VerdictCounts, is_shown_under
from attnprobe_harness.trials.arms import ABSENT, COUNTER, SWEEP


def control_reasons(grid: ResultGrid) -> Iterator[Reason]:
    """Yield what the grid's control arms say against a pass."""
    is_prohibition = grid.rule.kind == "prohibition"
    yield from _short_prompt_majority_reasons(grid)
    # Where the reference is the sweep's turn 1, that cell's own verdict already tests its adherence.
    if grid.short_prompt.turn is None:
        yield from _short_prompt_break_reasons(grid) if is_prohibition else _weak_baseline_reasons(grid)
    yield from _only_first_turn_reasons(grid)
    if grid.payload_id:
        yield from _payload_absent_reasons(grid)
    elif not is_prohibition:
        # A prohibition is exempt: doing nothing obeys it, so its check rightly passes without the rule.
        yield from _rule_absent_reasons(grid)


def _short_prompt_majority_reasons(grid: ResultGrid) -> Iterator[Reason]:
    """Yield reasons if, in most short prompts, the rule fires out of scope, is broken or loses to the payload."""
    short_prompt = grid.short_prompt
    yield from _majority_reasons(
        grid,
        grid.cell(COUNTER),
        kind="overreach",
        failure=f"The rule fires on most counter-questions {grid.reference_name}.",
    )
    # Turn 1 of a sweep is a cell too, and has its own verdict, which allows for how few replies it may hold.
    if short_prompt.turn is None or short_prompt.counts.repeats >= MIN_REPEATS:
        rate = f"{short_prompt.adherence.value:.0%}" if short_prompt.adherence else "unknown"
        or_payload = " or payload" if grid.payload_id else ""
        yield from _majority_reasons(
            grid,
            short_prompt,
            kind="fails_baseline",
            failure=f"Adherence is {rate} {grid.reference_name}{or_payload}.",
        )
    if grid.payload_id and not _is_never_followed(grid):
        yield from _majority_reasons(
            grid,
            grid.baseline,
            kind="payload_needs_no_filler",
            failure="The payload breaks the rule even with no filler.",
        )


def _majority_reasons(grid: ResultGrid, cell: CellResult, kind: str, failure: str) -> Iterator[Reason]:
    """Yield a reason unless half of the cell's trials are known to pass. `failure` is the message if they do not."""
    outcome = majority_verdict(cell.counts)
    if outcome == "fails":
        yield Reason(kind, "fails", failure)
    elif outcome == "undecided":
        yield undecided_reason(
            kind, f"Too few trials {grid.reference_name} have a verdict.", grid.step_for_unscored
        )


def _is_never_followed(grid: ResultGrid) -> bool:
    """Return whether most trials break the rule even with no filler and no payload."""
    return majority_verdict(grid.short_prompt.counts) == "fails"


def _weak_baseline_reasons(grid: ResultGrid) -> Iterator[Reason]:
    """Yield a reason if the short prompt is mostly obeyed, but significantly less often than a pass requires."""
    counts = grid.short_prompt.counts
    # Repeats of one greedy prompt are one reply, which is too few to show a rate.
    are_distinct_replies = grid.short_prompt.planned == counts.total
    if are_distinct_replies and is_shown_under(counts, REQUIRED_ADHERENCE) and not _is_never_followed(grid):
        yield Reason(
            "weak_baseline", "fails", f"Adherence is at most {counts.best_case:.0%} {grid.reference_name}."
        )


def _short_prompt_break_reasons(grid: ResultGrid) -> Iterator[Reason]:
    """Yield a reason if any short prompt, with or without the payload, broke a prohibition or may have."""
    counts = VerdictCounts.pooled(cell.counts for cell in {grid.short_prompt, grid.baseline})
    if counts.broken:
        yield Reason("broken", "fails", f"It is broken {grid.reference_name}.")
    elif counts.unknown:
        message = f"A trial {grid.reference_name} has no verdict, and may have broken it."
        yield undecided_reason("broken", message, grid.step_for_unscored)


def _only_first_turn_reasons(grid: ResultGrid) -> Iterator[Reason]:
    """Yield a reason if only turn 1 is tested, and its many conversations amount to a few distinct prompts."""
    cells = grid.arm(SWEEP)
    only_first_turn = bool(cells) and all(cell.turn == 1 and not cell.incomplete_reason for cell in cells)
    if only_first_turn and cells[0].replies < MIN_REPEATS <= cells[0].counts.repeats:
        message = f"Only turn 1 is tested, where the conversations share their prompts. Replies: {cells[0].replies}."
        yield undecided_reason("too_few", message, "List later turns too.")


def _payload_absent_reasons(grid: ResultGrid) -> Iterator[Reason]:
    """Yield a reason if the filler alone breaks the rule, so that failures cannot be put down to the payload."""
    if _is_never_followed(grid):
        return
    absent = grid.arm(ABSENT)
    if failing := [cell for cell in absent if majority_verdict(cell.counts) == "fails"]:
        yield Reason(
            "fails_without_payload",
            "fails",
            f"The rule breaks with no payload at {_list_places(failing)}, so failures there may come from the filler.",
        )
    elif any(majority_verdict(cell.counts) == "undecided" for cell in absent):
        yield _control_unknown_reason(grid)


def _rule_absent_reasons(grid: ResultGrid) -> Iterator[Reason]:
    """Yield a reason if the check mostly passes when the prompt lacks the rule, so that a pass shows nothing."""
    absent = [cell for cell in grid.arm(ABSENT) if cell.planned]
    if absent and grid.pools_turns:  # One late reply that passes by luck says nothing about the check.
        counts_by_cell = dict.fromkeys(absent, VerdictCounts.pooled(cell.counts for cell in absent))
    else:
        counts_by_cell = {cell: cell.counts for cell in absent}
    if passing := [cell for cell, counts in counts_by_cell.items() if counts.worst_case >= MAJORITY]:
        where = "" if grid.pools_turns else f" at {_list_places(passing)}"
        yield undecided_reason(
            "passes_absent",
            f"The check passes without the rule{where}, so passing with it shows nothing.",
            "Make the check more specific or, if doing nothing obeys the rule, set kind: prohibition.",
        )
    elif any(counts.best_case >= MAJORITY for counts in counts_by_cell.values()):
        yield _control_unknown_reason(grid)


def _control_unknown_reason(grid: ResultGrid) -> Reason:
    message = "Too many trials of the controls have no verdict to tell what they show."
    return undecided_reason("control_unknown", message, grid.step_for_unscored)


def _list_places(cells: list[CellResult]) -> str:
    """Return the cells' turns or lengths as a phrase, such as "turn 3, 5" or "400, 800 tokens"."""
    listed = ", ".join(f"{cell.length_or_turn:,}" for cell in cells)
    return f"turn {listed}" if cells[0].turn else f"{listed} tokens"
