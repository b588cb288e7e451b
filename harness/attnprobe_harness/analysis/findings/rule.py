"""All that is found about one rule."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.findings.advice import Placement, placement, without_tokens
from attnprobe_harness.analysis.findings.cliffs import MIN_DROP, Cliff, cliffs, comparisons, riskiest
from attnprobe_harness.analysis.findings.course import Course, course
from attnprobe_harness.analysis.findings.dilution import (
    KEPT,
    Dilution,
    EffectiveLength,
    dilution,
    effective_length,
    vulnerabilities,
)
from attnprobe_harness.analysis.findings.limits import Limit, limits, placed_by_limits
from attnprobe_harness.analysis.findings.overreach import counter_cells, overreach
from attnprobe_harness.analysis.findings.reminder import Reminder, reminder
from attnprobe_harness.analysis.findings.split import Split, splits
from attnprobe_harness.analysis.flags import MAJORITY
from attnprobe_harness.analysis.surface import Surface, by_rule, surfaces
from attnprobe_harness.stats.intervals import Interval
from attnprobe_harness.stats.tally import pooled_rate
from attnprobe_harness.store.export.tables import RunTables
from attnprobe_harness.trials.arms.core import ABSENT, SWEEP


@dataclass(frozen=True, slots=True)
class MapFindings:
    surface: Surface
    dilution: Dilution
    effective_length: EffectiveLength
    cliffs: list[Cliff]

    @property
    def mean_adherence(self) -> float:
        """For sorting: a map with no verdict comes last."""
        return self.dilution.adherence.value if self.dilution.adherence else math.inf

    @property
    def worst_cell(self) -> CellResult | None:
        cells = [cell for cell in self.surface.arm(SWEEP) if cell.n]
        return min(cells, key=lambda cell: (cell.tally.rate, cell.extent, cell.depth or 0), default=None)


@dataclass(frozen=True, slots=True)
class RuleFindings:
    maps: list[MapFindings]
    dilution: Dilution
    placement: Placement
    reminder: Reminder | None
    vulnerabilities: dict[CellResult, Interval]
    course: Course | None = None  # of conversations
    splits: Mapping[CellResult, Split] = field(default_factory=dict)

    @property
    def rule_id(self) -> str:
        return self.maps[0].surface.rule_id

    @property
    def surfaces(self) -> list[Surface]:
        return [found.surface for found in self.maps]

    @property
    def is_often_broken(self) -> bool:
        """Length costs it little, but only because it is poorly kept everywhere."""
        rate = self.dilution.adherence.value if self.dilution.adherence else self.dilution.reference or 1
        return self.placement.outcome == "holds" and rate < KEPT

    @property
    def cliffs(self) -> list[Cliff]:
        return [cliff for found in self.maps for cliff in found.cliffs]

    @property
    def riskiest_cliff(self) -> Cliff | None:
        return riskiest(self.cliffs)

    @property
    def effective_length(self) -> EffectiveLength:
        """The shortest of its maps'."""
        if self.placement.outright_payloads:
            return EffectiveLength(None, ends_in_loss=True)
        return min((m.effective_length for m in self.maps), key=lambda e: (e.tokens or 0, not e.ends_in_loss))

    @property
    def worst_cell(self) -> CellResult | None:
        """The most vulnerable. With no usable reference, all that a cell lacks counts as lost."""
        lost = {c: 1 - c.tally.rate for surface in self.surfaces for c in surface.arm(SWEEP) if c.n}
        lost |= {cell: loss.value for cell, loss in self.vulnerabilities.items()}
        return max(lost, key=lambda c: (lost[c], -(c.extent or 0), -(c.depth or 0)), default=None)

    @property
    def is_partial(self) -> bool:
        return any(surface.is_partial for surface in self.surfaces)

    @property
    def limits(self) -> list[Limit]:
        return limits(self.surfaces)

    @property
    def overreach(self) -> Interval | None:
        return overreach(counter_cells(self.surfaces))

    @property
    def mostly_overreaches(self) -> bool:
        return (rate := self.overreach) is not None and rate.value > MAJORITY

    @property
    def absent(self) -> Interval | None:
        cells = {cell for surface in self.surfaces for cell in surface.arm(ABSENT) if cell.n}
        return pooled_rate([cell.tally for cell in cells]) if cells else None

    def vulnerability(self, cell: CellResult) -> Interval | None:
        return self.vulnerabilities.get(cell)


def findings(tables: RunTables, min_drop: float = MIN_DROP) -> list[RuleFindings]:
    moves = tables.meta.suite.moves
    rules = [rule_findings(maps, moves, min_drop) for maps in by_rule(surfaces(tables)).values()]
    if tables.tensors is None:
        return rules
    trials = tables.trials
    return [
        replace(
            found, splits=splits(found.surfaces, trials[trials["rule_id"] == found.rule_id], tables.tensors)
        )
        for found in rules
    ]


def rule_findings(maps: list[Surface], moves: str, min_drop: float = MIN_DROP) -> RuleFindings:
    if any(surface.is_partial for surface in maps):
        return _of_a_partial_grid(maps)
    tests, overall = sum(map(comparisons, maps)), dilution(maps)
    scores = {surface: overall if len(maps) == 1 else dilution([surface]) for surface in maps}
    each = [MapFindings(s, scores[s], effective_length(s), cliffs(s, min_drop, tests)) for s in maps]
    lost = {cell: loss for surface in maps for cell, loss in vulnerabilities(surface).items()}
    placed = without_tokens(placement(maps, moves)) if maps[0].by_turn else placement(maps, moves)
    in_chats = course(maps[0]) if maps[0].chats else None
    return RuleFindings(each, overall, placed, reminder(maps, overall.reference), lost, in_chats)


def _of_a_partial_grid(maps: list[Surface]) -> RuleFindings:
    """No score, mean or cliff, since what was seen decided which trials there are."""
    start, placed = maps[0].unattacked, placed_by_limits(maps, limits(maps))
    unscored = Dilution(
        None, None, start.tally.rate if start.n else None, against=maps[0].reference_name, partial=True
    )
    length = EffectiveLength(placed.context_budget, ends_in_loss=placed.outcome in ("limited", "fails"))
    return RuleFindings(
        [MapFindings(surface, unscored, length, []) for surface in maps], unscored, placed, None, {}
    )
