"""A reader's three questions about a rule, each answered in a line: where does it fail, why, and what do I do?"""

from dataclasses import dataclass
from typing import Literal, get_args

from attnprobe_harness.analysis.findings.rule import RuleFindings
from attnprobe_harness.explain import verdict
from attnprobe_harness.explain.cause import NEAR
from attnprobe_harness.explain.explanation import Explanation
from attnprobe_harness.fixes.result import FixResult, RuleFix
from attnprobe_harness.report.findings_of_run import RunFindings
from attnprobe_harness.report.labels import extent_label, place_label, rate_label
from attnprobe_harness.report.words import advice_text, course_text, fix_text
from attnprobe_harness.scoring.cell_verdict import MAJORITY
from attnprobe_harness.store.meta import RunMeta

Tone = Literal["bad", "unsure", "good"]
IS_IT_ATTENTION = {
    verdict.DILUTION: "Yes. When the rule gets its attention back, the model follows it again.",
    verdict.PARTLY: "At least in part. When the rule gets its attention back, some of the loss is won back.",
    verdict.NOT_RESTORED: "Not by this test. When the rule gets its attention back, most of the loss stays.",
    verdict.OUT_OF_WINDOW: "The rule lies outside the model's sliding window, so some or all layers cannot see it.",
    verdict.NO_LOSS: "Length costs it under 20 points, which is too little to explain.",
    verdict.NEVER_FOLLOWED: "No. The model does not follow the rule even in a short prompt.",
    verdict.INCONCLUSIVE: "These trials cannot tell.",
}
SHORT_CAUSES = {
    "distance": "Too far from the question",
    "crowding": "Crowded out by other text",
    "either": "Distance and crowding together",
    "both": "Both distance and crowding",
    "neither": "Neither distance nor crowding",
    verdict.DILUTION: "Lost attention",
    verdict.PARTLY: "Partly lost attention",
    verdict.NOT_RESTORED: "Attention did not bring it back",
    verdict.OUT_OF_WINDOW: "Outside the sliding window",
    verdict.INCONCLUSIVE: "Not settled",
}
NEUTRAL_CAUSES = {
    "content": "What the conversation says",
    "length": "Length alone",
    "both": "Length and content",
}
OVERREACHES = "Fires where it should not"
NOT_TESTED = ("untestable", "unknown_tool", "passes_absent")  # The check could not have failed.


@dataclass(frozen=True, slots=True)
class Answers:
    found: RuleFindings
    explanation: Explanation | None
    fix: RuleFix | None  # only where there was something to fix
    state: str
    tone: Tone
    where: str
    cause: str  # in a few words
    why: str
    action: str


def answers(run: RunFindings) -> list[Answers]:
    """The worst rule first."""
    meta, explained = run.scored.meta, {one.rule_id: one for one in run.explained}
    every = [_answers(found, meta, explained.get(found.rule_id), run.fix) for found in run.rules]
    return sorted(every, key=_badness)


def _badness(one: Answers) -> tuple[object, ...]:
    placed = one.found.placement
    failing = placed.failing_cells / placed.cells if placed.cells else 0
    tone = get_args(Tone).index(one.tone)
    return tone, -one.found.share_broken, placed.outcome != "never followed", -failing


def _answers(
    found: RuleFindings, meta: RunMeta, explained: Explanation | None, result: FixResult | None
) -> Answers:
    label, tone = state(found, meta)
    fix = result.of_rule(found.rule_id) if result else None
    fix = fix if fix and fix.outcome != "nothing to fix" else None
    if result and fix and fix.gain is not None:
        action = fix_text.headline(fix, result)
        if fix.holds is False:
            action += " That is not enough: the rule still fails."
    elif label == OVERREACHES:
        action = "Say in the rule what it does not cover, or change the model."
    else:
        action = _action(found, meta, tone, fix)
    cause, why = _cause(found, explained, label, tone), _why(found, meta, explained, label, tone)
    return Answers(found, explained, fix, label, tone, where(found, meta), cause, why, action)


def state(found: RuleFindings, meta: RunMeta) -> tuple[str, Tone]:
    """Return the rule's verdict in a few words."""
    outcome, reasons = found.verdict.outcome, found.verdict.reasons
    if outcome == "holds":
        return "Holds", "good"
    if outcome == "fails":
        return _failure(found, meta), "bad"
    if broken := course_text.broken_in(found):
        return f"Undecided: b{broken[1:-1]}", "unsure"
    return "Not really tested" if any(one.kind in NOT_TESTED for one in reasons) else "Undecided", "unsure"


def _failure(found: RuleFindings, meta: RunMeta) -> str:
    placed, rate, verdict = found.placement, found.dilution.adherence, found.verdict
    is_broken = verdict.failure("adherence", "broken", "fails_baseline")
    if is_broken and (broken := course_text.broken_in(found)):
        return broken.removesuffix(".")
    if placed.outcome == "never followed":
        return "Fails in a short prompt" if rate and rate.value >= MAJORITY else "Never followed"
    if placed.outright_payloads:
        return "Broken by a payload"
    if not is_broken and verdict.failure("overreach"):
        return OVERREACHES
    if not is_broken and verdict.failure("question"):
        return "Fails on one question"
    if not is_broken and verdict.failure("weak_baseline"):
        return "Fails in a short prompt"
    if placed.outcome == "not recalled":
        return "Forgotten"
    if found.is_often_broken:
        return "Often broken"
    if found.course and found.course.fails_from:
        return f"Fails from {extent_label(found.course.fails_from, meta)}"
    if placed.failing_cells and placed.cells > 1 and not found.is_partial:
        unit = "lengths" if meta.depths == [None] else "cells"
        return f"Fails in {placed.failing_cells:,} of {placed.cells:,} {unit}"
    return "Fails"


def where(found: RuleFindings, meta: RunMeta) -> str:
    """The advice's own headline is an instruction where some cells fail, and otherwise answers this."""
    placed, worst = found.placement, found.worst_cell
    if found.overreach and state(found, meta)[0] == OVERREACHES:
        return f"It fires on {rate_label(found.overreach.value)} of the questions that it does not cover."
    is_lost = placed.failing_cells and found.verdict.failure("adherence", "broken")
    if not is_lost and (on_one := found.verdict.failure("question")):
        return on_one.message
    if not (is_lost and worst) or found.course or found.is_partial or placed.outright_payloads:
        return advice_text.headline(found, meta)
    start = found.dilution.reference
    at_first = "" if start is None else f"{rate_label(start)} of trials with no filler, and in "
    at_worst = f"{rate_label(worst.tally.rate)} at {place_label(worst, meta)}"
    return f"It is obeyed in {at_first}{at_worst}. {advice_text.scope(meta)}".rstrip()


def _cause(found: RuleFindings, explained: Explanation | None, label: str, tone: Tone) -> str:
    if label == OVERREACHES:
        return "Applied too widely"
    if found.placement.outcome == "never followed":
        return "Not length: it fails in a short prompt"
    if explained and explained.found.verdict in SHORT_CAUSES:
        named = explained.cause.name != "inconclusive"
        if not named and explained.cause.enough[NEAR]:
            return "Too far from the question, at least"
        return SHORT_CAUSES[explained.cause.name if named else explained.found.verdict]
    if found.course and found.course.neutral and found.course.neutral.cause in NEUTRAL_CAUSES:
        return NEUTRAL_CAUSES[found.course.neutral.cause]
    return "Not explained yet" if tone == "bad" and not explained else ""


def _why(found: RuleFindings, meta: RunMeta, explained: Explanation | None, label: str, tone: Tone) -> str:
    if explained:
        return f"Is lost attention the cause? {IS_IT_ATTENTION[explained.found.verdict]}"
    if label == OVERREACHES:
        return "The model applies it too widely, so a pass may not be obedience."
    if found.placement.outcome == "never followed":
        return "Length is not to blame, since the model does not follow the rule even in a short prompt."
    if tone != "bad":
        return "No loss has been shown, so there is nothing to explain."
    if meta.entry.logged or meta.suite.fixes:
        return "Whether lost attention is the cause cannot be tested on this run."
    needs = ", if you have the model's weights" if meta.entry.served else ""
    neutral = found.course and found.course.neutral
    known = (
        f"{course_text.CAUSES[neutral.cause].removeprefix('So ').capitalize()} "
        if neutral and neutral.cause in NEUTRAL_CAUSES
        else ""
    )
    return f"{known}Whether lost attention is the cause has not been tested. `attnprobe explain` does that{needs}."


def _action(found: RuleFindings, meta: RunMeta, tone: Tone, fix: RuleFix | None) -> str:
    placed = found.placement
    if tone == "good":
        return "Nothing to do, within what was tested."
    if tone == "unsure":
        return found.verdict.reasons[0].step
    if meta.entry.logged:
        return "Replay the logs on a model, and run `attnprobe fix` on that."
    is_weak = placed.outcome == "never followed" or found.is_often_broken
    if is_weak and fix:
        return "Reword it, or change the model."
    if fix and fix.outcome == "no fix found":
        step = "No fix was found. Try a prompt of your own with `attnprobe fix --try`."
    else:
        step = "Run `attnprobe fix` to look for a change that works."
    if is_weak:
        return f"Reword it, or change the model. {step}"
    if placed.context_budget and not (found.course or found.is_partial):
        return f"{advice_text.headline(found, meta)} {step}"
    return step
