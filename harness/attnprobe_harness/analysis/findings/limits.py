"""For each depth, how long the prompt may be. An adaptive sweep stops by this same test."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.findings.advice import Placement, Standing
from attnprobe_harness.analysis.flags import MAJORITY, flags, forgets
from attnprobe_harness.analysis.surface import Surface
from attnprobe_harness.stats.sequential import LOST, TO_PASS_ON, Evidence, limit
from attnprobe_harness.trials.arms.core import RECALL, SWEEP


@dataclass(frozen=True, slots=True)
class Limit:
    """In tokens, or in turns where conversations are cut by those."""

    depth: float | None
    holds_to: int | None
    fails_at: int | None


def limits(maps: Sequence[Surface]) -> list[Limit]:
    """Of a rule's several maps, the worst."""
    found = []
    for depth in maps[0].depths:
        holds, fails = zip(*(_of_climb(surface, depth) for surface in maps), strict=True)
        found.append(
            Limit(depth, None if None in holds else min(holds), min(filter(None, fails), default=None))
        )
    return found


def is_followed(surface: Surface) -> bool:
    return not surface.baseline.n or surface.baseline.tally.rate >= MAJORITY


def placed_by_limits(maps: Sequence[Surface], found: Sequence[Limit]) -> Placement:
    """In place of the advice that takes a whole grid."""
    held, bare = [one.holds_to or 0 for one in found], maps[0].unattacked
    raised = {flag.kind for surface in maps for flag in flags(surface)}
    outright = tuple(s.payload_id for s in maps if s.payload_id and not is_followed(s))
    outcome: Standing = "holds" if set(held) == {max(maps[0].lengths, default=0)} else "too few trials"
    if bare.n and bare.tally.rate < MAJORITY:
        return Placement("never followed")
    if outright or any(one.fails_at for one in found):
        outcome = "limited" if any(held) else "fails"
    elif raised & {"passes_absent", "untestable"}:
        outcome = "shows nothing"
    anywhere = None if maps[0].by_turn else min(held) or None
    return Placement(outcome, context_budget=anywhere, any_depth_up_to=anywhere, outright_payloads=outright)


def _of_climb(surface: Surface, depth: float | None) -> tuple[int | None, int | None]:
    if not is_followed(surface):
        return None, None
    cells = [surface.cell(SWEEP, extent, depth) for extent in surface.lengths]
    # A length at which this depth cannot be placed is no step.
    cells = [cell for cell in cells if (cell.planned or cell.skipped) and cell.turn != 1]
    holds, fails = (
        None if at is None else cells[at].extent for at in limit([_evidence(surface, c) for c in cells])
    )
    return holds, fails


def _evidence(surface: Surface, cell: CellResult) -> Evidence:
    reference = surface.baseline.tally.rate if surface.baseline.n else 1
    draws = []
    if (
        cell.outcomes is not None and cell.awaited is not None
    ):  # a trial that has not run is no evidence either way
        ran = cell.outcomes - np.outer([0, 0, 1], cell.awaited)
        draws = ran.T[ran.any(axis=0)].tolist()
    found, recall = Evidence.of(draws, reference), surface.cell(RECALL, cell.extent, cell.depth)
    if not recall.n and (recall.skipped or recall.planned):  # it may yet turn out to be forgotten
        return replace(found, of_holding=min(found.of_holding, TO_PASS_ON))
    return LOST if forgets(surface, cell) else found
