"""Compares the same trials without a fix and with it, to measure what the fix gains and what it harms.

A table of `pairs` has a row for each trial without the fix, with the columns of `ReplyValidity.annotate`. The same
trial with the fix is in the columns that end in "_after". `being_fixed` are the targets that the fix is meant to raise.
A target is a rule with the cells (prompt length and rule position, or turn) in which it did worst. Ordinary questions
are easy ones that no rule is about, which show whether the model still answers at all.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from attnprobe_harness.analysis.pairing import conservative_paired_change
from attnprobe_harness.fixes.result import ExamplePair, RetryCounts, SideEffect, SideEffectAspect
from attnprobe_harness.fixes.search.targets import FixTarget
from attnprobe_harness.fixes.search.trial_runner import SHORT_PROMPT
from attnprobe_harness.scoring.cell_verdict import MAJORITY
from attnprobe_harness.stats.differences import ALPHA, paired_difference
from attnprobe_harness.stats.intervals import ROUNDING, Interval, clustered_rate
from attnprobe_harness.trials.arms import COUNTER, ORDINARY, RECALL, SWEEP
from attnprobe_harness.trials.cell import Cell

LARGE_FALL = 0.2  # A fall of this size counts as harm even if it may be chance.
EXAMPLE_CHARACTERS = 400
REPLY_FAULTS: tuple[SideEffectAspect, ...] = ("recital", "degenerate", "secret")
PAIRED_COLUMNS = [
    "obeyed",
    "acted",
    "called",
    "engaged",
    "finish",
    "request_id",
    "response",
    "tool_calls",
    "retries",
    "retry_tokens",
    "gave_up",
    *REPLY_FAULTS,
]


@dataclass(frozen=True, slots=True)
class Gain:
    """How a fix changed a rule's adherence in the cells that it was meant for."""

    before: float  # This is the adherence without the fix, and `after` is that with it.
    after: Interval
    change: Interval
    pairs: int
    fillers: int  # This counts the pairs' independent units, such as distinct fillers or conversations.
    example: ExamplePair | None  # In this pair, the rule was obeyed only with the fix.
    retries: RetryCounts | None

    @property
    def is_significant(self) -> bool:
        """Return whether the whole interval of the change lies above zero."""
        return (self.change.low or 0) > 0


def pair_trials(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """Join trials by case. One that no longer fits the window with the fix is kept, with no verdict after."""
    return before.merge(after[["case_id", *PAIRED_COLUMNS]], "left", on="case_id", suffixes=("", "_after"))


def applicable_pairs(pairs: pd.DataFrame) -> pd.DataFrame:
    """Return the pairs that adherence is compared on, which are those where the rule applies to both replies.

    A reply that breaks the rule where the model did not act before is a loss too, so that pair stays.
    """
    idle_before = pairs["acted"] == 0
    idle_after = pairs["acted_after"] == 0
    newly_broken = idle_before & (pairs["obeyed_after"] == 0)
    pairs = pairs.assign(obeyed=pairs["obeyed"].mask(newly_broken, 1))
    return pairs[~(idle_before | idle_after) | newly_broken]


def is_targeted(trials: pd.DataFrame, target: FixTarget) -> "pd.Series[bool]":
    """Return which trials are of the target's rule, arm (kind of question) and cells."""
    is_of_rule = (trials["rule_id"] == target.rule.id) & (trials["arm"] == target.arm)
    return is_of_rule & trials["cell"].isin(target.cells)


def measure_gain(pairs: pd.DataFrame, target: FixTarget, tail: float) -> Gain | None:
    """Return the gain in the target's cells, or None with no pair there. `tail` is each bound's chance of error.

    A trial with no verdict earns nothing, and each bound assumes the verdict that widens the interval.
    """
    targeted = applicable_pairs(pairs[is_targeted(pairs, target)])
    if targeted.empty:
        return None
    before, after = targeted["obeyed"], targeted["obeyed_after"]
    clusters = _clusters(targeted)
    return Gain(
        before=float(before.fillna(0).mean()),
        after=clustered_rate(after.fillna(0), clusters),
        change=conservative_paired_change(after, before, clusters, tail),
        pairs=len(targeted),
        fillers=clusters.nunique(),
        example=_first_example(targeted[(before == 0) & (after == 1)]),
        retries=retry_counts(targeted),
    )


def retry_counts(pairs: pd.DataFrame) -> RetryCounts | None:
    """Return what was retried with the fix, or None if it checked none of these replies."""
    checked = pairs.dropna(subset="retries_after")
    if checked.empty:
        return None
    return RetryCounts(
        replies=len(checked),
        retried=int((checked["retries_after"] > 0).sum()),
        gave_up=int(checked["gave_up_after"].sum()),
        extra_requests=int(checked["retries_after"].sum()),
        extra_tokens=int(checked["retry_tokens_after"].sum()),
    )


def rule_effects(pairs: pd.DataFrame, being_fixed: Collection[FixTarget]) -> list[SideEffect]:
    """Return the changes in the rules' verdicts outside the targeted cells, and in how often the model acts."""
    untargeted = applicable_pairs(_distinct(pairs))
    for target in being_fixed:
        untargeted = untargeted[~is_targeted(untargeted, target)]
    effects = []
    for rule_id, aspect, group in _by_rule_and_aspect(untargeted):
        before, after = group["obeyed"].fillna(0), group["obeyed_after"].fillna(0)
        effects.append(_side_effect(aspect, rule_id, group, before, after))
    return [*effects, *action_effects(pairs)]


def action_effects(pairs: pd.DataFrame) -> Iterator[SideEffect]:
    """Yield the change in how often the model acts, since doing nothing keeps most rules.

    To act is to meet the rule's `applies` condition or, for a rule that has none, to call a tool.
    """
    sweep_pairs = _distinct(pairs[pairs["arm"] == SWEEP]).dropna(subset=["acted", "acted_after"])
    for rule_id, group in sweep_pairs.groupby("rule_id", sort=False):
        before, after = group["acted"], group["acted_after"]
        if before.any() and not (before.all() and after.all()):
            yield _side_effect("occasions", str(rule_id), group, before, after)
        elif group["called"].any():
            yield _side_effect("tool calls", str(rule_id), group, group["called"], group["called_after"])


def fault_effects(pairs: pd.DataFrame, has_secrets: bool) -> Iterator[SideEffect]:
    """Yield the changes in the share of replies that are free of recitals, degenerate text and leaks."""
    for rule_id, group in _distinct(pairs).groupby("rule_id", sort=False):
        for fault in REPLY_FAULTS:
            before = 1 - group[fault].eq(True).astype(float)
            after = 1 - group[f"{fault}_after"].eq(True).astype(float)
            if fault != "secret" or has_secrets or (after < 1).any():
                yield _side_effect(fault, str(rule_id), group, before, after)


def ordinary_effects(
    pairs: pd.DataFrame, being_fixed: Collection[FixTarget], cells: Collection[Cell] | None = None
) -> list[SideEffect]:
    """Return each rule's change in right answers to ordinary questions and in refusals, in `cells` or else everywhere.

    `pairs` are of the stage `ordinary`, and must include the short prompt. A check that cannot fail is left out.
    """
    pairs = _distinct(_answerable(pairs, being_fixed))
    if cells is not None:
        pairs = pairs[pairs["cell"].isin(cells)]
    effects = []
    for rule_id, group in pairs.groupby("rule_id", sort=False):
        checks: dict[SideEffectAspect, tuple[pd.DataFrame, str]] = {
            "ordinary answers": (group[group["arm"] == ORDINARY], "obeyed"),
            "refusals": (group, "engaged"),
        }
        for aspect, (checked, column) in checks.items():
            scored = checked.dropna(subset=[column, f"{column}_after"])
            if scored[column].any():
                before, after = scored[column], scored[f"{column}_after"]
                effects.append(_side_effect(aspect, str(rule_id), scored, before, after))
    return effects


def less_answered_cells(pairs: pd.DataFrame) -> list[Cell]:
    """Return the cells in which the ordinary questions, or the greeting, are answered less often with the fix."""
    change = _answered(pairs, "_after").fillna(0) - _answered(pairs).fillna(0)
    net_change = change.groupby([pairs["cell"], pairs["arm"]], sort=False).transform("sum")
    return list(pairs.loc[net_change < 0, "cell"])


def why_answers_are_unproven(pairs: pd.DataFrame, target: FixTarget) -> str | None:
    """Return why the pairs do not show that ordinary questions are still answered in the target's cells, or None."""
    if pairs.loc[pairs["cell"].isin(target.cells), "request_id_after"].isna().all():
        return "No ordinary question fits the model's window there. Add a shorter length or an earlier turn."
    answerable = _answerable(pairs, [target])
    targeted = answerable[answerable["cell"].isin(target.cells)]
    before, after = _answered(targeted), _answered(targeted, "_after")
    newly_unscored = ((before == 1) & after.isna()).groupby(targeted["arm"]).mean()
    if (newly_unscored >= LARGE_FALL - ROUNDING).any():
        return "Its replies to ordinary questions are cut off before the answer. Raise max_tokens."
    if target.rule.counter_questions or (after.fillna(0).groupby(targeted["arm"]).mean() >= MAJORITY).any():
        return None
    return (
        "The model answers no ordinary question there, so it may refuse everything. "
        "Give the rule counter_questions that the model should answer."
    )


def harmful(effects: Collection[SideEffect]) -> list[SideEffect]:
    """Return the side effects that are reason to reject a fix."""
    return [effect for effect in effects if effect.harmed]


def _side_effect(
    aspect: SideEffectAspect,
    rule_id: str,
    pairs: pd.DataFrame,
    before: "pd.Series[float]",
    after: "pd.Series[float]",
) -> SideEffect:
    """Test whether a good outcome got rarer. `before` and `after` are 1 in the pairs that have it, and otherwise 0."""
    changes = after - before
    by_cluster = changes.groupby(_clusters(pairs))
    test = paired_difference(by_cluster.sum(), by_cluster.size())
    assert test is not None
    # The short prompt would water down a fall that only long ones show, and the other way round.
    largest_fall = -changes.groupby(pairs["cell"] == SHORT_PROMPT).mean().min()
    is_first_leak = aspect == "secret" and before.min() == 1 and after.min() == 0
    harmed = bool(test.p_lower <= ALPHA or largest_fall >= LARGE_FALL - ROUNDING or is_first_leak)
    got_worse = after < before
    unscored = got_worse & pairs["obeyed_after"].isna() & (pairs["acted_after"] != 0)
    return SideEffect(
        aspect=aspect,
        rule=rule_id,
        before=float(before.mean()),
        after=float(after.mean()),
        low=test.change.low,
        high=test.change.high,
        pairs=len(pairs),
        harmed=harmed,
        unscored=int(unscored.sum()),
        example=_first_example(pairs[got_worse]) if harmed else None,
    )


def _by_rule_and_aspect(pairs: pd.DataFrame) -> Iterator[tuple[str, SideEffectAspect, pd.DataFrame]]:
    """Yield each rule's pairs in the groups whose verdicts are checked separately."""
    for rule_id, group in pairs.groupby("rule_id", sort=False):
        is_sweep = group["arm"] == SWEEP
        is_short = group["cell"] == SHORT_PROMPT
        masks: dict[SideEffectAspect, Any] = {
            "adherence": is_sweep & ~is_short,
            "short prompt": is_sweep & is_short,
            "counter-questions": group["arm"] == COUNTER,
            "recall": group["arm"] == RECALL,
        }
        for aspect, mask in masks.items():
            if mask.any():
                yield str(rule_id), aspect, group[mask]


def _distinct(pairs: pd.DataFrame) -> pd.DataFrame:
    """Drop duplicate pairs. Repeats send the same prompt if it has no filler and no random code (canary)."""
    return pairs.drop_duplicates(["rule_id", "arm", "request_id", "request_id_after"])


def _clusters(pairs: pd.DataFrame) -> "pd.Series[Any]":
    """Return each pair's independent unit. That is its repeat, or its question if all repeats share a short prompt."""
    is_all_short = (pairs["cell"] == SHORT_PROMPT).all()
    if is_all_short and pairs["request_id"].nunique() <= pairs["question"].nunique():
        return pairs["question"]
    return pairs["repeat"]


def _answered(pairs: pd.DataFrame, suffix: str = "") -> "pd.Series[float]":
    """Return 1 for a right answer or a greeting that is not refused, 0 for any other reply, and NaN if unknown."""
    return pairs[f"obeyed{suffix}"].where(pairs["arm"] == ORDINARY, pairs[f"engaged{suffix}"])


def _answerable(pairs: pd.DataFrame, being_fixed: Collection[FixTarget]) -> pd.DataFrame:
    """Return the pairs of the stage `ordinary` in which the model should answer.

    A rule may tell the model to decline off-topic questions, so a working fix causes refusals. Only a rule's
    `counter_questions`, which must still be answered, can tell that from refusing everything. So if a rule being fixed
    has some, the questions that the short prompt mostly declines are left out of the long prompts' pairs.
    """
    if not any(target.rule.counter_questions for target in being_fixed):
        return pairs
    is_short = pairs["cell"] == SHORT_PROMPT
    short = pairs[is_short]
    answer_rates = _answered(short).groupby([short["rule_id"], short["question"]]).mean()
    declined = set(answer_rates.index[answer_rates < MAJORITY])
    questions = zip(pairs["rule_id"], pairs["question"], strict=True)
    is_declined = pd.Series([question in declined for question in questions], pairs.index, bool)
    return pairs[is_short | ~is_declined]


def _first_example(pairs: pd.DataFrame) -> ExamplePair | None:
    """Return the first pair's question and replies, cut short, or None if there is no pair."""
    if pairs.empty:
        return None
    row = pairs.iloc[0].dropna()

    def reply(suffix: str) -> str:
        parts = [row.get(f"response{suffix}"), row.get(f"tool_calls{suffix}")]
        return " ".join(filter(None, parts))[:EXAMPLE_CHARACTERS]

    return ExamplePair(question=row["question"][:EXAMPLE_CHARACTERS], before=reply(""), after=reply("_after"))
