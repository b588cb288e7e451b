"""How a rule fares in conversations, in plain words."""

from collections.abc import Iterator

from attnprobe_harness.analysis.findings.course import Course, Neutral
from attnprobe_harness.analysis.findings.dilution import KEPT
from attnprobe_harness.report.words.labels import extent_label, rate_interval
from attnprobe_harness.store.meta import Meta

CAUSES = {
    "content": "So the conversation's content is the cause, and its length is not.",
    "length": "So length alone is enough to lose it, whatever the conversation says.",
    "both": "So length alone costs some of it, and the conversation's content costs more.",
    "unclear": "That is too few to tell the conversation's content from its length.",
}


def headline(found: Course, meta: Meta) -> str:
    def at(extent: int) -> str:
        return extent_label(extent, meta)

    if found.fails_from and not found.kept_to:
        return f"The rule fails from {at(found.fails_from)}."
    if found.fails_from and found.kept_to:
        lead = "The rule" if found.holds_to == found.kept_to else "On these few conversations, the rule"
        return f"{lead} holds to {at(found.kept_to)}, and fails from {at(found.fails_from)}."
    last, sure = found.reach[-1][0], found.holds_to if found.holds_to != 1 else None
    if found.broken:
        broken = f"The rule is broken in {found.broken:,} of {found.replies:,} replies."
        kept = f" Up to {at(sure)} it keeps {KEPT:.0%} or more of its adherence at the start." if sure else ""
        rest = f" Too few conversations have a verdict to say whether it fades{' later' if sure else ''}."
        return broken + kept + ("" if sure == last else rest)
    if sure == last:
        return f"The rule holds to {at(last)}, the furthest that was tested."
    if sure:
        return f"The rule holds to {at(sure)}. No later reply breaks it, but there are too few to be sure."
    return "No reply breaks the rule, but there are too few conversations to be sure that it holds."


def grounds(found: Course, rule_id: str, meta: Meta) -> Iterator[str]:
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
        yield (
            f"Conversations with a verdict: {starting:,} at {extent_label(first, meta)}{later}. "
            "Each is compared with its own turn 1, which counts as obeyed where it has no verdict."
        )


def _neutral(found: Neutral) -> str:
    return (
        f"Where it fails, adherence is {rate_interval(found.in_conversation)} in the conversation, and "
        f"{rate_interval(found.after_prose)} after as many tokens of prose ({found.trials:,} trials each). "
        + CAUSES[found.cause]
    )
