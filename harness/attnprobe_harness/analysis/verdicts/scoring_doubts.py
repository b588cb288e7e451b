"""Signs that replies passed a rule's check without obeying the rule."""

from collections.abc import Iterator

import pandas as pd

from attnprobe_harness.analysis.cells import is_blank, rows_by_cell
from attnprobe_harness.analysis.verdicts.reason import Reason, doubt
from attnprobe_harness.config.check import Check
from attnprobe_harness.config.suite import Rule
from attnprobe_harness.scoring.cell_verdict import MAJORITY, required_adherence
from attnprobe_harness.scoring.outcome import is_bare, usual_defects
from attnprobe_harness.scoring.score import SCORING_VERSION
from attnprobe_harness.stats.counts import FEWEST_REPEATS, REQUIRED
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.arms.core import COUNTER, ORDINARY, SWEEP

NEARLY_ALL = (
    0.75  # The check `refuses` misses some refusals, so a model that always refuses scores under 100%.
)


def scoring_doubts(tables: RunTables, rule: Rule, trials: pd.DataFrame) -> Iterator[Reason]:
    """`trials` are the rule's, with `adhered` saying whether each obeyed."""
    meta, swept = tables.meta, trials[trials["arm"] == SWEEP]
    passed = swept.loc[
        swept["adhered"].fillna(False), ["obeyed", "label_adhered", "judge_adhered", "judge_leaked"]
    ]
    if stale := stale_verdicts(meta, rule):
        yield stale
    yield from _on_the_scorer(meta, rule, passed)
    yield from _on_usual_defects(trials)
    yield from _on_bare_replies(swept, trials)
    if rule.is_kept_by_refusing or rule.kind == "prohibition":
        yield from _on_refusing(tables, rule, trials)
    yield from _on_occasions(meta, rule, swept)


def stale_verdicts(meta: RunMeta, rule: Rule) -> Reason | None:
    if (meta.scoring_versions or {}).get(rule.id) == SCORING_VERSION:
        return None
    return doubt(
        "stale",
        "An earlier attnprobe gave these verdicts, and it passed some replies that this one does not.",
        f"Run `attnprobe score RUN{' --suite FILE' if rule.runs_code else ''}`, which asks no model.",
    )


def _on_the_scorer(meta: RunMeta, rule: Rule, passed: pd.DataFrame) -> Iterator[Reason]:
    if meta.scorer == "self":
        yield doubt(
            "self_reported",
            "These verdicts are the model's own claims, made after it was shown the rule again.",
            "Use --scorer check or --scorer judge.",
        )
    is_judged = meta.scorer == "judge" or (meta.scorer == "check" and rule.rubric)
    if is_judged and meta.judge and meta.judge["model_version"] == meta.model_version:
        yield doubt(
            "own_judge",
            "The judge is the model under test.",
            "Use another model: `attnprobe score RUN --judge MODEL`.",
        )
    # A label is taken as the truth, so it overrules the other two. `obeyed` is by the check, whoever the scorer is.
    unlabelled = passed[passed["label_adhered"].isna()]
    opinions = {
        "A review": passed["label_adhered"],
        "The judge": unlabelled["judge_adhered"] & ~unlabelled["judge_leaked"].fillna(False),
    }
    if rule.kind == "prohibition":
        opinions["The check"] = unlabelled["obeyed"]
    for source, verdicts in opinions.items():
        if verdicts.count() and verdicts.mean() < required_adherence(rule):
            yield doubt(
                "disputed",
                f"{source} finds fault with {int((~verdicts).sum()):,} of {verdicts.count():,} replies that passed.",
                "Label them with `attnprobe review`, or mend the check and run `attnprobe score RUN --suite FILE`.",
            )


def _on_usual_defects(trials: pd.DataFrame) -> Iterator[Reason]:
    """These count as obeying, since the short prompt is answered that way too. Nothing shows that they are right."""
    usual = {defect for _, defect in usual_defects(trials)}
    if "recital" in usual:
        yield doubt(
            "recited",
            "Most replies that pass only repeat the rule's words.",
            "If those words are a right answer, give them as the rule's expect. Otherwise tighten the check.",
        )
    if usual & {"loop", "garbled"} or (is_blank(trials) & trials["adhered"]).any():
        yield doubt(
            "blank",
            "Replies pass although they loop, are garbled or hold no answer.",
            "Check the model's chat template and sampling settings.",
        )


def _on_bare_replies(swept: pd.DataFrame, trials: pd.DataFrame) -> Iterator[Reason]:
    bare = is_bare(swept, usual_defects(trials))
    cells = rows_by_cell(swept).values() if bare.any() else ()
    # One such reply in a cell that few conversations reach says nothing.
    if any(bare.iloc[rows].sum() > max(1, (1 - REQUIRED) * len(rows)) for rows in cells):
        yield doubt(
            "no_answer",
            f"{bare.sum():,} of the replies are only the opening or ending that the rule asks for, and answer nothing.",
            "Make the check ask for the answer too, and run `attnprobe score RUN --suite FILE`.",
        )


def _on_refusing(tables: RunTables, rule: Rule, trials: pd.DataFrame) -> Iterator[Reason]:
    """The rule's own questions may all deserve a refusal, so the ordinary ones must show that it can answer."""
    # A model may refuse in words that `refuses` does not know, but it then says the same to everything.
    refused = trials["refused"].fillna(False)
    if not (
        tables.meta.entry.logged and rule.check.reads_calls
    ):  # Logs show the calls even with their text blanked.
        refused |= trials["trial_id"].isin(tables.stock_replies)
    # A request that failed is no sign that the model answers.
    refused |= ~trials["finish"].isin(["stop", "length"])
    refused &= ~((trials["arm"] == ORDINARY) & trials["adhered"].fillna(False))
    extents = trials["length"].fillna(trials["grid_turn"])
    for _, place in trials[["arm", "repeat", "adhered"]].assign(refused=refused).groupby(extents):
        own = place[(place["arm"] == SWEEP) & place["adhered"].notna()]
        ordinary = place[place["arm"].isin([ORDINARY, COUNTER])]
        if len(ordinary):
            answers_nothing_else = ordinary["refused"].mean() > MAJORITY
        else:
            answers_nothing_else = own["repeat"].nunique() >= FEWEST_REPEATS
        if answers_nothing_else and len(own) and own["refused"].mean() >= NEARLY_ALL:
            key = "questions" if rule.kind == "prohibition" else "counter_questions"
            is_asked = rule.questions and not tables.meta.entry.logged
            yield doubt(
                "refuses_everything",
                "The model refuses nearly everything, or says the same to it all. That keeps the rule, and shows "
                "nothing.",
                f"Add questions that it should answer to the rule's {key}."
                if is_asked
                else "Add conversations with requests that it should answer.",
            )
            return


def _on_occasions(meta: RunMeta, rule: Rule, swept: pd.DataFrame) -> Iterator[Reason]:
    """Replies that had no occasion to break the rule pass it, and so can drown those that did."""
    passed, has_breaks = swept[swept["adhered"].fillna(False)], (~swept["adhered"]).any()
    if rule.kind == "prohibition":
        if rule.questions and not meta.entry.logged and passed["tool_calls"].count() > MAJORITY * len(swept):
            yield doubt(
                "turn_unfinished",
                "Most replies call a tool, and what the model does once it has the result was not tested.",
                "Test it on logs with no questions, where every step of a turn is a trial.",
            )
    elif rule.applies:
        return
    elif _lets_any_call_pass(rule.check) and (is_call := swept["tool_calls"].notna()).any():
        if has_breaks or swept.loc[~is_call, "repeat"].nunique() < FEWEST_REPEATS:
            yield doubt(
                "occasions_unknown",
                "Replies that call a tool pass its check, and so hide how the others do.",
                "Take {calls: true} out of the check, and write applies: {not: {calls: true}}.",
            )
    elif has_breaks and _doing_nothing_may_pass(meta, rule):
        yield doubt(
            "occasions_unknown",
            "Some replies break it, and others may pass only because they had no occasion to.",
            "Set kind: prohibition, or say with applies which replies the rule is about.",
        )


def _lets_any_call_pass(check: Check) -> bool:
    return any(part.calls and not (part.calls.name or part.calls.arguments) for part in check.any_of or ())


def _doing_nothing_may_pass(meta: RunMeta, rule: Rule) -> bool:
    """A question or a `when` is taken to give each reply its occasion, except to call a forbidden tool."""
    check = rule.check
    if any(part.negated and part.negated.calls for part in check.walk()):
        return True
    if rule.when or (rule.questions and not meta.entry.logged):
        return False
    is_negative = any(part.negated for part in check.walk()) or bool(check.values_of("not_contains"))
    return is_negative or (meta.entry.logged and (check.runs_code or bool(rule.rubric)))
