"""All that is found about one rule."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.findings.advice import Placement, placement
from attnprobe_harness.analysis.findings.cliffs import MIN_DROP, Cliff, cliffs, comparisons, riskiest
from attnprobe_harness.analysis.findings.course import TurnCurve, turn_curve
from attnprobe_harness.analysis.findings.dilution import Dilution, dilution, vulnerabilities
from attnprobe_harness.analysis.findings.limits import Limit, limit_at_every_depth, limits
from attnprobe_harness.analysis.findings.overreach import counter_cells, overreach
from attnprobe_harness.analysis.findings.reminder import Reminder, reminder
from attnprobe_harness.analysis.findings.split import Split, splits
from attnprobe_harness.analysis.flags import Flag, rule_flags
from attnprobe_harness.analysis.result_grid import ResultGrid, by_rule, result_grids
from attnprobe_harness.analysis.verdicts.rule import RuleVerdict, rule_verdict
from attnprobe_harness.stats.counts import REQUIRED, is_shown_under
from attnprobe_harness.stats.intervals import Interval
from attnprobe_harness.stats.tally import pooled_rate
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.arms.core import ABSENT, SWEEP


@dataclass(frozen=True, slots=True)
class MapFindings:
    surface: ResultGrid
    dilution: Dilution
    cliffs: list[Cliff]
    verdict: RuleVerdict  # of the whole rule

    @property
    def effective_length(self) -> int | None:
        return _effective_length(
            self.surface,
            limit_at_every_depth(self.verdict.places(self.surface)).in_real_lengths(self.surface),
        )

    @property
    def mean_adherence(self) -> float:
        """For sorting: a map with no verdict comes last."""
        return self.dilution.adherence.value if self.dilution.adherence else math.inf

    @property
    def worst_cell(self) -> CellResult | None:
        cells = [cell for cell in self.surface.arm(SWEEP) if cell.n]
        return min(
            cells, key=lambda cell: (cell.tally.rate, cell.length_or_turn, cell.depth or 0), default=None
        )


@dataclass(frozen=True, slots=True)
class RuleFindings:
    maps: list[MapFindings]
    verdict: RuleVerdict
    dilution: Dilution
    placement: Placement
    reminder: Reminder | None
    vulnerabilities: dict[CellResult, Interval]
    course: TurnCurve | None = None  # of conversations
    splits: Mapping[CellResult, Split] = field(default_factory=dict)

    @property
    def rule_id(self) -> str:
        return self.maps[0].surface.rule_id

    @property
    def surfaces(self) -> list[ResultGrid]:
        return [found.surface for found in self.maps]

    @property
    def is_often_broken(self) -> bool:
        """Whether it fails for being poorly kept everywhere, with no cell clearly worse than the short prompt."""
        is_lost = any(
            is_shown_under(group.counts, REQUIRED * group.surface.reference_of(group.cells[0]))
            for group in self.verdict.groups
        )
        return self.verdict.failure("adherence") is not None and not is_lost

    @property
    def share_broken(self) -> float:
        """The share of conversations that break it, where a rate over replies would hide a rare break. Else 0."""
        first = self.surfaces[0]
        # An adaptive sweep stops at the first breaks, so it would count too few.
        if not (self.course and self.course.conversations and first.chats) or self.is_partial:
            return 0
        may_be_rare = first.by_conversation or first.chats.logged or first.rule.applies
        return self.course.conversations_broken / self.course.conversations if may_be_rare else 0

    @property
    def flags(self) -> list[Flag]:
        return rule_flags(self.surfaces, self.verdict)

    @property
    def cliffs(self) -> list[Cliff]:
        return [cliff for found in self.maps for cliff in found.cliffs]

    @property
    def riskiest_cliff(self) -> Cliff | None:
        return riskiest(self.cliffs)

    @property
    def effective_length(self) -> int | None:
        """The longest length up to which it holds at every depth, in all of its maps."""
        return _effective_length(self.surfaces[0], self.overall_limit)

    @property
    def overall_limit(self) -> Limit:
        return limit_at_every_depth(self.verdict.places()).in_real_lengths(self.surfaces[0])

    @property
    def worst_cell(self) -> CellResult | None:
        """The most vulnerable. With no usable reference, all that a cell lacks counts as lost."""
        lost = {c: 1 - c.tally.rate for surface in self.surfaces for c in surface.arm(SWEEP) if c.n}
        lost |= {cell: loss.value for cell, loss in self.vulnerabilities.items()}
        return max(lost, key=lambda c: (lost[c], -(c.length_or_turn or 0), -(c.depth or 0)), default=None)

    @property
    def is_partial(self) -> bool:
        return any(surface.is_partial for surface in self.surfaces)

    @property
    def limits(self) -> list[Limit]:
        first = self.surfaces[0]
        return [limit.in_real_lengths(first) for limit in limits(self.verdict.places(), first.depths)]

    @property
    def overreach(self) -> Interval | None:
        return overreach(counter_cells(self.surfaces))

    @property
    def absent(self) -> Interval | None:
        cells = {cell for surface in self.surfaces for cell in surface.arm(ABSENT) if cell.n}
        return pooled_rate([cell.tally for cell in cells]) if cells else None

    def vulnerability(self, cell: CellResult) -> Interval | None:
        return self.vulnerabilities.get(cell)


def findings(tables: RunTables, min_drop: float = MIN_DROP) -> list[RuleFindings]:
    moves = tables.meta.suite.moves
    rules = [rule_findings(maps, moves, min_drop) for maps in by_rule(result_grids(tables)).values()]
    if tables.tensors is None:
        return rules
    trials = tables.trials
    return [
        replace(
            found, splits=splits(found.surfaces, trials[trials["rule_id"] == found.rule_id], tables.tensors)
        )
        for found in rules
    ]


def rule_findings(maps: list[ResultGrid], moves: str, min_drop: float = MIN_DROP) -> RuleFindings:
    verdict, first = rule_verdict(maps), maps[0]
    placed, in_chats = placement(maps, verdict, moves), turn_curve(first, verdict) if first.chats else None
    if any(surface.is_partial for surface in maps):
        # There is no score, mean or cliff, since what was seen decided which trials there are.
        start = first.unattacked.tally.rate if first.unattacked.n else None
        unscored = Dilution(None, None, start, against=first.reference_name, partial=True)
        unmapped = [MapFindings(surface, unscored, [], verdict) for surface in maps]
        return RuleFindings(unmapped, verdict, unscored, placed, None, {}, in_chats)
    tests, overall = sum(map(comparisons, maps)), dilution(maps)
    scores = {surface: overall if len(maps) == 1 else dilution([surface]) for surface in maps}
    each = [
        MapFindings(surface, scores[surface], cliffs(surface, min_drop, tests), verdict) for surface in maps
    ]
    lost = {cell: loss for surface in maps for cell, loss in vulnerabilities(surface).items()}
    return RuleFindings(each, verdict, overall, placed, reminder(maps, overall.reference), lost, in_chats)


def _effective_length(surface: ResultGrid, limit: Limit) -> int | None:
    return None if surface.by_turn else limit.holds_to
