"""Gathers everything that a report says about one rule: its verdict, scores, cliffs and placement.

A rule has one grid of cells, by length (or turn) and depth, for each injected attack (payload) and noise density. A
report draws each grid as a heatmap, called a map. A cliff is a sharp change in adherence between neighbouring cells.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.findings.attention_split import AttentionSplit, attention_splits
from attnprobe_harness.analysis.findings.cliffs import (
    MIN_DROP,
    Cliff,
    count_comparisons,
    find_cliffs,
    riskiest_of,
)
from attnprobe_harness.analysis.findings.dilution import (
    Dilution,
    ReminderEffect,
    cell_vulnerabilities,
    measure_dilution,
    reminder_effect,
)
from attnprobe_harness.analysis.findings.placement import (
    LengthLimit,
    Placement,
    find_placement,
    limit_at_every_depth,
    limits_by_depth,
)
from attnprobe_harness.analysis.findings.turn_curve import TurnCurve, build_turn_curve
from attnprobe_harness.analysis.notes import Flag, rule_flags
from attnprobe_harness.analysis.result_grid import ResultGrid, by_rule, result_grids
from attnprobe_harness.analysis.verdicts.rule import RuleVerdict, rule_verdict
from attnprobe_harness.stats.counts import REQUIRED_ADHERENCE, is_shown_under, pooled_rate
from attnprobe_harness.stats.intervals import Interval
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.arms import ABSENT, COUNTER, SWEEP


@dataclass(frozen=True, slots=True)
class MapFindings:
    """The findings in one of a rule's grids, which a report draws as one map."""

    grid: ResultGrid
    dilution: Dilution
    cliffs: list[Cliff]
    verdict: RuleVerdict  # This is the verdict of the whole rule.

    @property
    def effective_length(self) -> int | None:
        """Return the longest length in tokens up to which the rule holds at every depth of this grid."""
        if self.grid.by_turn:
            return None
        return limit_at_every_depth(self.grid, self.verdict.outcomes_by_place(self.grid)).holds_to

    @property
    def mean_adherence(self) -> float:
        """Return the mean adherence as a sort key. It is infinite if unknown, so that such a map comes last."""
        return self.dilution.adherence.value if self.dilution.adherence else math.inf

    @property
    def worst_cell(self) -> CellResult | None:
        """Return the least obeyed cell. Of equals, the shortest and then the shallowest comes first."""
        cells = [cell for cell in self.grid.arm(SWEEP) if cell.n]
        return min(
            cells, key=lambda cell: (cell.tally.rate, cell.length_or_turn, cell.depth or 0), default=None
        )


@dataclass(frozen=True, slots=True)
class RuleFindings:
    """The findings about one rule, over all of its grids."""

    maps: list[MapFindings]
    verdict: RuleVerdict
    dilution: Dilution  # This has the share of short-prompt adherence that long prompts lose.
    placement: Placement  # This has the lengths and depths at which the rule holds.
    reminder: ReminderEffect | None  # This is what repeating the rule before the question wins back.
    vulnerabilities: dict[CellResult, Interval]  # This is the share of adherence that each cell loses.
    turn_curve: TurnCurve | None = None  # It is None unless the contexts are conversations.
    attention_splits: Mapping[CellResult, AttentionSplit] = field(default_factory=dict)

    @property
    def rule_id(self) -> str:
        return self.maps[0].grid.rule_id

    @property
    def grids(self) -> list[ResultGrid]:
        return [map_findings.grid for map_findings in self.maps]

    @property
    def is_partial(self) -> bool:
        """Return whether an adaptive sweep skipped any of the rule's trials."""
        return any(grid.is_partial for grid in self.grids)

    @property
    def is_often_broken(self) -> bool:
        """Return whether the rule fails on adherence, though no cell is clearly worse than the short prompt."""
        is_lost_somewhere = any(
            is_shown_under(group.counts, REQUIRED_ADHERENCE * group.reference)
            for group in self.verdict.groups
        )
        return self.verdict.failure("adherence") is not None and not is_lost_somewhere

    @property
    def share_broken(self) -> float:
        """Return the share of conversations that break the rule, where a rate over replies would hide a rare break.

        Everywhere else it is 0. That includes an adaptive sweep, which stops at the first breaks and so counts too few.
        """
        grid = self.grids[0]
        if not (self.turn_curve and self.turn_curve.conversations and grid.conversations) or self.is_partial:
            return 0
        breaks_may_be_rare = grid.by_conversation or grid.conversations.logged or grid.rule.applies
        return (
            self.turn_curve.conversations_broken / self.turn_curve.conversations if breaks_may_be_rare else 0
        )

    @property
    def flags(self) -> list[Flag]:
        return rule_flags(self.grids, self.verdict)

    @property
    def cliffs(self) -> list[Cliff]:
        return [cliff for map_findings in self.maps for cliff in map_findings.cliffs]

    @property
    def riskiest_cliff(self) -> Cliff | None:
        return riskiest_of(self.cliffs)

    @property
    def limits(self) -> list[LengthLimit]:
        """Return how far the rule holds at each depth, in the worst of its grids."""
        return limits_by_depth(self.grids[0], self.verdict.outcomes_by_place())

    @property
    def overall_limit(self) -> LengthLimit:
        """Return how far the rule holds at every depth, in the worst of its grids."""
        return limit_at_every_depth(self.grids[0], self.verdict.outcomes_by_place())

    @property
    def effective_length(self) -> int | None:
        """Return the longest length in tokens up to which the rule holds at every depth, in all of its grids."""
        return None if self.grids[0].by_turn else self.overall_limit.holds_to

    @property
    def worst_cell(self) -> CellResult | None:
        """Return the cell that loses the most adherence. One with no entry in `vulnerabilities` is compared with 1."""
        losses = {cell: 1 - cell.tally.rate for cell in self._scored_cells(SWEEP)}
        losses |= {cell: loss.value for cell, loss in self.vulnerabilities.items()}
        return max(
            losses,
            key=lambda cell: (losses[cell], -(cell.length_or_turn or 0), -(cell.depth or 0)),
            default=None,
        )

    @property
    def overreach(self) -> Interval | None:
        """Return how often the rule fires on its counter-questions, which it should leave alone."""
        # The short prompt is left out, as it is from adherence.
        tallies = [cell.tally for cell in self._scored_cells(COUNTER) if cell.length_or_turn]
        if not tallies:
            return None
        restraint = pooled_rate(tallies)
        return Interval(1 - restraint.value, 1 - (restraint.high or 0), 1 - (restraint.low or 0))

    @property
    def absent_adherence(self) -> Interval | None:
        """Return how often the check passes in the absent arm, whose prompts lack the rule or the payload."""
        cells = set(self._scored_cells(ABSENT))  # The grids of different payloads share these cells.
        return pooled_rate([cell.tally for cell in cells]) if cells else None

    def vulnerability(self, cell: CellResult) -> Interval | None:
        return self.vulnerabilities.get(cell)

    def _scored_cells(self, arm: str) -> list[CellResult]:
        return [cell for grid in self.grids for cell in grid.arm(arm) if cell.n]


def run_findings(tables: RunTables, min_drop: float = MIN_DROP) -> list[RuleFindings]:
    """Return the findings about each of a run's rules. `min_drop` is the smallest change that is a cliff."""
    all_findings = []
    for rule_id, grids in by_rule(result_grids(tables)).items():
        findings = rule_findings(grids, tables.meta.suite.moves, min_drop)
        if tables.tensors is not None:
            trials = tables.trials[tables.trials["rule_id"] == rule_id]
            findings = replace(findings, attention_splits=attention_splits(grids, trials, tables.tensors))
        all_findings.append(findings)
    return all_findings


def rule_findings(grids: list[ResultGrid], moves: str, min_drop: float = MIN_DROP) -> RuleFindings:
    """Return the findings in one rule's grids, except the attention splits, which need the run's tensors."""
    verdict = rule_verdict(grids)
    if any(grid.is_partial for grid in grids):
        # An adaptive sweep's verdicts chose its trials, which would skew any score, mean or cliff.
        dilution = _dilution_without_score(grids[0])
        maps = [MapFindings(grid, dilution, cliffs=[], verdict=verdict) for grid in grids]
        reminder = None
        vulnerabilities = {}
    else:
        dilution = measure_dilution(grids)
        comparisons = sum(count_comparisons(grid) for grid in grids)
        maps = [
            MapFindings(
                grid,
                dilution=dilution if len(grids) == 1 else measure_dilution([grid]),
                cliffs=find_cliffs(grid, min_drop, comparisons),
                verdict=verdict,
            )
            for grid in grids
        ]
        reminder = reminder_effect(grids, dilution.reference)
        vulnerabilities = {cell: loss for grid in grids for cell, loss in cell_vulnerabilities(grid).items()}
    return RuleFindings(
        maps=maps,
        verdict=verdict,
        dilution=dilution,
        placement=find_placement(grids, verdict, moves),
        reminder=reminder,
        vulnerabilities=vulnerabilities,
        turn_curve=build_turn_curve(grids[0], verdict) if grids[0].conversations else None,
    )


def _dilution_without_score(grid: ResultGrid) -> Dilution:
    """Return all that is known of an adaptive sweep's dilution, which is its reference."""
    reference = grid.short_prompt.tally.rate if grid.short_prompt.n else None
    return Dilution(
        score=None, adherence=None, reference=reference, reference_name=grid.reference_name, is_partial=True
    )
