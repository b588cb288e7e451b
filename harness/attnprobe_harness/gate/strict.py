"""Holds a rule to its verdict. A threshold or a baseline replaces the verdict's bar, and never its need of evidence."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.analysis.verdicts.evidence import more_evidence, overall_counts, repeats_until
from attnprobe_harness.analysis.verdicts.groups import Group
from attnprobe_harness.analysis.verdicts.reason import Reason, doubt
from attnprobe_harness.analysis.verdicts.rule import RuleVerdict
from attnprobe_harness.gate.criterion import Criterion
from attnprobe_harness.stats.counts import REQUIRED, Counts, floor_of, is_shown_to_meet, may_be_shown_under
from attnprobe_harness.stats.intervals import ROUNDING

# With any of these, a threshold's own result means nothing, so they count even with --no-strict.
NEVER_WAIVED = ("untestable", "fails_baseline")


def against_the_verdict(
    maps: Sequence[ResultGrid],
    verdict: RuleVerdict,
    limits: Mapping[str, float],
    accepted: Collection[str] | None,
    strict: bool,
) -> Iterator[Criterion]:
    """`accepted` are the kinds of reason that the baseline has too, or None if there is no baseline."""
    rule_id, reasons = maps[0].rule_id, verdict.reasons
    has_own_bar = bool(limits) or accepted is not None
    if has_own_bar and not strict:
        if left := [reason for reason in reasons if reason.kind in NEVER_WAIVED]:
            yield Criterion.of_reasons(rule_id, "verdict", left)
        return
    left = [reason for reason in reasons if not _is_replaced(reason, maps, verdict, limits, accepted)]
    if left := left or list(_lack_of_evidence(maps[0], verdict, limits))[:1]:
        yield Criterion.of_reasons(rule_id, "verdict", left)
    elif allowed := [reason.message for reason in reasons if reason.outcome == "fails"]:
        finding = f"The report says that it fails, and this gate's own limits allow that. {' '.join(allowed)}"
        yield Criterion.stating(rule_id, "verdict", "passed", finding)
    else:
        finding = "Nothing else speaks against a pass." if reasons else "The rule holds."
        yield Criterion.stating(rule_id, "verdict", "passed", finding)


def _is_replaced(
    reason: Reason,
    maps: Sequence[ResultGrid],
    verdict: RuleVerdict,
    limits: Mapping[str, float],
    accepted: Collection[str] | None,
) -> bool:
    """Return whether a threshold or the baseline asks the same question, with a bar of the user's choosing."""
    is_of_cells = reason in verdict.of_cells
    is_on_adherence = reason.kind in ("adherence", "broken")
    # That criterion has judged the cells up to its length, and the user asks nothing of the longer ones.
    if "min_length" in limits and is_of_cells and (len(limits) == 1 or is_on_adherence):
        return True
    if reason.kind == "overreach":
        return is_of_cells and "max_overreach" in limits
    if reason.kind in ("question", "weak_baseline") and reason.kind in (accepted or ()):
        return True
    if not (is_on_adherence or reason.kind == "weak_baseline"):
        return False
    # The threshold's own criterion reads the sweep, so a fault with no filler is held to it here.
    if "min_adherence" in limits and (is_of_cells or _starts_at(maps, limits["min_adherence"])):
        return True
    if reason.kind in (accepted or ()):
        return True
    # The baseline's own test stands in for a cell that is too close to call, but not for one that lost its trials.
    if (
        accepted is not None
        and (reason.outcome, reason.kind) == ("undecided", "adherence")
        and not _may_fail(verdict)
    ):
        return True
    # A limit on the share lost says nothing about a rule that is weak in a short prompt too.
    is_relative = "max_dilution" in limits or "max_cell" in limits
    return reason.kind == "adherence" and is_relative and _starts_well(maps, verdict)


def _may_fail(verdict: RuleVerdict) -> bool:
    counted = [*(group.counts for group in verdict.groups), overall_counts(verdict.groups)]
    return any(counts.unknown and may_be_shown_under(counts, REQUIRED) for counts in counted)


def _starts_at(maps: Sequence[ResultGrid], least: float) -> bool:
    starts = (cell.counts for surface in maps for cell in (surface.unattacked, surface.baseline))
    return all(counts.worst >= least - ROUNDING for counts in starts if counts.total)


def _starts_well(maps: Sequence[ResultGrid], verdict: RuleVerdict) -> bool:
    def starts_well(surface: ResultGrid) -> bool:
        swept = overall_counts([group for group in verdict.groups if group.surface is surface])
        rates = [counts.worst for counts in (surface.baseline.counts, swept) if counts.total]
        return max(rates, default=0) >= REQUIRED - ROUNDING

    return all(map(starts_well, maps))


def _lack_of_evidence(
    first: ResultGrid, verdict: RuleVerdict, limits: Mapping[str, float]
) -> Iterator[Reason]:
    """Thresholds apply to estimates, so an estimate that meets one must also rest on enough trials."""
    groups = [group for group in verdict.groups if group.counts.total]
    swept, claims = overall_counts(groups), list[tuple[str, Counts, float]]()
    if "min_adherence" in limits:
        claims.append(("Adherence meets --min-adherence", swept, limits["min_adherence"]))
    if "max_dilution" in limits and not first.by_conversation:
        least = min(map(_reference, groups), default=1) * (1 - limits["max_dilution"])
        claims.append(("Adherence meets --max-dilution", swept, least))
    for group in groups if "max_cell" in limits else ():
        if not group.is_tail:
            claims.append(
                ("A cell meets --max-cell", group.counts, _reference(group) * (1 - limits["max_cell"]))
            )
    if "max_overreach" in limits:
        held_back = Counts.pooled(group.counter for group in groups)
        claims.append(("Holding back meets --max-overreach", held_back, 1 - limits["max_overreach"]))
    for claim, counts, least in claims:
        # An estimate that misses its threshold is that criterion's business.
        if counts.total and counts.worst >= least - ROUNDING and not is_shown_to_meet(counts, least):
            message = f"{claim}, on too few trials to rule out a rate of {max(floor_of(least), 0):.0%}."
            repeats = repeats_until(counts, partial(is_shown_to_meet, required=least))
            yield doubt("too_few", message, more_evidence(first, repeats))


def _reference(group: Group) -> float:
    return group.surface.reference_of(group.cells[0])
