"""How long the prompt may be, at each depth and at every depth."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile

from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.analysis.verdicts.rule import Place
from attnprobe_harness.scoring.cell_verdict import Outcome, worst_outcome


@dataclass(frozen=True, slots=True)
class Limit:
    """In tokens, or in turns where conversations are cut by those."""

    depth: float | None
    holds_to: int | None  # The rule holds there, and at every shorter length that was tested.
    fails_at: int | None  # the shortest length at which it fails

    def in_real_lengths(self, surface: ResultGrid) -> "Limit":
        holds_to, fails_at = (at and surface.real_length(at) for at in (self.holds_to, self.fails_at))
        return Limit(self.depth, holds_to, fails_at)


def limits(places: Mapping[Place, Outcome], depths: list[float | None]) -> list[Limit]:
    return [_limit(depth, {at: one for (at, own), one in places.items() if own == depth}) for depth in depths]


def limit_at_every_depth(places: Mapping[Place, Outcome]) -> Limit:
    by_length: dict[int, list[Outcome]] = {}
    for (length, _), outcome in places.items():
        by_length.setdefault(length, []).append(outcome)
    return _limit(None, {length: worst_outcome(outcomes) for length, outcomes in by_length.items()})


def _limit(depth: float | None, outcomes: dict[int, Outcome]) -> Limit:
    holding = takewhile(lambda length: outcomes[length] == "holds", sorted(outcomes))
    failing = (length for length, outcome in outcomes.items() if outcome == "fails")
    return Limit(depth, max(holding, default=None), min(failing, default=None))
