"""How a rule fares in conversations, in plain words."""

from collections.abc import Iterator

from attnprobe_harness.analysis.findings.course import Neutral, TurnCurve
from attnprobe_harness.analysis.findings.rule import RuleFindings
from attnprobe_harness.report.labels import extent_label, rate_interval
from attnprobe_harness.store.meta import RunMeta

CAUSES = {
    "content": "So the conversation's content is the cause, and its length is not.",
    "length": "So length alone is enough to lose it, whatever the conversation says.",
    "both": "So length alone costs some of it, and the conversation's content costs more.",
    "unclear": "That is too few to tell the conversation's content from its length.",
}


def broken_in(found: RuleFindings) -> str:
    """Return the count of conversations to lead with, where a rate over replies would hide a rare break."""
    if not found.course or not found.share_broken:
        return ""
    return f"Broken in {found.course.conversations_broken:,} of {found.course.conversations:,} conversations."


def headline(rule: RuleFindings, meta: RunMeta) -> str:
    def at(extent: int) -> str:
        return extent_label(extent, meta)

    found = rule.course
    assert found is not None
    if found.fails_from and found.holds_to:
        return f"The rule holds to {at(found.holds_to)}, and fails from {at(found.fails_from)}."
    if found.fails_from:
        return f"The rule fails from {at(found.fails_from)}."
    if rule.verdict.outcome == "holds" and found.holds_to:
        is_last = found.unit == "tokens" or found.holds_to == found.reach[-1][0]
        rest = ", the furthest that was tested" if is_last else ". Too few conversations go further to judge"
        return f"The rule holds to {at(found.holds_to)}{rest}."
    so_far = f"The rule holds to {at(found.holds_to)}. " if found.holds_to else ""
    return so_far + rule.verdict.reasons[0].message


def grounds(found: TurnCurve, rule_id: str, meta: RunMeta) -> Iterator[str]:
    if found.broken:
        yield (
            f"Replies that break it: {found.broken:,} of {found.replies:,}, in {found.conversations_broken:,} of "
            f"{found.conversations:,} conversations."
        )
    if found.holds_again:
        yield f"It is kept again at {extent_label(found.holds_again[0], meta)}, so the loss is not steady."
    if found.neutral:
        yield _neutral(found.neutral)
    if meta.replayed and (logged := meta.replayed["logged_breaks"].get(rule_id)):
        yield (
            f"The logged replies themselves break the rule: {logged[0]:,} of the {logged[1]:,} in the history fail "
            "its check. A model may copy them."
        )
    if found.reach:
        (first, starting), (last, ending) = found.reach[0], found.reach[-1]
        later = f", and {ending:,} at {extent_label(last, meta)}" if last != first else ""
        yield (f"Conversations with a verdict: {starting:,} at {extent_label(first, meta)}{later}.")
    if found.real_lengths:
        (listed, real), *_ = found.real_lengths
        yield f"Conversations are cut between turns, so a typical prompt at {listed:,} tokens has {real:,}."


def _neutral(found: Neutral) -> str:
    return (
        f"Where it fails, adherence is {rate_interval(found.in_conversation)} in the conversation, and "
        f"{rate_interval(found.after_prose)} after as many tokens of prose ({found.trials:,} trials each). "
        + CAUSES[found.cause]
    )
