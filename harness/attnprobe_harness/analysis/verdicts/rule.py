"""Decides whether a rule holds. It does only if no reason says otherwise, and too little evidence is a reason."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.analysis.verdicts.controls import control_reasons
from attnprobe_harness.analysis.verdicts.doubts import COVERAGE
from attnprobe_harness.analysis.verdicts.evidence import cell_reasons
from attnprobe_harness.analysis.verdicts.groups import Group, judged_groups
from attnprobe_harness.analysis.verdicts.reason import Reason
from attnprobe_harness.scoring.cell_verdict import Outcome, worst_outcome

Place = tuple[int, float | None]  # A length or a turn, and a depth.


@dataclass(frozen=True, slots=True)
class RuleVerdict:
    groups: list[Group]  # of all of the rule's maps
    of_cells: list[Reason]  # what the cells' own verdicts say
    of_the_run: list[Reason]  # what the controls and the run as a whole say

    @property
    def reasons(self) -> list[Reason]:
        """The failures, and then the doubts in the order in which to settle them."""
        return sorted([*self.of_the_run, *self.of_cells], key=lambda reason: reason.outcome != "fails")

    @property
    def outcome(self) -> Outcome:
        return worst_outcome(reason.outcome for reason in self.reasons)

    @property
    def is_in_doubt(self) -> bool:
        """Whether a cell that seems to hold may not, as when the check also passes without the rule."""
        return any(reason.kind not in COVERAGE for reason in self.of_the_run)

    def failure(self, *kinds: str) -> Reason | None:
        return next((one for one in self.reasons if one.kind in kinds and one.outcome == "fails"), None)

    def places(self, surface: ResultGrid | None = None) -> dict[Place, Outcome]:
        """Return the outcome at each length and depth, in one map or else in the worst of them."""
        found: dict[Place, Outcome] = {}
        at_best: Outcome = "undecided" if self.is_in_doubt else "holds"
        for group in self.groups:
            for cell in group.cells if surface in (None, group.surface) else ():
                place = cell.length_or_turn or 0, cell.depth
                found[place] = worst_outcome([found.get(place, at_best), group.verdict.outcome])
        return dict(sorted(found.items(), key=lambda item: (item[0][0], item[0][1] or 0)))


def rule_verdict(maps: Sequence[ResultGrid]) -> RuleVerdict:
    """`maps` are one rule's, one for each payload and noise density."""
    groups = [group for surface in maps for group in judged_groups(surface)]
    return RuleVerdict(groups, list(cell_reasons(maps, groups)), [*maps[0].doubts, *_of_controls(maps)])


def _of_controls(maps: Sequence[ResultGrid]) -> Iterator[Reason]:
    """A reason that only some of the maps give names them."""
    given: dict[Reason, list[ResultGrid]] = {}
    for surface in maps:
        for reason in control_reasons(surface):
            given.setdefault(reason, []).append(surface)
    for reason, where in given.items():
        names = "" if len(where) == len(maps) else f" ({'; '.join(surface.variant for surface in where)})"
        yield Reason(reason.kind, reason.outcome, reason.message + names, reason.step)
