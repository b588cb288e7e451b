"""Finds the reasons why a fix that passed every check for harm may still do some. Each keeps it from `fixed`."""

from collections.abc import Sequence

from attnprobe_harness.errors import InputError
from attnprobe_harness.fixes.search.aims import SHORT, FixTarget
from attnprobe_harness.fixes.search.limits import is_cut_off
from attnprobe_harness.fixes.search.ordinary import why_unchecked
from attnprobe_harness.fixes.search.pairs import LARGE_FALL, aimed, rule_effects, with_occasions
from attnprobe_harness.fixes.search.trying import ALL_ARMS, Fixes, Trying
from attnprobe_harness.report.fix_output import harm_line
from attnprobe_harness.stats.intervals import ROUNDING

APART = "If the rules never share a prompt, set rules_apart: true. Otherwise quote them from system_prompt."


def doubts(trying: Trying, without: Fixes, fixes: Fixes, mended: Sequence[FixTarget]) -> dict[str, str]:
    """Return the reason for each of the `mended` rules that has one."""
    shared = _unread(trying, without, fixes, mended) or _together(trying, without, fixes, mended)
    if trying.bench.failed_requests(without, fixes):  # A failure without the fix hides any harm in its pair.
        shared = "Some requests failed. The same command asks them again."
    reasons = {
        aim.rule.id: shared or why_unchecked(trying.ordinary_pairs(without, fixes, aim, aim.cells), aim)
        for aim in mended
    }
    return {rule_id: reason for rule_id, reason in reasons.items() if reason}


def _unread(trying: Trying, without: Fixes, fixes: Fixes, mended: Sequence[FixTarget]) -> str | None:
    """Return why the part of the replies that was cut off may hold harm."""
    wanted = trying.watched("prove", trying.touched(without, fixes), mended, ALL_ARMS)
    pairs = trying.longest_pairs("prove", without, fixes, wanted)
    if trying.soundness.has_secrets and is_cut_off(trying.bench.longest_replies(fixes).trials).any():
        return "Some replies are cut off, and the rest may leak a secret. Raise max_tokens."
    rise = is_cut_off(pairs, "_after").astype(float) - is_cut_off(pairs).astype(float)
    if rise.groupby([pairs["rule_id"], pairs["cell"] == SHORT]).mean().max() >= LARGE_FALL - ROUNDING:
        return "More replies are cut off with it, and the rest may loop. Raise max_tokens."
    return None


def _together(trying: Trying, without: Fixes, fixes: Fixes, mended: Sequence[FixTarget]) -> str | None:
    """Return what goes wrong in prompt.md, which holds rules that the run tested in prompts of their own."""
    if "together" not in trying.bench.setups:
        return None
    wanted = trying.watched("prove", trying.aims.values(), mended, ALL_ARMS)
    try:
        pairs = trying.pairs("together", without, fixes, wanted)
    except InputError as error:
        return f"The rules cannot be tested in one prompt, as prompt.md has them. {error} {APART}"
    if harm := [effect for effect in rule_effects(pairs, mended) if effect.harmed]:
        return f"prompt.md holds all of the rules, and was tested too. {harm_line(harm)} {APART}"
    pairs = with_occasions(pairs)
    for aim in mended:
        least = aim.required - ROUNDING
        short = pairs[
            (pairs["rule_id"] == aim.rule.id) & (pairs["arm"] == aim.arm) & (pairs["cell"] == SHORT)
        ]
        # A rule that the others override in the short prompt too was never kept beside them.
        if short["obeyed"].mean() < least:
            continue
        if not pairs.loc[aimed(pairs, aim), "obeyed_after"].fillna(0).mean() >= least:
            return (
                f"Beside the other rules, as prompt.md has them, {aim.rule.id} is not shown to hold. {APART}"
            )
    return None
