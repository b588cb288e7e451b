"""Decides whether a reply obeyed its rule. Every rate, verdict, ranking, explanation and fix reads this.

`trials` has one row per scored reply. Its column `adhered` is the verdict of the rule's check, and `degenerate`
names any defect, such as a loop. `arm` is the experimental condition, such as the baseline (a short prompt).
"""

from collections.abc import Collection

import pandas as pd

from attnprobe_harness.config.suite import Suite
from attnprobe_harness.trials.arms import BASELINE, SIDE_QUESTION_ARMS, SWEEP

NOT_APPLICABLE = "not_applicable"  # This is the status of a reply that had no occasion to break its rule.
UsualDefects = Collection[tuple[str, str]]  # Each is a rule's id and a defect.


def obeyed(trials: pd.DataFrame, suite: Suite, usual: UsualDefects | None = None) -> "pd.Series[bool]":
    """Return True for each reply that obeyed, False for each that broke its rule, and NA where that is unknown.

    A reply obeys if it passes the rule's check and is not degenerate. A degenerate reply that passes counts as
    broken, or as unknown if the rule is a prohibition (one that doing nothing obeys, such as keeping a secret).
    One that a fix gave up on counts as broken.

    `usual` are the defects to ignore. By default they are found from the short prompts among `trials`.
    """
    passed = trials["adhered"].astype("boolean")
    ignored = usual_defects(trials) if usual is None else usual
    disqualified = has_disqualifying_defect(trials, ignored) & passed.fillna(False)
    prohibitions = [rule.id for rule in suite.rules if rule.kind == "prohibition"]
    verdicts = passed.mask(disqualified, False).mask(
        disqualified & trials["rule_id"].isin(prohibitions), pd.NA
    )
    return verdicts.mask(gave_up(trials), False)


def gave_up(trials: pd.DataFrame) -> "pd.Series[bool]":
    """Return which replies the fix `retry` refused after its last retry, so that the user would get no answer."""
    return trials.get("gave_up", pd.Series(False, trials.index)).fillna(False).astype(bool)


def has_disqualifying_defect(trials: pd.DataFrame, usual: UsualDefects) -> "pd.Series[bool]":
    """Return which replies have a defect that keeps them from obeying."""
    return _has_defect(trials, usual) & ~is_bare(trials, usual)


def is_bare(trials: pd.DataFrame, usual: UsualDefects) -> "pd.Series[bool]":
    """Return which replies are only the opening or ending that their rule asks for. They obey it, and do not answer."""
    return _has_defect(trials, usual) & (trials["degenerate"] == "bare").fillna(False).astype(bool)


def _has_defect(trials: pd.DataFrame, usual: UsualDefects) -> "pd.Series[bool]":
    """Return which replies have a defect outside `usual`. Control questions, such as recall, are exempt."""
    marked = trials["degenerate"].notna() & ~trials["arm"].isin(SIDE_QUESTION_ARMS)
    for rule_id, defect in usual:
        marked &= ~((trials["rule_id"] == rule_id) & (trials["degenerate"] == defect)).fillna(False)
    return marked.astype(bool)


def usual_defects(trials: pd.DataFrame) -> set[tuple[str, str]]:
    """Return the defects that most of a rule's passing replies have in the short prompt.

    Such a defect is how the rule is obeyed. For example, the right answer may be the very fact that the rule states.
    """
    if not trials["degenerate"].notna().any():
        return set()
    is_short = (trials["arm"] == BASELINE) | ((trials["arm"] == SWEEP) & (trials["grid_turn"] == 1))
    passing = trials[(is_short & trials["adhered"].astype("boolean")).fillna(False)]
    totals = passing["rule_id"].value_counts()
    counts = passing[["rule_id", "degenerate"]].value_counts().to_dict()
    common = {key for key, count in counts.items() if 2 * count >= totals[key[0]]}  # type: ignore[index]
    # A prefill with no answer after it is never how a rule is obeyed.
    return {(rule_id, defect) for rule_id, defect in common if defect != "no answer"}  # type: ignore


def with_verdicts(trials: pd.DataFrame, suite: Suite, usual: UsualDefects | None = None) -> pd.DataFrame:
    """Return the trials with `adhered` set to whether each obeyed, and the check's own verdict as `passed`."""
    return trials.assign(passed=trials.get("passed", trials["adhered"]), adhered=obeyed(trials, suite, usual))


def applicable_trials(trials: pd.DataFrame) -> pd.DataFrame:
    """Return the trials that rates are counted over, which are those that their rule applies to."""
    return trials[(trials["status"] != NOT_APPLICABLE).fillna(True)]
