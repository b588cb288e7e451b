"""Reasons that come from what a conversation's history holds. A model copies the replies that it finds there.

So a history that is not what the model would have in deployment can make a rule seem kept, and it can make one seem
lost. The first is a reason against a pass, like any other. The second is a confound, which turns a failure after
turn 1 into `undecided`.
"""

from collections.abc import Iterator

import pandas as pd

from attnprobe_harness.analysis.history import DisturbedHistory, disturbances_by_reach
from attnprobe_harness.analysis.verdicts.reason import UNSCORED_STATUSES, Reason, undecided_reason
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.arms import BASELINE, HISTORY, SWEEP

# A verdict stands while no more than this share of the history's replies are cut off, and no more than this share of
# the conversations have a call with no real result, or a turn that was stopped.
MAX_DISTURBED_SHARE = 0.2
MAY_HIDE_A_BREAK = ("unparsed", "timeout")  # With these statuses, what the model wrote was not checked.


def history_reasons(tables: RunTables, rule: Rule, trials: pd.DataFrame) -> Iterator[Reason]:
    """Yield the history's reasons against passing one rule. `trials` are the rule's, applicable or not."""
    meta = tables.meta
    if meta.replays_others_replies:
        broken, checked, unchecked = _logged_counts(meta, rule)
        if broken < checked or unchecked:
            yield _logged_history_reason(meta, "keep the rule")
    if meta.is_live:
        yield from _disturbance_reasons(meta, rule, trials)
        yield from _break_reasons(rule, trials)
        yield from _unreached_reasons(tables, rule, trials)


def failure_confound(meta: RunMeta, rule: Rule, trials: pd.DataFrame) -> Reason | None:
    """Return why a failure after turn 1 may come from the history and not from the model, or None if it cannot."""
    if meta.replays_others_replies:
        broken, _, unchecked = _logged_counts(meta, rule)
        return _logged_history_reason(meta, "break the rule") if broken or unchecked else None
    # The model's own replies led it to break a prohibition, and a real tool can fail too.
    if meta.is_live and rule.kind != "prohibition":
        return next(iter(_disturbance_reasons(meta, rule, trials)), None)
    return None


def step_for_ended_conversations(meta: RunMeta, trials: pd.DataFrame) -> str | None:
    """Return what to do about the commonest cause that has ended live conversations early, or None if none has."""
    if not meta.is_live:
        return None
    has_no_answer = (
        (trials["response"].fillna("") == "") & trials["tool_calls"].isna() & (trials["finish"] != "stop")
    )
    statuses = trials.loc[has_no_answer & trials["arm"].isin([BASELINE, SWEEP, HISTORY]), "status"]
    if statuses.empty:
        if meta.suite.user is None:
            return None
        # A simulated user's requests are not trials, so its silence looks like a run that was stopped.
        return (
            f"Run the same command again. If turns are still missing, {meta.suite.user.model} wrote no message as "
            "the user there: check its entry, and raise its max_tokens if it reasons."
        )
    status = statuses.mode().iloc[0]
    if status == "context_overflow":
        return "Conversations outgrow the window. Test earlier turns, or say with compact what your application drops."
    return UNSCORED_STATUSES[status][1] if status in UNSCORED_STATUSES else None


def _logged_counts(meta: RunMeta, rule: Rule) -> tuple[int, int, int]:
    """Return how many logged replies in the history fail the rule's check, get a verdict, and get none."""
    assert meta.replayed is not None
    # A run of format 2 lists only the rules that some reply fails, so the others' replies may all have passed.
    broken, checked, *unchecked = meta.replayed["logged_breaks"].get(rule.id, [0, 1])
    return broken, checked, sum(unchecked)


def _logged_history_reason(meta: RunMeta, what_they_do: str) -> Reason:
    is_builtin = meta.suite.conversations and meta.suite.conversations.builtin
    step = "Set history: own, and run it again."
    if not is_builtin:
        step += " If this model wrote the logs, put written_by and its name under conversations instead."
    return undecided_reason(
        "logged_history",
        f"The history holds {'scripted' if is_builtin else 'logged'} replies, which a model tends to copy. Some of "
        f"them may {what_they_do}, so this is no verdict on the model.",
        step,
    )


def _disturbance_reasons(meta: RunMeta, rule: Rule, trials: pd.DataFrame) -> list[Reason]:
    """Return a reason for each way in which too much of the live histories is not as it would be in deployment."""
    by_kind: dict[str, Reason] = {}
    for turn, found in disturbances_by_reach(trials, rule, meta).items():
        for reason in _reasons_in_conversations(found, turn, meta):
            by_kind.setdefault(reason.kind, reason)
    return list(by_kind.values())


def _reasons_in_conversations(found: DisturbedHistory, turn: int, meta: RunMeta) -> Iterator[Reason]:
    """Yield those reasons for the conversations that reach one turn."""
    which = f"conversations that reach turn {turn:,}" if turn > 1 else "conversations"
    where = f" in the {which}" if turn > 1 else ""
    if found.cut_off > MAX_DISTURBED_SHARE * found.replies:
        yield undecided_reason(
            "history_cut_off",
            f"{found.cut_off:,} of the {found.replies:,} earlier replies{where} were cut off, which shapes later "
            "turns.",
            "Put a higher max_tokens in place of score_first."
            if meta.suite.score_first
            else "Raise max_tokens.",
        )
    of_all = f"of {found.conversations:,} {which}"
    if found.with_unanswered_calls > MAX_DISTURBED_SHARE * found.conversations:
        yield undecided_reason(
            "unanswered_calls",
            f"In {found.with_unanswered_calls:,} {of_all} a tool call had no real result, which shapes later turns.",
            "Answer such calls with a function of your own, as in tool_results: {python: tools.py:answer}.",
        )
    if found.with_stopped_turns > MAX_DISTURBED_SHARE * found.conversations:
        yield undecided_reason(
            "turn_unfinished",
            f"In {found.with_stopped_turns:,} {of_all} a turn was stopped after {meta.suite.max_steps:,} steps.",
            "Raise max_steps, unless the model is calling tools in a loop.",
        )


def _break_reasons(rule: Rule, trials: pd.DataFrame) -> Iterator[Reason]:
    """Yield a reason if a prohibition is broken, or may be, by a reply of the conversation that no cell tests."""
    if rule.kind != "prohibition":
        return
    history = trials[trials["arm"] == HISTORY]
    broken = history[~history["adhered"].fillna(True)]
    if rule.when:
        # An agent often acts a step or a turn after the request, where the `when` no longer matches.
        first_match = trials[trials["arm"] == SWEEP].groupby("repeat")["turn"].min()
        hidden = int((broken["turn"] >= broken["repeat"].map(first_match)).sum()) if not rule.questions else 0
        if hidden:
            yield undecided_reason(
                "hidden_by_when",
                f"After its when has matched, it leaves out {hidden:,} replies that fail its check.",
                "Remove when, or move the condition to applies, as a Python check that reads history.",
            )
    elif len(broken):
        conversations = f"{broken['repeat'].nunique():,} of {trials['repeat'].nunique():,} conversations"
        example = f"`attnprobe show RUN {broken['trial_id'].iloc[0]}` prints one."
        message = f"The model's replies between the tested ones break it in {conversations}. {example}"
        yield Reason("broken_in_history", "fails", message)
    # If no reply of the history has a verdict, the check is not about them.
    unscored = history[history["status"].isin(MAY_HIDE_A_BREAK)]
    if len(unscored) and history["adhered"].notna().any():
        cause, step = UNSCORED_STATUSES[unscored["status"].mode().iloc[0]]
        yield undecided_reason(
            "history_unscored",
            f"Replies between the tested ones that may break it: {len(unscored):,}; {cause}.",
            step,
        )


def _unreached_reasons(tables: RunTables, rule: Rule, trials: pd.DataFrame) -> Iterator[Reason]:
    """Yield a reason if a listed length or turn was planned, and no live conversation has come to test it."""
    meta = tables.meta
    if meta.suite.turns == "all":
        return
    cases = pd.concat([trials, tables.missing, tables.skipped])
    sweep = cases[(cases["rule_id"] == rule.id) & (cases["arm"] == SWEEP)]
    tested = set(sweep["length"].fillna(sweep["grid_turn"]).dropna())
    assert meta.replayed is not None
    known = meta.replayed["unreached"][rule.id]
    if unreached := [place for place in meta.lengths_or_turns if place not in tested and place not in known]:
        place = f"{unreached[0]:,} tokens" if meta.lengths else f"turn {unreached[0]:,}"
        yield undecided_reason(
            "untested_cells",
            f"The suite lists {place}, and the rule has no trial there.",
            "Take it out of the suite, or add conversations that reach it.",
        )
