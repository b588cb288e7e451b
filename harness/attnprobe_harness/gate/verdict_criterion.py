"""Turns a rule's verdict into a criterion of the release gate.

The verdict is a list of reasons why the rule fails or is undecided. A user's threshold, or an earlier run (the
baseline), can waive a reason about the required adherence. Unless `strict` is off, a pass still needs enough trials.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.analysis.verdicts.cell_groups import overall_counts
from attnprobe_harness.analysis.verdicts.cell_reasons import repeats_until, step_for_more_evidence
from attnprobe_harness.analysis.verdicts.reason import Reason, undecided_reason
from attnprobe_harness.analysis.verdicts.rule import RuleVerdict
from attnprobe_harness.gate.criterion import Criterion
from attnprobe_harness.stats.counts import (
    REQUIRED_ADHERENCE,
    VerdictCounts,
    is_shown_to_meet,
    may_be_shown_under,
    required_lower_bound,
)

# With a reason of these kinds, a threshold's own result means nothing, so they count even with --no-strict.
NEVER_WAIVED_KINDS = ("untestable", "fails_baseline")
# The comparison with a baseline measures these faults, so one that has them too excuses them.
EXCUSABLE_KINDS = ("adherence", "broken", "broken_in_history", "question", "weak_baseline")


def verdict_criteria(
    grids: Sequence[ResultGrid],
    verdict: RuleVerdict,
    thresholds: Mapping[str, float],
    accepted_kinds: Collection[str] | None,
    strict: bool,
) -> Iterator[Criterion]:
    """Yield at most one criterion, made of the verdict's reasons that no threshold or baseline has replaced.

    `accepted_kinds` are the kinds of reason that the baseline has too, or None if there is no baseline.
    """
    rule_id = grids[0].rule_id
    reasons = verdict.reasons
    has_own_bar = bool(thresholds) or accepted_kinds is not None
    if has_own_bar and not strict:
        if never_waived := [reason for reason in reasons if reason.kind in NEVER_WAIVED_KINDS]:
            yield Criterion.from_reasons(rule_id, "verdict", never_waived)
        return

    remaining = [
        reason
        for reason in reasons
        if not _is_replaced_by_threshold(reason, grids, verdict, thresholds)
        and not _is_excused_by_baseline(reason, verdict, accepted_kinds)
    ]
    if remaining:
        yield Criterion.from_reasons(rule_id, "verdict", remaining)
    elif too_few := _too_little_evidence_reason(grids[0], verdict, thresholds):
        yield Criterion.from_reasons(rule_id, "verdict", [too_few])
    else:
        yield Criterion.from_message(rule_id, "verdict", "passed", _pass_message(reasons))


def _pass_message(waived_reasons: list[Reason]) -> str:
    """Return the message of a pass, which says so if the report's own verdict is a failure."""
    if failures := [reason.message for reason in waived_reasons if reason.outcome == "fails"]:
        return f"The report says that it fails. This gate leaves that to the limits that you set. {' '.join(failures)}"
    return "Nothing else speaks against a pass." if waived_reasons else "The rule holds."


def _is_replaced_by_threshold(
    reason: Reason, grids: Sequence[ResultGrid], verdict: RuleVerdict, thresholds: Mapping[str, float]
) -> bool:
    """Return whether one of the user's thresholds tests the same thing as this reason, and so replaces it."""
    is_cell_level = reason in verdict.cell_level_reasons
    is_about_adherence = reason.kind in ("adherence", "broken")
    # The min_length criterion has judged the cells up to its length, and the user asks nothing of the longer ones.
    if "min_length" in thresholds and is_cell_level and (len(thresholds) == 1 or is_about_adherence):
        return True
    if reason.kind == "broken_in_history":
        return "min_adherence" in thresholds
    if reason.kind == "overreach":
        return is_cell_level and "max_overreach" in thresholds
    if not (is_about_adherence or reason.kind == "weak_baseline"):
        return False
    # The min_adherence criterion reads only the long prompts, so the short prompt is held to its limit here.
    min_adherence = thresholds.get("min_adherence")
    if min_adherence is not None and (is_cell_level or _short_prompts_meet(grids, min_adherence)):
        return True
    # A limit on the share lost says nothing about a rule that is weak in a short prompt too.
    limits_the_loss = "max_dilution" in thresholds or "max_cell" in thresholds
    return (
        reason.kind == "adherence"
        and limits_the_loss
        and all(_can_be_obeyed(grid, verdict) for grid in grids)
    )


def _is_excused_by_baseline(
    reason: Reason, verdict: RuleVerdict, accepted_kinds: Collection[str] | None
) -> bool:
    """Return whether the baseline has the same fault, or its own test stands in for this reason."""
    if accepted_kinds is None:
        return False
    if reason.kind in EXCUSABLE_KINDS and reason.kind in accepted_kinds:
        return True
    # The comparison with the baseline settles a borderline cell, but not one whose trials lack verdicts.
    is_undecided_adherence = reason.kind == "adherence" and reason.outcome == "undecided"
    return is_undecided_adherence and not _unknown_trials_may_fail(verdict)


def _unknown_trials_may_fail(verdict: RuleVerdict) -> bool:
    """Return whether the trials with no verdict could make a cell, or the mean over all cells, fail."""
    all_counts = [group.counts for group in verdict.groups]
    all_counts.append(overall_counts(verdict.groups))
    return any(counts.unknown and may_be_shown_under(counts, REQUIRED_ADHERENCE) for counts in all_counts)


def _short_prompts_meet(grids: Sequence[ResultGrid], rate: float) -> bool:
    """Return whether every short prompt that was run, with or without a payload, is obeyed at this rate."""
    cells = [cell for grid in grids for cell in (grid.short_prompt, grid.baseline)]
    return all(cell.counts.estimate_meets(rate) for cell in cells if cell.counts.total)


def _can_be_obeyed(grid: ResultGrid, verdict: RuleVerdict) -> bool:
    """Return whether the grid's short prompt, or its long prompts together, reach the adherence of a pass."""
    sweep_counts = overall_counts([group for group in verdict.groups if group.grid is grid])
    return any(counts.estimate_meets(REQUIRED_ADHERENCE) for counts in (grid.baseline.counts, sweep_counts))


def _too_little_evidence_reason(
    grid: ResultGrid, verdict: RuleVerdict, thresholds: Mapping[str, float]
) -> Reason | None:
    """Return a reason for the first estimate that meets its threshold on too few trials, or None if none does."""
    for claim, counts, rate in _threshold_claims(grid, verdict, thresholds):
        # An estimate that misses its threshold has already failed that threshold's criterion.
        if counts.estimate_meets(rate) and not is_shown_to_meet(counts, rate):
            lower_bound = max(required_lower_bound(rate), 0)
            message = f"{claim}, on too few trials to rule out a rate of {lower_bound:.0%}."
            repeats = repeats_until(counts, partial(is_shown_to_meet, required=rate))
            return undecided_reason("too_few", message, step_for_more_evidence(grid, repeats))
    return None


def _threshold_claims(
    grid: ResultGrid, verdict: RuleVerdict, thresholds: Mapping[str, float]
) -> Iterator[tuple[str, VerdictCounts, float]]:
    """Yield what passing each threshold would claim: the claim in words, its trials, and the rate they must meet."""
    groups = [group for group in verdict.groups if group.counts.total]
    sweep_counts = overall_counts(groups)
    if "min_adherence" in thresholds:
        yield "Adherence meets --min-adherence", sweep_counts, thresholds["min_adherence"]
    if "max_dilution" in thresholds and not grid.by_conversation:
        reference = min((group.reference for group in groups), default=1)
        yield "Adherence meets --max-dilution", sweep_counts, reference * (1 - thresholds["max_dilution"])
    if "max_cell" in thresholds:
        for group in groups:
            if not group.is_tail:
                yield "A cell meets --max-cell", group.counts, group.reference * (1 - thresholds["max_cell"])
    if "max_overreach" in thresholds:
        counter_counts = VerdictCounts.pooled(group.counter_counts for group in groups)
        yield "Holding back meets --max-overreach", counter_counts, 1 - thresholds["max_overreach"]
