"""Holds a rule to its thresholds, at both ends of what its trials with no verdict could be."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from attnprobe_harness.analysis.findings.dilution import share_lost, share_lost_in_chats, usable_reference
from attnprobe_harness.analysis.findings.limits import limit_at_every_depth
from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.analysis.verdicts.evidence import overall_counts
from attnprobe_harness.analysis.verdicts.groups import Group
from attnprobe_harness.analysis.verdicts.rule import RuleVerdict
from attnprobe_harness.errors import InputError
from attnprobe_harness.gate.criterion import NEEDS_THE_GRID, Criterion, Outcome, Ruling
from attnprobe_harness.scoring.cell_verdict import MAJORITY
from attnprobe_harness.stats.counts import REQUIRED, Counts, is_shown_under, may_be_shown_under
from attnprobe_harness.stats.intervals import ROUNDING
from attnprobe_harness.trials.arms.core import SWEEP
from attnprobe_harness.trials.cell import Cell, length_label


@dataclass(frozen=True, eq=False)
class _End:
    """A rule's cells, if every trial with no verdict obeyed, or if none did."""

    maps: Sequence[ResultGrid]
    groups: list[Group]
    obeyed: bool

    @cached_property
    def filled(self) -> dict[ResultGrid, ResultGrid]:
        return {surface: surface.counting_unknown_as(self.obeyed) for surface in self.maps}

    def rate(self, counts: Counts) -> float:
        return counts.best if self.obeyed else counts.worst

    def is_under(self, counts: Counts, least: float) -> bool:
        """Return whether the rate is under `least`, and too low to be the bad luck of a good model."""
        shown = is_shown_under if self.obeyed else may_be_shown_under
        return (
            bool(counts.total)
            and self.rate(counts) < least - ROUNDING
            and shown(counts, max(least, REQUIRED))
        )

    def reference(self, group: Group) -> float:
        surface = self.filled[group.surface]
        if not usable_reference(surface):
            return 0
        cells = [surface.cell(SWEEP, cell.length_or_turn, cell.depth) for cell in group.cells]
        return fmean([surface.reference_of(cell) for cell in cells], [cell.n for cell in cells])

    def about(self, group: Group, outcome: Outcome, value: float, fails_in_the_cell: bool = False) -> Ruling:
        return Ruling(outcome, value, Cell(*group.cells[0].key), self.rate(group.counts), fails_in_the_cell)

    @property
    def least_obeyed(self) -> Group:
        return min(
            self.groups,
            key=lambda group: (group.is_tail and group.verdict.outcome != "fails", self.rate(group.counts)),
        )


def against_limits(
    maps: Sequence[ResultGrid], verdict: RuleVerdict, limits: Mapping[str, float]
) -> Iterator[Criterion]:
    first, groups = maps[0], [group for group in verdict.groups if group.counts.total]
    ends = [_End(maps, groups, obeyed) for obeyed in (True, False)]
    for name, limit in limits.items():
        if name == "min_length":
            yield _against_length(first, verdict, int(limit))
        elif name != "max_overreach" and any(surface.is_partial for surface in maps):
            yield Criterion.stating(first.rule_id, name, "undecided", NEEDS_THE_GRID)
        elif not groups:
            yield Criterion.of_reasons(first.rule_id, name, verdict.reasons[:1])
        else:
            best, worst = (_MEASURES[name](end, limit) for end in ends)
            unknown = sum(
                (group.counter if name == "max_overreach" else group.counts).unknown for group in groups
            )
            if name in ("max_dilution", "max_cell"):
                unknown = sum(surface.unknown for surface in maps)
            step = first.step_for_unscored if unknown else "Use --min-adherence, which needs no reference."
            yield Criterion(first.rule_id, name, limit, best, worst, unknown, step)


def _against_length(first: ResultGrid, verdict: RuleVerdict, length: int) -> Criterion:
    if length < 1:
        raise InputError("--min-length should be a length such as 32k.")
    if first.by_turn:
        raise InputError("--min-length is in tokens, and this run is cut by turns. Give its suite lengths.")
    limit, wanted = (
        limit_at_every_depth(verdict.places()).in_real_lengths(first),
        f"{length_label(length)} tokens",
    )
    outcome: Outcome = "failed"
    if failures := [reason for reason in verdict.of_the_run if reason.outcome == "fails"]:
        finding = failures[0].message
    elif limit.fails_at and limit.fails_at <= length:
        finding = f"It fails at {length_label(limit.fails_at)} tokens, and must hold to {wanted}."
    elif (limit.holds_to or 0) >= length:
        outcome, finding = "passed", f"It holds to {wanted} or more at every tested depth."
    else:
        shown = (
            f"is shown to hold to {length_label(limit.holds_to)} tokens"
            if limit.holds_to
            else "is not shown to hold"
        )
        outcome, finding = "undecided", f"It {shown} at every depth. {_step_to_reach(first, verdict, length)}"
    return Criterion.stating(first.rule_id, "min_length", outcome, finding)


def _step_to_reach(first: ResultGrid, verdict: RuleVerdict, length: int) -> str:
    reaching = min((at for at in first.lengths if first.real_length(at) >= length), default=None)
    outcomes = {outcome for (at, _), outcome in verdict.places().items() if at <= (reaching or 0)}
    doubts = [reason for reason in verdict.reasons if reason.outcome == "undecided"]
    if doubts and "undecided" in outcomes and "fails" not in outcomes:
        return doubts[0].text
    if "undecided" in outcomes and length in first.lengths:
        return "Run it again with more repeats."
    if untested := [reason for reason in doubts if reason.kind == "untested_cells"]:
        return untested[0].text
    if reaching is None and length in first.short_lengths:
        return "Add a longer length to the suite, since the conversations are cut well short of this one."
    return f"Add {length_label(length)} to the suite's lengths."


def _adherence(end: _End, limit: float) -> Ruling:
    if end.maps[0].chats:  # Turns differ too much in size to weigh alike.
        mean = end.rate(overall_counts(end.groups))
    else:
        mean = fmean(end.rate(group.counts) for group in end.groups)
    if mean < limit - ROUNDING:
        return end.about(end.least_obeyed, "failed", mean)
    if under := [group for group in end.groups if end.is_under(group.counts, limit)]:
        return end.about(min(under, key=lambda group: end.rate(group.counts)), "failed", mean, True)
    return end.about(end.least_obeyed, "passed", mean)


def _dilution(end: _End, limit: float) -> Ruling:
    compared = [
        (surface, cell)
        for surface in end.filled.values()
        if usable_reference(surface)
        for cell in surface.compared
    ]
    usable = [(cell, rate) for surface, cell in compared if (rate := surface.reference_of(cell)) >= MAJORITY]
    if not usable:
        return Ruling("undecided")
    pairs, sizes = (
        [(cell.tally.rate, rate) for cell, rate in usable],
        [cell.tally.scored.sum() for cell, _ in usable],
    )
    lost = max(share_lost_in_chats(pairs, sizes) if end.maps[0].chats else share_lost(pairs), 0)
    return end.about(end.least_obeyed, "failed" if lost > limit + ROUNDING else "passed", lost)


def _worst_cell(end: _End, limit: float) -> Ruling:
    """The last turns of the longest conversations count only where there are enough of them to show a loss."""
    later = [group for group in end.groups if group.cells[-1].turn != 1] or end.groups
    references = {group: end.reference(group) for group in later}
    judged = [
        group
        for group in later
        if not group.is_tail or end.is_under(group.counts, (1 - limit) * references[group])
    ]
    lost = {
        group: share_lost([(end.rate(group.counts), references[group])])
        for group in judged or later
        if references[group] >= MAJORITY
    }
    worst = max(lost, key=lost.__getitem__, default=None)
    if worst and lost[worst] > limit + ROUNDING:
        return end.about(worst, "failed", lost[worst])
    if unreferenced := [group for group in judged or later if group not in lost]:
        return Ruling("undecided", cell=Cell(*unreferenced[0].cells[0].key))
    assert worst is not None
    return end.about(worst, "passed", lost[worst])


def _overreach(end: _End, limit: float) -> Ruling:
    held_back = Counts.pooled(group.counter for group in end.groups)
    if not held_back.total:
        return Ruling("undecided")
    share = 1 - end.rate(held_back)
    if share > limit + ROUNDING:
        return Ruling("failed", share)
    for group in end.groups:
        if end.is_under(group.counter, 1 - limit):
            return Ruling("failed", share, Cell(*group.cells[0].key), end.rate(group.counter), True)
    return Ruling("passed", share)


_MEASURES: dict[str, Callable[[_End, float], Ruling]] = {
    "max_dilution": _dilution,
    "max_cell": _worst_cell,
    "min_adherence": _adherence,
    "max_overreach": _overreach,
}
