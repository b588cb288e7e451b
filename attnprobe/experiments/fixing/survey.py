"""Finds out which text each repeat reads, so that the proof can be kept to text that the choice never saw."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import pandas as pd

from attnprobe.experiments.fixing.bench import Bench
from attnprobe_harness.analysis.fix.aims import Texts, with_places
from attnprobe_harness.errors import InputError
from attnprobe_harness.runs.planning.plan import Plan
from attnprobe_harness.spec.suite import Suite
from attnprobe_harness.store.export.tables import RunTables
from attnprobe_harness.trials.arms.core import SWEEP
from attnprobe_harness.trials.cell import Cell
from attnprobe_harness.trials.chat_contexts import ChatContexts
from attnprobe_harness.trials.chats import Chat
from attnprobe_harness.trials.filler_contexts import FillerContexts


@dataclass(frozen=True, slots=True)
class Survey:
    fillers: list[int]  # for each repeat, the first that reads the same text to its end
    texts: Texts | None
    system_prompts: Counter[str]  # with how common each is


def survey(bench: Bench, suite: Suite, tables: RunTables) -> Survey:
    swept = tables.trials[tables.trials["arm"] == SWEEP]
    if swept.empty:
        raise InputError("The run has no trial yet. `attnprobe run` resumes it.")
    repeat = int(swept.sort_values("prompt_tokens")["repeat"].iloc[-1])
    plan = bench.plan(suite.fixes, {(rule.id, repeat) for rule in suite.rules})
    grid = with_places(pd.concat([tables.trials, tables.missing, tables.skipped]))
    grid, fillers = grid[grid["arm"] == SWEEP], plan.planned.fillers
    if not isinstance(plan.source, ChatContexts):
        return Survey(fillers, _of_filler(plan, grid), Counter([suite.system_prompt]))
    chats, named = plan.source.chats, set(zip(swept["repeat"], swept["conversation_id"], strict=True))
    systems = Counter(chat.conversation.system for chat in chats)
    if suite.conversations and suite.conversations.builtin:
        return Survey(fillers, None, systems)
    if fillers != tables.meta.fillers or any(chats[at].conversation.id != name for at, name in named):
        raise InputError(
            "The logs have changed since the run. Run it again first; its stored replies are reused."
        )
    return Survey(fillers, _of_logs(suite, chats, grid), systems)


def _of_filler(plan: Plan, grid: pd.DataFrame) -> Texts | None:
    source = plan.source
    assert isinstance(source, FillerContexts)
    if source.filler.unlimited:
        return None
    contexts = {case.context.cell.length: case.context for case in plan.cases}
    firsts = {
        length: dict(enumerate(source.distinct_fillers([one]))) for length, one in contexts.items() if length
    }
    whole = dict(enumerate(plan.planned.fillers))
    places = zip(grid["rule_id"], grid["cell"], strict=True)
    return {(rule_id, cell): firsts.get(cell.length, whole) for rule_id, cell in places}


def _of_logs(suite: Suite, chats: list[Chat], grid: pd.DataFrame) -> Texts:
    @cache
    def openings(repeat: int) -> list[tuple[str, str]]:
        """For each turn, a hash of what comes before the user's message, and one with that message."""
        hashes = ["", *chats[repeat].conversation.prefix_hashes()]
        return [(hashes[point.asked], hashes[point.stop]) for point in chats[repeat].questions()]

    replayed = {rule.id: not rule.questions for rule in suite.rules}
    texts: dict[tuple[str, Cell], dict[int, Hashable]] = defaultdict(dict)
    rows: Any = grid[["rule_id", "cell", "repeat", "turn"]].itertuples(index=False)
    for rule_id, cell, repeat, turn in rows:
        texts[rule_id, cell].setdefault(int(repeat), openings(repeat)[turn - 1][replayed[rule_id]])
    return texts
