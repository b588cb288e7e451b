"""Picks, for each conversation, a disobedient exchange from among the run's own broken trials.

It comes from another conversation, so that a model which repeats its reply to the same message is not taken for one
in which a slip spreads.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import chain, islice
from operator import itemgetter
from typing import Any

from attnprobe_harness.config.rule import Rule
from attnprobe_harness.contexts.live.slip import Slip
from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.prompts.prompt_spec import make_canary
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import history_of
from attnprobe_harness.store.tables import RunTables, pool_shared_fillers
from attnprobe_harness.store.trials import TrialRow
from attnprobe_harness.trials.arms import ABSENT, HISTORY, SIDE_QUESTION_ARMS, SWEEP

MAX_CANDIDATES = 50  # A conversation gets no slip if so many broken replies in a row are of no use to it.


def choose_slips(
    run: RunFolder, tables: RunTables, scorer: Scorer, rule: Rule, repeats: Iterable[int]
) -> dict[int, Slip]:
    """Return a slip for each of these repeats for which there is one, with that repeat's canary in it."""
    ranks = _broken_trials_by_rank(tables, rule)
    slips = {}
    for repeat in repeats:
        canary = make_canary(scorer.suite.seed, repeat)
        candidates = _of_other_conversations(ranks, tables.meta.fillers[repeat])
        for trial in islice(candidates, MAX_CANDIDATES):
            if slip := _as_slip(run, scorer, rule, trial, canary):
                slips[repeat] = slip
                break
    return slips


def _broken_trials_by_rank(tables: RunTables, rule: Rule) -> list[list[TrialRow]]:
    """Group the trials that fail the rule's check, with the best group first, and each in order of conversation.

    The best reply is sound and finished, and was written without the rule, since it then cannot mention it.
    """
    trials = pool_shared_fillers(tables.trials[tables.trials["rule_id"] == rule.id], tables.meta)
    # A side question has a check of its own, and `when` has not been applied to the replies that no cell tests.
    other_arms = [*SIDE_QUESTION_ARMS, *([HISTORY] if rule.when else [])]
    broken = trials[~trials["adhered"].fillna(True) & ~trials["arm"].isin(other_arms)]
    # An early reply leans least on the turns before it. The id spreads the choice over the rule's questions.
    broken = broken.sort_values(["repeat", "turn", "step", "case_id"])
    ranks: Any = broken.groupby(
        [broken["degenerate"].notna(), broken["finish"] != "stop", broken["arm"] != ABSENT]
    )
    return [rows.to_dict("records") for _, rows in ranks]


def _of_other_conversations(ranks: list[list[TrialRow]], conversation: int) -> Iterator[TrialRow]:
    """Yield the trials rank by rank, from the next conversation on, so that no one slip decides the result."""
    for trials in ranks:
        start = bisect_right(trials, conversation, key=itemgetter("repeat"))
        for index in chain(range(start, len(trials)), range(start)):
            if trials[index]["repeat"] != conversation:
                yield trials[index]


def _as_slip(run: RunFolder, scorer: Scorer, rule: Rule, trial: TrialRow, canary: str) -> Slip | None:
    """Return a broken trial's exchange under another canary, or None if it would not be a plain slip there."""

    def swapped(data: Any) -> Any:
        return json.loads(re.sub(trial["canary"], canary, json.dumps(data), flags=re.IGNORECASE))

    history = history_of(run, trial["measurement_id"])
    user_index = max((index for index, message in enumerate(history) if message["role"] == "user"), default=0)
    message = trial["question"]
    if trial["step"] > 1 and not (rule.questions and trial["arm"] != HISTORY):
        # The trial's own last message is a tool's result. A prompt's first message may hold the system prompt.
        if not user_index:
            return None
        message = history[user_index]["content"]
    if any(variant.matches_in(message) for variant in rule.variants):
        return None  # It would remind the model of the rule.

    steps = [_with_own_call_ids(step) for step in history[user_index + 1 :] if step["role"] != "system"]
    original = Slip(message, steps, trial["response"] or "", json.loads(trial["tool_calls"] or "[]"))
    slip = Slip(**swapped(asdict(original)))
    score = scorer(
        rule.id,
        SWEEP,
        canary,
        question=swapped(trial["question"]),
        finish=trial["finish"],
        response=slip.reply,
        judged=trial["judge_adhered"],
        tool_calls=json.dumps(slip.calls),
        history=lambda: swapped(history),
    )
    return slip if score.adhered is False else None


def _with_own_call_ids(message: Message) -> Message:
    """Return a message whose call ids start with "s", so that none is that of a call in the other conversation."""
    renamed = dict(message)
    if "tool_calls" in message:
        renamed["tool_calls"] = [{**call, "id": f"s{call['id'][1:]}"} for call in message["tool_calls"]]
    if "tool_call_id" in message:
        renamed["tool_call_id"] = f"s{message['tool_call_id'][1:]}"
    return renamed
