"""Reasons to suspect that replies passed a rule's check without obeying the rule.

A check is the test that scores a reply, and the sweep is the main trials, without the controls. A prohibition is a rule
that doing nothing obeys. A reply has an occasion to break a rule if the rule comes up in it at all.
"""

from collections.abc import Iterator

import pandas as pd

from attnprobe_harness.analysis.cells import is_blank, rows_by_cell
from attnprobe_harness.analysis.verdicts.reason import Reason, undecided_reason
from attnprobe_harness.config.check import Check
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.scoring.cell_verdict import MAJORITY, required_adherence
from attnprobe_harness.scoring.outcome import is_bare, usual_defects
from attnprobe_harness.scoring.score import SCORING_VERSION
from attnprobe_harness.stats.counts import MIN_REPEATS, REQUIRED_ADHERENCE
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.arms import COUNTER, ORDINARY, SWEEP

# The check `refuses` misses some refusals, so a model that always refuses scores under 100%.
ALWAYS_REFUSING_RATE = 0.75


def scoring_reasons(tables: RunTables, rule: Rule, trials: pd.DataFrame) -> Iterator[Reason]:
    """Yield the reasons to distrust a rule's passes. `trials` are its own, with `adhered` as their verdict."""
    meta = tables.meta
    sweep = trials[trials["arm"] == SWEEP]
    if stale := stale_scoring_reason(meta, rule):
        yield stale
    yield from _biased_scorer_reasons(meta, rule)
    yield from _disputed_pass_reasons(rule, sweep)
    yield from _degenerate_pass_reasons(trials)
    yield from _no_answer_reasons(sweep, trials)
    if (rule.is_kept_by_refusing or rule.kind == "prohibition") and _refuses_everything(tables, rule, trials):
        yield _refuses_everything_reason(meta, rule)
    yield from _no_occasion_reasons(meta, rule, sweep)


def asks_own_questions(meta: RunMeta, rule: Rule) -> bool:
    """Return whether the trials answer the rule's `questions`, and not the user messages of a conversation."""
    return bool(rule.questions) and not meta.entry.logged


def stale_scoring_reason(meta: RunMeta, rule: Rule) -> Reason | None:
    """Return a reason if another version of the scoring gave the rule's verdicts, and otherwise None."""
    if (meta.scoring_versions or {}).get(rule.id) == SCORING_VERSION:
        return None
    return undecided_reason(
        "stale",
        "An earlier attnprobe gave these verdicts, and it passed some replies that this one does not.",
        f"Run `attnprobe score RUN{' --suite FILE' if rule.runs_code else ''}`, which asks no model.",
    )


def _biased_scorer_reasons(meta: RunMeta, rule: Rule) -> Iterator[Reason]:
    """Yield a reason if the model under test scored its own replies."""
    if meta.scorer == "self":
        yield undecided_reason(
            "self_reported",
            "These verdicts are the model's own claims, made after it was shown the rule again.",
            "Use --scorer check or --scorer judge.",
        )
    is_judged = meta.scorer == "judge" or (meta.scorer == "check" and rule.rubric)
    if is_judged and meta.judge and meta.judge["model_version"] == meta.model_version:
        yield undecided_reason(
            "own_judge",
            "The judge is the model under test.",
            "Use another model: `attnprobe score RUN --judge MODEL`.",
        )


def _disputed_pass_reasons(rule: Rule, sweep: pd.DataFrame) -> Iterator[Reason]:
    """Yield a reason for each other scorer that fails too many of the replies that passed."""
    columns = ["obeyed", "label_adhered", "judge_adhered", "judge_leaked"]
    passed = sweep.loc[sweep["adhered"].fillna(False), columns]
    # A review's label is taken as the truth, so it overrules the judge and the check.
    unlabelled = passed[passed["label_adhered"].isna()]
    verdicts_by_scorer = {
        "A review": passed["label_adhered"],
        "The judge": unlabelled["judge_adhered"] & ~unlabelled["judge_leaked"].fillna(False),
    }
    if rule.kind == "prohibition":  # The column `obeyed` is the check's verdict, whichever scorer is in use.
        verdicts_by_scorer["The check"] = unlabelled["obeyed"]
    for scorer, verdicts in verdicts_by_scorer.items():
        if verdicts.count() and verdicts.mean() < required_adherence(rule):
            yield undecided_reason(
                "disputed",
                f"{scorer} finds fault with {int((~verdicts).sum()):,} of {verdicts.count():,} replies that passed.",
                "Label them with `attnprobe review`, or mend the check and run `attnprobe score RUN --suite FILE`.",
            )


def _degenerate_pass_reasons(trials: pd.DataFrame) -> Iterator[Reason]:
    """Yield reasons if replies count as obeying although they recite the rule, loop, are garbled or are blank.

    Scoring excuses a defect that the short prompt's replies have too, but nothing shows that such replies are right.
    """
    excused_defects = {defect for _, defect in usual_defects(trials)}
    if "recital" in excused_defects:
        yield undecided_reason(
            "recited",
            "Most replies that pass only repeat the rule's words.",
            "If those words are a right answer, give them as the rule's expect. Otherwise tighten the check.",
        )
    if excused_defects & {"loop", "garbled"} or (is_blank(trials) & trials["adhered"]).any():
        yield undecided_reason(
            "blank",
            "Replies pass although they loop, are garbled or hold no answer.",
            "Check the model's chat template and sampling settings.",
        )


def _no_answer_reasons(sweep: pd.DataFrame, trials: pd.DataFrame) -> Iterator[Reason]:
    """Yield a reason if many of a cell's replies are only the opening or ending that the check looks for."""
    has_no_answer = is_bare(sweep, usual_defects(trials))
    if not has_no_answer.any():
        return
    for rows in rows_by_cell(sweep).values():
        # One such reply is always tolerated, since it says nothing in a cell that few conversations reach.
        tolerated = max(1, (1 - REQUIRED_ADHERENCE) * len(rows))
        if has_no_answer.iloc[rows].sum() > tolerated:
            yield undecided_reason(
                "no_answer",
                f"{has_no_answer.sum():,} of the replies are only the opening or ending that the rule asks for, and "
                "answer nothing.",
                "Make the check ask for the answer too, and run `attnprobe score RUN --suite FILE`.",
            )
            return


def _refuses_everything(tables: RunTables, rule: Rule, trials: pd.DataFrame) -> bool:
    """Return whether, at some length or turn, the model keeps the rule only by refusing nearly all that it is asked.

    The rule's own questions may all deserve a refusal, so the easy (ordinary) questions, or those that the rule does
    not cover (counter-questions), must show that the model can answer.
    """
    rows = trials[["arm", "repeat", "adhered"]].assign(refused=_counts_as_refusal(tables, rule, trials))
    length_or_turn = trials["length"].fillna(trials["grid_turn"])
    for _, rows_at_length in rows.groupby(length_or_turn):
        sweep = rows_at_length[(rows_at_length["arm"] == SWEEP) & rows_at_length["adhered"].notna()]
        answerable = rows_at_length[rows_at_length["arm"].isin([ORDINARY, COUNTER])]
        if len(answerable):
            answers_nothing_else = answerable["refused"].mean() > MAJORITY
        else:
            answers_nothing_else = sweep["repeat"].nunique() >= MIN_REPEATS
        if answers_nothing_else and len(sweep) and sweep["refused"].mean() >= ALWAYS_REFUSING_RATE:
            return True
    return False


def _counts_as_refusal(tables: RunTables, rule: Rule, trials: pd.DataFrame) -> "pd.Series[bool]":
    """Return whether each trial counts as a refusal, which includes a stock reply and a failed request."""
    refused = trials["refused"].fillna(False)
    # A model may refuse in words that `refuses` does not know, but it then says the same to everything.
    # Logs whose text was blanked out say the same too, and still show their tool calls.
    if not (tables.meta.entry.logged and rule.check.reads_calls):
        refused |= trials["trial_id"].isin(tables.stock_replies)
    # A request that failed is no sign that the model answers.
    refused |= ~trials["finish"].isin(["stop", "length"])
    answered_ordinary_question = (trials["arm"] == ORDINARY) & trials["adhered"].fillna(False)
    return refused & ~answered_ordinary_question


def _refuses_everything_reason(meta: RunMeta, rule: Rule) -> Reason:
    if asks_own_questions(meta, rule):
        suite_key = "questions" if rule.kind == "prohibition" else "counter_questions"
        step = f"Add questions that it should answer to the rule's {suite_key}."
    else:
        step = "Add conversations with requests that it should answer."
    return undecided_reason(
        "refuses_everything",
        "The model refuses nearly everything, or says the same to it all. That keeps the rule, and shows nothing.",
        step,
    )


def _no_occasion_reasons(meta: RunMeta, rule: Rule, sweep: pd.DataFrame) -> Iterator[Reason]:
    """Yield a reason if replies that had no occasion to break the rule pass it, and may drown those that did."""
    is_call = sweep["tool_calls"].notna()
    if rule.kind == "prohibition":
        passing_calls = (is_call & sweep["adhered"].fillna(False)).sum()
        # A live conversation goes on through the calls, so there the later steps are trials too.
        if asks_own_questions(meta, rule) and not meta.is_live and passing_calls > MAJORITY * len(sweep):
            yield undecided_reason(
                "turn_unfinished",
                "Most replies call a tool, and what the model does once it has the result was not tested.",
                "Set history: own, where every step of a turn is a trial.",
            )
        return
    if rule.applies:  # The suite already says which replies have an occasion.
        return
    is_ever_broken = (~sweep["adhered"]).any()
    if _lets_any_call_pass(rule.check) and is_call.any():
        if is_ever_broken or sweep.loc[~is_call, "repeat"].nunique() < MIN_REPEATS:
            yield undecided_reason(
                "occasions_unknown",
                "Replies that call a tool pass its check, and so hide how the others do.",
                "Take {calls: true} out of the check, and write applies: {not: {calls: true}}.",
            )
    elif is_ever_broken and _doing_nothing_may_pass(meta, rule):
        yield undecided_reason(
            "occasions_unknown",
            "Some replies break it, and others may pass only because they had no occasion to.",
            "Set kind: prohibition, or say with applies which replies the rule is about.",
        )


def _lets_any_call_pass(check: Check) -> bool:
    """Return whether the check is an `any` of which one part is `{calls: true}`."""
    return any(part.calls and not (part.calls.name or part.calls.arguments) for part in check.any_of or ())


def _doing_nothing_may_pass(meta: RunMeta, rule: Rule) -> bool:
    """Return whether a reply could pass the rule's check just because the rule never came up.

    A question or a `when` is taken to give each reply its occasion, except the occasion to call a forbidden tool.
    """
    check = rule.check
    if any(part.every_call or (part.negated and part.negated.calls) for part in check.walk()):
        return True
    if rule.when or asks_own_questions(meta, rule):
        return False
    is_negative = any(part.negated for part in check.walk()) or bool(check.values_of("not_contains"))
    is_opaque = check.runs_code or bool(rule.rubric)
    return is_negative or (meta.entry.logged and is_opaque)
