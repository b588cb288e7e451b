"""Where to put a rule, and how long its prompt may be, within the tested grid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from statistics import fmean
from typing import Any, Literal, get_args

from attnprobe_harness.analysis.findings.dilution import reference, usable_reference
from attnprobe_harness.analysis.findings.holding import Holding, holding
from attnprobe_harness.analysis.flags import MAJORITY, flags
from attnprobe_harness.analysis.surface import Surface
from attnprobe_harness.stats.intervals import Interval
from attnprobe_harness.stats.tally import pooled_rate
from attnprobe_harness.trials.arms.core import SWEEP

Standing = Literal[
    "fails", "limited", "never followed", "not recalled", "shows nothing", "too few trials", "holds"
]
WORST_FIRST = get_args(Standing)
Extent = tuple[float, float]
_NO_BUDGET: dict[str, Any] = {
    "context_budget": None,
    "depth_ranges": (),
    "adherence": None,
    "any_depth_up_to": None,
}


@dataclass(frozen=True, slots=True)
class Placement:
    outcome: Standing
    context_budget: int | None = None  # the longest tested length at which `depth_ranges` hold
    depth_ranges: tuple[Extent, ...] = ()  # from one tested depth to another
    adherence: Interval | None = None  # in those ranges at that length
    any_depth_up_to: int | None = None
    by_length: tuple[tuple[int, tuple[Extent, ...] | None], ...] = ()  # None where no depth holds
    cells: int = 0
    failing_cells: int = 0
    unsure_cells: int = 0
    repeats_needed: int | None = None
    outright_payloads: tuple[str, ...] = ()  # they break the rule with no filler, so no placement helps
    forgotten_cells: int = 0  # the check passes there, but the recall question shows that the rule is lost
    cells_short_of_repeats: int = 0  # of the unsure ones, those that `repeats_needed` is about
    unknown_trials: int = 0  # of the sweep and the reference
    adherence_range: Extent | None = None  # over the grid, if those trials were all broken and all obeyed


def placement(maps: Sequence[Surface], moves: str) -> Placement:
    bare, usable = maps[0].unattacked, [surface for surface in maps if usable_reference(surface)]
    unusable = (s for s in maps if reference(s) is not None and s not in usable)
    outright = tuple(dict.fromkeys(s.payload_id for s in unusable if s.payload_id))
    if maps[0].untestable and not any(cell.tally.rate < 1 for s in maps for cell in s.arm(SWEEP) if cell.n):
        return Placement("shows nothing")
    if bare.n and bare.tally.rate < MAJORITY and not (maps[0].chats and usable):
        return Placement("never followed")
    if not usable:
        return Placement("fails" if outright else "too few trials", outright_payloads=outright)
    held = holding(usable)
    placed = _within(held, usable, moves)
    if outright:
        return replace(placed, **_NO_BUDGET, outcome="fails", outright_payloads=outright)
    if (
        placed.outcome == "fails"
        and (likely := _within(holding(usable, by_estimate=True), usable, moves)).context_budget
    ):
        budget = {name: getattr(likely, name) for name in _NO_BUDGET}
        return replace(placed, **budget, outcome="too few trials")
    return placed


def without_tokens(placed: Placement) -> Placement:
    """Of a map by turn, whose limits are no lengths."""
    return replace(placed, **_NO_BUDGET, by_length=())


def _within(held: Holding, maps: list[Surface], moves: str) -> Placement:
    lengths = sorted({length for length, _ in held.states})
    anywhere = [*takewhile(lambda length: _everywhere(held, length), lengths)]
    placeable = [length for length in lengths if held.ranges(length, and_shorter=True)]
    # An attacker picks a payload's depth, so only a length that holds at every depth is a budget.
    budget = max(placeable if moves == "rule" else anywhere, default=None)
    runs = held.ranges(budget, and_shorter=True) if budget else []
    cells = [s.cell(SWEEP, budget, depth) for s in maps for run in runs for depth in run]
    return Placement(
        outcome=_outcome(held, budget, maps),
        context_budget=budget,
        depth_ranges=_ends(runs),
        adherence=pooled_rate([cell.tally for cell in cells if cell.n]) if cells else None,
        any_depth_up_to=max(anywhere, default=None),
        by_length=tuple((n, _ends(found) if (found := held.ranges(n)) else None) for n in lengths),
        cells=len(held.states),
        failing_cells=held.count("fails"),
        unsure_cells=held.count("unsure"),
        repeats_needed=held.repeats_needed,
        forgotten_cells=held.count("forgotten"),
        cells_short_of_repeats=held.short_of_repeats,
        unknown_trials=sum(surface.unknown for surface in maps),
        adherence_range=_adherence_range(maps),
    )


def _adherence_range(maps: list[Surface]) -> Extent | None:
    cells = [cell for surface in maps for cell in surface.arm(SWEEP)]
    if not any(cell.gap for cell in cells):
        return None
    sizes = [cell.planned for cell in cells] if maps[0].chats else None
    low, high = (
        fmean([c.counting_unknown_as(obeyed).tally.rate for c in cells], sizes) for obeyed in (False, True)
    )
    return low, high


def _everywhere(held: Holding, length: int) -> bool:
    return held.ranges(length) == [held.depths(length)]


def _ends(runs: list[list[float | None]]) -> tuple[Extent, ...]:
    return tuple((run[0], run[-1]) for run in runs if run[0] is not None and run[-1] is not None)


def _outcome(held: Holding, budget: int | None, maps: list[Surface]) -> Standing:
    if held.count("fails"):
        return "limited" if budget else "fails"
    raised = {flag.kind for surface in maps for flag in flags(surface)}
    if raised & {"passes_absent", "untestable"}:
        return "shows nothing"
    if held.count("forgotten"):
        return "not recalled"
    return "too few trials" if held.count("unsure") or not held.states else "holds"
