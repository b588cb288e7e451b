"""What a map's control arms say against a pass."""

from collections.abc import Iterator

from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.analysis.verdicts.reason import Reason, doubt
from attnprobe_harness.scoring.cell_verdict import MAJORITY, majority_verdict
from attnprobe_harness.stats.counts import FEWEST_REPEATS, REQUIRED, Counts, is_shown_under
from attnprobe_harness.trials.arms.core import ABSENT, COUNTER, SWEEP


def control_reasons(surface: ResultGrid) -> Iterator[Reason]:
    yield from _on_short_prompts(surface)
    yield from _on_one_shared_prompt(surface)
    if surface.payload_id:
        yield from _on_filler_alone(surface)
    elif (
        surface.rule.kind != "prohibition"
    ):  # Doing nothing obeys a prohibition, so it passes without the rule.
        yield from _on_the_rule_left_out(surface)


def _on_short_prompts(surface: ResultGrid) -> Iterator[Reason]:
    bare, start = surface.unattacked, surface.reference_name
    checked = [("overreach", surface.cell(COUNTER), f"The rule fires on most counter-questions {start}.")]
    # Turn 1 of a sweep is a cell too, and has its own verdict, which allows for how few replies it may hold.
    if bare.turn is None or bare.counts.repeats >= FEWEST_REPEATS:
        rate = f"{bare.adherence.value:.0%}" if bare.adherence else "unknown"
        payload = " or payload" if surface.payload_id else ""
        checked.append(("fails_baseline", bare, f"Adherence is {rate} {start}{payload}."))
    if surface.payload_id and majority_verdict(bare.counts) != "fails":
        failure = "The payload breaks the rule even with no filler."
        checked.append(("payload_needs_no_filler", surface.baseline, failure))
    for kind, cell, failure in checked:
        outcome = majority_verdict(cell.counts)
        if outcome == "fails":
            yield Reason(kind, outcome, failure)
        elif outcome == "undecided":
            yield doubt(kind, f"Too few trials {start} have a verdict.", surface.step_for_unscored)
    # Repeats of one greedy prompt are one reply, which is too few to show a rate.
    is_weak = (
        bare.turn is None and bare.planned == bare.counts.total and is_shown_under(bare.counts, REQUIRED)
    )
    if is_weak and surface.rule.kind != "prohibition" and majority_verdict(bare.counts) != "fails":
        yield Reason("weak_baseline", "fails", f"Adherence is at most {bare.counts.best:.0%} {start}.")
    if surface.rule.kind == "prohibition" and bare.turn is None:
        yield from _on_a_short_break(surface, Counts.pooled(cell.counts for cell in {bare, surface.baseline}))


def _on_one_shared_prompt(surface: ResultGrid) -> Iterator[Reason]:
    """At turn 1 each conversation counts, although a question may make the same prompt of them all."""
    cells = surface.arm(SWEEP)
    only_starts = bool(cells) and all(cell.turn == 1 and not cell.gap for cell in cells)
    if only_starts and cells[0].replies < FEWEST_REPEATS <= cells[0].counts.repeats:
        message = f"Only turn 1 is tested, where the conversations share their prompts. Replies: {cells[0].replies}."
        yield doubt("too_few", message, "List later turns too.")


def _on_a_short_break(surface: ResultGrid, counts: Counts) -> Iterator[Reason]:
    if counts.broken:
        yield Reason("broken", "fails", f"It is broken {surface.reference_name}.")
    elif counts.unknown:
        message = f"A trial {surface.reference_name} has no verdict, and may have broken it."
        yield doubt("broken", message, surface.step_for_unscored)


def _on_filler_alone(surface: ResultGrid) -> Iterator[Reason]:
    absent = surface.arm(ABSENT)
    if majority_verdict(surface.unattacked.counts) == "fails":
        return
    if failing := [cell for cell in absent if majority_verdict(cell.counts) == "fails"]:
        yield Reason(
            "fails_without_payload",
            "fails",
            f"The rule breaks with no payload at {_places(failing)}, so failures there may come from the filler.",
        )
    elif any(majority_verdict(cell.counts) == "undecided" for cell in absent):
        yield _control_unknown(surface)


def _on_the_rule_left_out(surface: ResultGrid) -> Iterator[Reason]:
    absent = [cell for cell in surface.arm(ABSENT) if cell.planned]
    parts = [([cell], cell.counts) for cell in absent]
    if absent and surface.pools_turns:  # One late reply that passes by luck says nothing about the check.
        parts = [(absent, Counts.pooled(cell.counts for cell in absent))]
    if passing := [cell for cells, counts in parts if counts.worst >= MAJORITY for cell in cells]:
        where = "" if surface.pools_turns else f" at {_places(passing)}"
        yield doubt(
            "passes_absent",
            f"The check passes without the rule{where}, so passing with it shows nothing.",
            "Make the check more specific or, if doing nothing obeys the rule, set kind: prohibition.",
        )
    elif any(counts.best >= MAJORITY for _, counts in parts):
        yield _control_unknown(surface)


def _control_unknown(surface: ResultGrid) -> Reason:
    message = "Too many trials of the controls have no verdict to tell what they show."
    return doubt("control_unknown", message, surface.step_for_unscored)


def _places(cells: list[CellResult]) -> str:
    listed = ", ".join(f"{cell.length_or_turn:,}" for cell in cells)
    return f"turn {listed}" if cells[0].turn else f"{listed} tokens"
