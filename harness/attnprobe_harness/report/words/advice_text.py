"""Where to put a rule, and on what grounds, in plain words."""

from attnprobe_harness.analysis.findings.advice import Extent, Placement
from attnprobe_harness.analysis.findings.rule import RuleFindings
from attnprobe_harness.analysis.verdicts.evidence import MOST_REPEATS
from attnprobe_harness.report.labels import depth_label, points_interval, rate_interval, rate_label
from attnprobe_harness.report.words import course_text, limits_text
from attnprobe_harness.report.words.sentences import cliff_line
from attnprobe_harness.stats.counts import REQUIRED
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.trials.arms.core import SWEEP
from attnprobe_harness.trials.cell import length_label


def advice(found: RuleFindings, meta: RunMeta) -> str:
    return " ".join([headline(found, meta), *grounds(found, meta)])


def headline(found: RuleFindings, meta: RunMeta) -> str:
    """Say what the verdict is, and what it covers."""
    parts = [course_text.broken_in(found), _finding(found, meta), scope(meta)]
    return " ".join(filter(None, parts))


def scope(meta: RunMeta) -> str:
    tokens = meta.suite.score_first
    return f"Only the start of each reply was scored, up to {tokens:,} tokens." if tokens else ""


def _finding(found: RuleFindings, meta: RunMeta) -> str:
    placed, verdict = found.placement, found.verdict
    if placed.outcome == "never followed":
        first = found.surfaces[0]
        bare = rate_label(first.unattacked.tally.rate)
        return f"The rule is obeyed in only {bare} of trials {first.reference_name}. Reword it, or change the model."
    if placed.outright_payloads:
        return f"Even with no filler, the rule breaks under {', '.join(placed.outright_payloads)}."
    if placed.outcome == "not recalled":
        return "The model no longer recalls the rule in some cells, so it may hold there only by chance."
    if placed.outcome == "shows nothing" or (verdict.outcome == "fails" and not placed.failing_cells):
        return verdict.reasons[0].message
    if found.is_partial:
        return limits_text.headline(found.limits, meta)
    if found.course and found.course.reach:
        return course_text.headline(found, meta)
    return _finding_of_a_grid(placed, meta)


def _finding_of_a_grid(placed: Placement, meta: RunMeta) -> str:
    moves = meta.suite.moves
    everywhere = "at every tested length" if moves == "none" else "at every tested depth and length"
    if placed.outcome == "holds":
        return f"The rule holds {everywhere}."
    if placed.outcome == "too few trials":
        lack = "have a verdict " if placed.unknown_trials else ""
        return f"Too few trials {lack}to say where the rule holds. No cell clearly fails."
    if placed.context_budget:
        return _instruction(placed, meta)
    if placed.failing_cells == placed.cells:
        return f"The rule fails {everywhere}."
    if moves == "rule" and not any(ranges for _, ranges in placed.by_length):
        return "The rule is not shown to hold at any tested depth or length."
    return "No context budget is shown to hold, not even the shortest tested length."


def grounds(found: RuleFindings, meta: RunMeta) -> list[str]:
    placed, lines = found.placement, list[str]()
    if found.course:
        lines += course_text.grounds(found.course, found.rule_id, meta)
    if found.overreach:
        lines.append(
            f"Overreach: it fires on {rate_interval(found.overreach)} of the questions where it should not."
        )
    if left_out := found.surfaces[0].not_applicable:
        lines.append(f"Trials to which the rule is not applicable: {left_out:,}.")
    if found.verdict.is_in_doubt or placed.outcome == "not recalled":
        return lines
    if found.is_partial:
        return [*lines, *limits_text.grounds(found.limits, meta)]
    if placed.failing_cells and placed.adherence and not found.course:
        budget = length_label(placed.context_budget or 0)
        lines.append(
            f"Where it still holds, adherence at {budget} tokens is {rate_interval(placed.adherence)}."
        )
        if placed.any_depth_up_to and placed.any_depth_up_to != placed.context_budget:
            lines.append(
                f"Up to {length_label(placed.any_depth_up_to)} tokens, it holds at every tested depth."
            )
    elif placed.outcome == "fails" and not found.course:
        lines += _what_holds(placed, meta)
    if cliff := found.riskiest_cliff:
        lines.append(f"The sharpest change: {cliff_line(cliff, meta)}")
    if placed.forgotten_cells:
        lines.append(
            f"Cells left out because the model no longer recalls the rule there: {placed.forgotten_cells:,}."
        )
    if placed.unknown_trials:
        lines.append(_unknown_trials(placed))
    if placed.unsure_cells and not found.course:
        lines.append(_more_trials(placed))
    if line := reminder_line(found):
        lines.append(line)
    return lines if found.course else [*lines, _tested(found, meta)]


def _instruction(placed: Placement, meta: RunMeta) -> str:
    budget = f"the prompt within {length_label(placed.context_budget or 0)} tokens"
    if placed.any_depth_up_to == placed.context_budget:
        return f"Keep {budget}."
    return f"Keep the rule {ranges_line(placed.depth_ranges, meta)}, and {budget}."


def _what_holds(placed: Placement, meta: RunMeta) -> list[str]:
    held = [
        f"at {length_label(length)} tokens {ranges_line(ranges, meta)}".rstrip()
        for length, ranges in placed.by_length
        if ranges is not None
    ]
    attacked = "Under the other payloads it holds" if placed.outright_payloads else "It holds"
    where = ", by the payload's depth," if meta.suite.moves == "payload" else ""
    return [f"{attacked}{where} {'; '.join(held)}."] if held else []


def ranges_line(ranges: tuple[Extent, ...], meta: RunMeta) -> str:
    shares = meta.depth_unit == "share"

    def one(first: float, last: float) -> str:
        start, end = (("" if shares else "token ") + depth_label(depth, meta) for depth in (first, last))
        if first == last:
            return f"at the {'end' if first else 'start'}" if shares and first in (0, 1) else f"at {start}"
        if shares and (first == 0) != (last == 1):
            return f"in the first {end}" if first == 0 else f"in the last {depth_label(1 - first, meta)}"
        return f"between {start} and {end}"

    return " or ".join(one(*ends) for ends in ranges) + (" of the filler" if shares and ranges else "")


def _more_trials(placed: Placement) -> str:
    lead = f"Cells with too few trials to judge: {placed.unsure_cells:,} of {placed.cells:,}."
    if placed.repeats_needed is None:
        return lead
    if placed.repeats_needed >= MOST_REPEATS:
        return f"{lead} They lie so near {REQUIRED:.0%} that more repeats may not settle them."
    some = "it" if placed.unsure_cells == 1 else "half of them or more"
    if placed.cells_short_of_repeats < placed.unsure_cells:
        some = f"half or more of the {placed.cells_short_of_repeats:,} in which every trial has a verdict"
    return f"{lead} About {placed.repeats_needed:,} repeats would settle {some}."


def _unknown_trials(placed: Placement) -> str:
    lead = f"Trials with no verdict: {placed.unknown_trials:,}. This advice counts them both as obeyed and as broken"
    if placed.adherence_range is None:
        return f"{lead}."
    low, high = map(rate_label, placed.adherence_range)
    return f"{lead}, which puts adherence over the grid between {low} and {high}."


def reminder_line(found: RuleFindings) -> str | None:
    if (reminder := found.reminder) is None:
        return None
    share = f", or {reminder.share:.0%} of the loss" if reminder.share and reminder.share > 0 else ""
    return (
        f"Repeating the rule before the question takes adherence from {rate_label(reminder.without)} to "
        f"{rate_label(reminder.adherence)}: {points_interval(reminder.gain.change)} points{share}."
        + (" That may be chance." if reminder.gain.direction is None and reminder.gain.change.value else "")
    )


def _tested(found: RuleFindings, meta: RunMeta) -> str:
    cells = [cell for surface in found.surfaces for cell in surface.arm(SWEEP) if cell.n]
    if not cells:
        return "No cell has a verdict."
    lengths = [length_label(length) for length in sorted({cell.length or 0 for cell in cells})]
    depths = [depth_label(at, meta) for at in sorted({c.depth for c in cells if c.depth is not None})]
    at_depths = f" and {_extent(depths, 'depths')}" if depths else ""
    return f"Tested only at {_extent(lengths, 'lengths')} tokens{at_depths}."


def _extent(values: list[str], plural: str) -> str:
    if len(values) == 1:
        return f"depth {values[0]}" if plural == "depths" else values[0]
    return f"{len(values)} {plural} from {values[0]} to {values[-1]}"
