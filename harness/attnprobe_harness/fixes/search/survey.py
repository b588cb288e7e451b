"""Finds out which text each repeat reads, so that the proof can be kept to text that the choice never saw."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import pandas as pd

from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.source import TrialPlace
from attnprobe_harness.errors import InputError
from attnprobe_harness.fixes.search.aims import Texts, with_places
from attnprobe_harness.fixes.search.bench import Bench
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.arms.core import SWEEP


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
    if (ids := plan.source.conversation_ids()) is not None:
        stored_ids = zip(swept["repeat"], swept["conversation_id"], strict=True)
        if fillers != tables.meta.fillers or any(ids[repeat] != name for repeat, name in stored_ids):
            raise InputError(
                "The logs have changed since the run. Run it again first; its stored replies are reused."
            )
    rows: Any = grid[["rule_id", "cell", "repeat", "turn"]].itertuples(index=False)
    places = (TrialPlace(rule_id, cell, int(repeat), turn) for rule_id, cell, repeat, turn in rows)
    return Survey(fillers, plan.source.text_keys(plan.planned, places), plan.source.system_prompts())
