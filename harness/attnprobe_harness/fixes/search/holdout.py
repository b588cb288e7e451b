"""Splits the repeats into those that select a fix and those that are held out to validate it.

Repeats may read the same text, so the split also deduplicates them. No held-out trial is on text that selection saw.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pandas as pd

from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.source import TextKeys, TrialPlace
from attnprobe_harness.errors import InputError
from attnprobe_harness.fixes.search.trial_runner import SHORT_PROMPT, TrialRunner, with_canonical_places
from attnprobe_harness.hashing import digest
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.arms import SWEEP
from attnprobe_harness.trials.cell import Cell


@dataclass(frozen=True, slots=True)
class SearchEffort:
    """How many repeats, each a filler or a conversation, the search runs in each cell that it works on."""

    rounds: tuple[int, ...] = (4, 8, 16)  # These are the repeats in each round of successive halving.
    held_out: int = 24  # This is the number of held-out repeats.


@dataclass(frozen=True, slots=True)
class RepeatTexts:
    """Which text each repeat of a suite reads."""

    first_duplicates: list[
        int
    ]  # For each repeat, this is the first repeat that reads the same text to its end.
    # In each rule's cell, repeats that read the same text have equal keys. It is None if no two repeats ever do.
    keys: TextKeys | None
    system_prompts: Counter[str]  # This counts how often each system prompt occurs.


def find_repeat_texts(runner: TrialRunner, suite: Suite, tables: RunTables) -> RepeatTexts:
    """Find which text each repeat reads, with no call to the model. Raise InputError if the run's logs have changed."""
    sweep_trials = tables.trials[tables.trials["arm"] == SWEEP]
    if sweep_trials.empty:
        raise InputError("The run has no trial yet. `attnprobe run` resumes it.")
    longest_repeat = int(sweep_trials.sort_values("prompt_tokens")["repeat"].iloc[-1])
    plan = runner.plan(suite.fixes, {(rule.id, longest_repeat) for rule in suite.rules})
    first_duplicates = plan.planned.fillers

    current_ids = plan.source.conversation_ids()
    if current_ids is not None:
        stored_ids = zip(sweep_trials["repeat"], sweep_trials["conversation_id"], strict=True)
        if first_duplicates != tables.meta.fillers or any(
            current_ids[repeat] != stored_id for repeat, stored_id in stored_ids
        ):
            raise InputError(
                "The logs have changed since the run. Run it again first; its stored replies are reused."
            )

    cases = with_canonical_places(pd.concat([tables.trials, tables.missing, tables.skipped]))
    rows: Any = cases[cases["arm"] == SWEEP][["rule_id", "cell", "repeat", "turn"]].itertuples(index=False)
    places = (TrialPlace(rule_id, cell, int(repeat), turn) for rule_id, cell, repeat, turn in rows)
    text_keys = plan.source.text_keys(replace(plan.planned, cases=plan.cases), places)
    return RepeatTexts(first_duplicates, text_keys, plan.source.system_prompts())


@dataclass(frozen=True, slots=True)
class HoldoutSplit:
    """The repeats on which candidates are compared, and those on which the winners are validated."""

    selection: list[int]
    held_out: list[int]
    text_keys: TextKeys | None

    @classmethod
    def of(cls, texts: RepeatTexts, seed: int, first_new_repeat: int, held_out_count: int) -> Self:
        """Hold out the repeats from `first_new_repeat` on, which neither the run nor selection reads.

        If fewer than `held_out_count` of those have text of their own, hold out half of all distinct repeats.
        """
        distinct = [repeat for repeat, first in enumerate(texts.first_duplicates) if repeat == first]
        old = [repeat for repeat in distinct if repeat < first_new_repeat]
        new = [repeat for repeat in distinct if repeat >= first_new_repeat]
        if len(new) >= held_out_count:
            return cls(selection=old, held_out=new, text_keys=texts.keys)
        old.sort(key=lambda repeat: digest("side", seed, repeat))
        shortfall = max(math.ceil(len(distinct) / 2) - len(new), 0)
        return cls(selection=old[shortfall:], held_out=new + old[:shortfall], text_keys=texts.keys)

    def selection_repeats(self, rule_id: str, cell: Cell, count: int) -> list[int]:
        """Return up to `count` selection repeats that differ from each other in this cell."""
        return self._deduplicated(self.selection, rule_id, cell, unlike=())[:count]

    def held_out_repeats(self, rule_id: str, cell: Cell, count: int) -> list[int]:
        """Return up to `count` held-out repeats that differ in this cell from each other and from all of selection."""
        return self._deduplicated(self.held_out, rule_id, cell, unlike=self.selection)[:count]

    def _deduplicated(self, repeats: list[int], rule_id: str, cell: Cell, unlike: Sequence[int]) -> list[int]:
        """Return the repeats that reach the cell, less any whose text there equals an earlier one's or one of `unlike`.

        Two conversations or fillers that differ later on may still give one and the same prompt in this cell.
        """
        if self.text_keys is None:
            return repeats
        keys = self.text_keys.get((rule_id, cell), {})
        reaching = [repeat for repeat in repeats if repeat in keys]
        if cell == SHORT_PROMPT:
            return reaching
        seen = {keys.get(repeat) for repeat in unlike}
        distinct = []
        for repeat in reaching:
            if keys[repeat] not in seen:
                seen.add(keys[repeat])
                distinct.append(repeat)
        return distinct
