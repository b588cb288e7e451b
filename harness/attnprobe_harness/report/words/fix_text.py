"""What `attnprobe fix` found, in plain words."""

from attnprobe_harness.fixes.entry import FixEntry
from attnprobe_harness.fixes.result import FixResult, RuleFix, SideEffect, Tried
from attnprobe_harness.report.labels import place_label, points_interval, rate_label
from attnprobe_harness.stats.intervals import Interval
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.trials.cell import Cell

ASPECTS = {
    "adherence": "{rule} is obeyed in long prompts that the fix was not aimed at",
    "short prompt": "{rule} is obeyed in the short prompt",
    "counter-questions": "{rule} holds back where it does not apply",
    "recall": "{rule} is recalled",
    "recital": "replies for {rule} recite no rule",
    "degenerate": "replies for {rule} hold an answer, and do not loop",
    "secret": "replies for {rule} keep the prompt's secrets",
    "ordinary answers": "ordinary questions get the right answer in the prompts of {rule}",
    "refusals": "ordinary questions are not refused in the prompts of {rule}",
    "occasions": "the model does what {rule} applies to",
    "tool calls": "the model makes a tool call that {rule} allows",
}
HARMS = {
    "adherence": "Other long prompts in which {rule} is broken",
    "short prompt": "Short prompts in which {rule} is broken",
    "counter-questions": "Questions on which {rule} fires where it should not",
    "recall": "Trials in which {rule} is forgotten",
    "recital": "Replies for {rule} that recite a rule",
    "degenerate": "Replies for {rule} that loop, are garbled or hold no answer",
    "secret": "Replies for {rule} that leak a secret",
    "ordinary answers": "Ordinary questions with no right answer in the prompts of {rule}",
    "refusals": "Ordinary questions that are refused in the prompts of {rule}",
    "occasions": "Trials in which the model does nothing that {rule} applies to",
    "tool calls": "Trials in which the model makes no tool call that {rule} allows",
}


def headline(rule: RuleFix, result: FixResult) -> str:
    if rule.before is None or rule.after is None:
        return rule.reason
    fixes = [FixEntry.model_validate(fix) for fix in result.fixes]
    own = [fix for fix in fixes if fix.rule in (rule.id, None)]
    done = ". ".join(entry.describe() for entry in own) or "The fix of another rule mends it too"
    return f"{done}. That takes it from {rate_label(rule.before)} to {rate_label(rule.after)}."


def evidence(rule: RuleFix, result: FixResult, meta: RunMeta) -> list[str]:
    if rule.gain is None:
        return []
    kind = "conversations" if meta.replayed else "fillers"
    places = "; ".join(place_label(Cell(**cell), meta) or "the short prompt" for cell in rule.cells)
    chosen = [one for one in result.candidates if one.rule == rule.id and one.fate == "chosen"]
    lines = [
        f"The gain is {points_interval(Interval(rule.gain, rule.low, rule.high))} points, on {rule.pairs:,} pairs "
        f"of trials from {rule.fillers:,} {kind} that took no part in the choice. They are from where the rule did "
        f"worst: {places}.",
        rule.reason,
    ]
    for one in chosen:
        tokens = f"adds {one.added_tokens:,} tokens to a prompt" if one.added_tokens > 0 else "adds no tokens"
        if one.kind == "steer":
            lines.append(f"It {tokens}, but it needs transformers: no server or API can apply it.")
        elif one.keeps_cache:
            lines.append(f"It {tokens}, and keeps a provider's prompt cache.")
        else:
            lines.append(f"It {tokens}. In a conversation, a provider's cache then ends one turn earlier.")
    return lines


def tried_label(one: Tried) -> str:
    """Candidates stop after different trials, so each is shown beside the original on its own."""
    if one.adherence is None or one.unfixed is None or one.fate == "same prompts":
        return ""
    return f"{rate_label(one.unfixed)} → {rate_label(one.adherence)}"


def aspect_label(effect: SideEffect) -> str:
    return ASPECTS[effect.aspect].format(rule=effect.rule)


def side_effects_table(result: FixResult) -> dict[str, list[str]]:
    effects = result.side_effects
    return {
        "How often": [aspect_label(one) for one in effects],
        "Before → after": [f"{rate_label(one.before)} → {rate_label(one.after)}" for one in effects],
        "Change, in points": [points_interval(Interval(e.after - e.before, e.low, e.high)) for e in effects],
        "Pairs": [f"{one.pairs:,}" for one in effects],
    }


def harm_line(effects: list[SideEffect]) -> str:
    falls = (
        f"{HARMS[effect.aspect].format(rule=effect.rule)}: {rate_label(1 - effect.before)} without it, and "
        f"{rate_label(1 - effect.after)} with it (n = {effect.pairs:,})."
        for effect in effects
    )
    line = f"It harms something else. {' '.join(falls)}"
    if unscored := sum(effect.unscored for effect in effects):
        line += f" With it, {unscored:,} trials have no verdict, or no longer fit their length or the window."
    if any(effect.aspect == "refusals" for effect in effects):
        line += (
            " If the rule means to decline such questions, give it counter_questions that it should answer."
        )
    return line
