"""Where to put a rule, and how long its prompt may be, within the tested grid."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Literal

from attnprobe_harness.analysis.findings.limits import limit_at_every_depth
from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.analysis.verdicts.evidence import overall_counts, repeats_needed, short_of_repeats
from attnprobe_harness.analysis.verdicts.rule import Place, RuleVerdict
from attnprobe_harness.scoring.cell_verdict import Outcome, majority_verdict
from attnprobe_harness.stats.intervals import Interval
from attnprobe_harness.stats.tally import pooled_rate
from attnprobe_harness.trials.arms.core import SWEEP

Standing = Literal[
    "fails", "limited", "never followed", "not recalled", "shows nothing", "too few trials", "holds"
]
Extent = tuple[float, float]
Depths = list[float | None]


@dataclass(frozen=True, slots=True)
class Placement:
    outcome: Standing  # the rule's verdict, in more detail
    context_budget: int | None  # the longest tested length at which `depth_ranges` hold
    depth_ranges: tuple[Extent, ...]  # from one tested depth to another
    adherence: Interval | None  # in those ranges at that length
    any_depth_up_to: int | None
    by_length: tuple[tuple[int, tuple[Extent, ...] | None], ...]  # None where no depth holds
    cells: int
    failing_cells: int
    unsure_cells: int
    repeats_needed: int | None
    outright_payloads: tuple[str, ...]  # They break the rule with no filler, so no placement helps.
    forgotten_cells: int  # The check passes there, but the recall question shows that the rule is lost.
    cells_short_of_repeats: int  # of the unsure ones, those that `repeats_needed` is about
    unknown_trials: int  # of the sweep and the reference
    adherence_range: Extent | None  # over the grid, if those trials were all broken and all obeyed


def placement(maps: Sequence[ResultGrid], verdict: RuleVerdict, moves: str) -> Placement:
    places, first = verdict.places(), maps[0]
    lengths = (
        [] if first.by_turn else sorted({length for length, _ in places})
    )  # A turn is no budget of tokens.
    anywhere = limit_at_every_depth(places).holds_to if lengths else None
    placeable = [length for length in lengths if _holding_depths(places, length, and_shorter=True)]
    # An attacker picks a payload's depth, so only a length that holds at every depth is a budget.
    budget = max(placeable, default=None) if moves == "rule" else anywhere
    runs = _holding_depths(places, budget, and_shorter=True) if budget else []
    cells = [surface.cell(SWEEP, budget, depth) for surface in maps for run in runs for depth in run]
    tallies = [cell.tally for cell in cells if cell.n]
    by_length = {length: _holding_depths(places, length) for length in lengths}
    forgotten = [group for group in verdict.groups if group.verdict.recall == "fails"]
    can_repeat = not (first.chats or first.shared_fillers)
    outright = (surface for surface in maps if majority_verdict(surface.baseline.counts) == "fails")
    return Placement(
        outcome=_standing(verdict, budget),
        context_budget=budget and first.real_length(budget),
        depth_ranges=_ends(runs),
        adherence=pooled_rate(tallies) if tallies and not first.is_partial else None,
        any_depth_up_to=anywhere and first.real_length(anywhere),
        by_length=tuple((length, _ends(found) if found else None) for length, found in by_length.items()),
        cells=len(places),
        failing_cells=sum(outcome == "fails" for outcome in places.values()),
        unsure_cells=sum(outcome == "undecided" for outcome in places.values()),
        repeats_needed=repeats_needed(verdict.groups) if can_repeat else None,
        outright_payloads=tuple(
            dict.fromkeys(surface.payload_id for surface in outright if surface.payload_id)
        )
        if verdict.failure("payload_needs_no_filler")
        else (),
        forgotten_cells=sum(len(group.cells) for group in forgotten if group.verdict.adherence != "fails"),
        cells_short_of_repeats=len(short_of_repeats(verdict.groups)) if can_repeat else 0,
        unknown_trials=sum(surface.unknown for surface in maps),
        adherence_range=_adherence_range(verdict),
    )


def _standing(verdict: RuleVerdict, budget: int | None) -> Standing:
    if verdict.outcome == "holds":
        return "holds"
    if verdict.outcome == "undecided":
        return "shows nothing" if verdict.is_in_doubt else "too few trials"
    if verdict.failure("fails_baseline"):
        return "never followed"
    if {reason.kind for reason in verdict.reasons if reason.outcome == "fails"} == {"not_recalled"}:
        return "not recalled"
    return "limited" if budget else "fails"


def _holding_depths(places: Mapping[Place, Outcome], length: int, and_shorter: bool = False) -> list[Depths]:
    """Return the runs of neighbouring depths that hold at this length and, if asked, at every shorter one."""
    unproven = {depth for (at, depth), outcome in places.items() if at < length and outcome != "holds"}

    def holds(depth: float | None) -> bool:
        return places[length, depth] == "holds" and not (and_shorter and depth in unproven)

    depths = [depth for at, depth in places if at == length]
    return [list(run) for good, run in groupby(depths, holds) if good]


def _adherence_range(verdict: RuleVerdict) -> Extent | None:
    groups = [group for group in verdict.groups if group.counts.total]
    if not any(group.counts.unknown for group in groups):
        return None
    parts = [overall_counts(groups)] if groups[0].surface.chats else [group.counts for group in groups]
    return fmean(counts.worst for counts in parts), fmean(counts.best for counts in parts)


def _ends(runs: list[Depths]) -> tuple[Extent, ...]:
    return tuple((run[0], run[-1]) for run in runs if run[0] is not None and run[-1] is not None)
