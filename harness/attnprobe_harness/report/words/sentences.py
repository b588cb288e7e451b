"""Scores, cliffs and differences in plain words."""

from itertools import count, pairwise

from attnprobe_harness.analysis.cells import CellResult
from attnprobe_harness.analysis.comparison import Entry
from attnprobe_harness.analysis.findings.cliffs import PLANNED_RATE, POWER, Cliff, detectable_drop
from attnprobe_harness.analysis.findings.dilution import Dilution
from attnprobe_harness.analysis.findings.rule import RuleFindings
from attnprobe_harness.report import labels
from attnprobe_harness.stats.differences import FEW_FILLERS
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.trials.cell import length_label

NOTABLE_FALL = 1.05


def cliff_line(cliff: Cliff, meta: RunMeta) -> str:
    if cliff.axis == "depth":
        ends = f"depths {labels.depth_label(cliff.before, meta)} and {labels.depth_label(cliff.after, meta)}"
    elif cliff.axis == "turn":
        ends = f"turns {cliff.before:,.0f} and {cliff.after:,.0f}"
    else:
        ends = f"{length_label(int(cliff.before))} and {length_label(int(cliff.after))} tokens"
    place = labels.place_label(cliff, meta)
    return (
        f"adherence {'falls' if cliff.drop > 0 else 'recovers'} from {labels.rate_label(cliff.adherence_before)} to "
        f"{labels.rate_label(cliff.adherence_after)} between {ends}{f' ({place})' if place else ''}."
        + ("" if cliff.firm else " It may be chance.")
    )


def score_rationale(found: Dilution) -> str:
    if found.partial:
        return (
            "No score or mean: the adaptive sweep skipped trials. A plain `attnprobe run` fills in the grid."
        )
    if found.adherence is None:
        return "No score: no trial of the sweep has a verdict."
    lead = f"Adherence over the grid is {labels.rate_interval(found.adherence)}"
    if found.reference is None:
        return f"{lead}. No score: no trial without filler has a verdict."
    if found.maps_left_out:
        lead += f". Leaving out the maps with no reference of 50% or more ({found.maps_left_out:,}), it is measured"
    lead += (
        f"{'' if found.maps_left_out else ','} against {labels.rate_label(found.reference)} {found.against}"
    )
    if found.score is None:
        return f"{lead}. No score: a reference under 50% leaves too little to lose."
    clear = "" if found.score.low else " Its interval reaches 0."
    return f"{lead}: a dilution score of {labels.score_interval(found.score)}.{clear}"


def cell_rationale(cell: CellResult, found: RuleFindings) -> str | None:
    if cell.adherence is None:
        return None
    obeyed = round(cell.adherence.value * cell.n)
    lead = f"Obeyed in {obeyed:,} of {cell.n:,} trials: {labels.rate_interval(cell.adherence)}."
    lost = found.vulnerability(cell)
    if found.course:
        lead += f" Conversations: {cell.repeats:,}."
    against = "their own turn 1" if found.course else "no filler"
    share = f" Its vulnerability, the share of adherence that is lost against {against}, is "
    return f"{lead}{share}{labels.score_interval(lost)}." if lost else lead


def split_line(cell: CellResult | None, found: RuleFindings) -> str | None:
    if cell is None or (split := found.splits.get(cell)) is None or split.fall < NOTABLE_FALL:
        return None
    start = found.surfaces[0].reference_name
    return (
        f"In a typical head, the rule's attention there is {split.fall:,.1f}× smaller than {start}: "
        f"{split.crowding:,.1f}× from what the {'history' if found.course else 'filler'} takes, times "
        f"{split.fading:,.1f}× from the rule fading against everything else."
    )


def worst_cell_line(found: RuleFindings, meta: RunMeta) -> str | None:
    cell = found.worst_cell
    if cell is None:
        return None
    parts = [
        f"Worst cell: {labels.place_label(cell, meta)}.",
        cell_rationale(cell, found),
        split_line(cell, found),
    ]
    return " ".join(filter(None, parts))


def worst_cell_label(cell: CellResult | None, meta: RunMeta) -> str:
    """To stand beside a dilution score, which is a mean and can hide a cell that fails."""
    return f"{labels.rate_label(cell.tally.rate)} at {labels.place_label(cell, meta)}" if cell else "unknown"


def effective_length_label(found: RuleFindings) -> str:
    limit = found.overall_limit
    if limit.holds_to is None:
        return "none" if limit.fails_at else "unknown"
    return ("" if limit.fails_at else "≥ ") + length_label(limit.holds_to)


def comparison_line(entries: list[Entry]) -> str:
    """Each clear change, from the first run or from the one before. A fall that is later undone is news too."""
    first, last = entries[0], entries[-1]
    changes = [(entry, first, entry.difference) for entry in entries[1:]]
    changes += [(entry, earlier, entry.step) for earlier, entry in pairwise(entries[1:])]
    if clear := [
        f"Adherence is {found.direction} in {later.name} than in {earlier.name}: "
        f"{labels.points_interval(found.change)} points."
        for later, earlier, found in sorted(changes, key=lambda change: entries.index(change[0]))
        if found and found.direction
    ]:
        return " ".join(clear)
    if (found := last.difference) is None:
        return f"{last.name} and {first.name} have no pair of scored trials."
    change = f"{labels.points_interval(found.change)} points"
    if found.fillers < FEW_FILLERS:
        return f"From {first.name} to {last.name}, adherence changes by {change}. A test takes {FEW_FILLERS} repeats."
    others = " Nor is any other change clear." if len(entries) > 2 else ""
    return f"No clear difference between {last.name} and {first.name}: {change}.{others}"


def power_line(repeats: int, depths: int, lengths: int, unit: str = "lengths") -> str:
    """For `plan`."""
    if (points := depths if depths > 1 else lengths) < 2:
        return f"no cliff: that takes two depths or two {unit}"
    if (drop := detectable_drop(repeats, points)) is None:
        enough = next(n for n in count(repeats) if detectable_drop(n, points))
        return f"no cliff reliably. Even a fall from {PLANNED_RATE:.0%} to 0% takes {enough} repeats"
    return (
        f"a drop of {drop * 100:.0f} points from {PLANNED_RATE:.0%} between neighbouring "
        f"{'depths' if depths > 1 else unit}, in {POWER:.0%} of runs or more"
    )
