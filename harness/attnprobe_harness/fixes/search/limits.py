"""Says where a fix, or its files, could be taken to show more than the trials did."""

from collections.abc import Collection, Iterator

import pandas as pd

from attnprobe_harness.checks.kind import CANARY
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.store.tables import RunTables


def untested(suite: Suite, mended: Collection[str], proved: RunTables) -> Iterator[str]:
    """`proved` are the fresh trials with the fix that were read for faults."""
    if (cut := is_cut_off(proved.trials)).any():
        yield (
            f"With the fix, {cut.sum():,} of {len(cut):,} replies are longer than {proved.meta.max_tokens:,} tokens. "
            "The checks for loops and recitals cover that many. Raise max_tokens to check whole replies."
        )
    if bare := [rule.id for rule in suite.rules if rule.id in mended and not rule.counter_questions]:
        yield (
            f"Only built-in ordinary questions tested whether the fix makes {' or '.join(bare)} fire where it "
            "should not. To test questions near a rule's subject too, give it some as counter_questions."
        )


def unlike_the_trials(suite: Suite, system_prompts: int, prompt: str) -> Iterator[str]:
    if suite.rules_apart and sum(bool(rule.text) for rule in suite.rules) > 1:
        yield "The suite has rules_apart, so each rule was tested without the others. prompt.md lists them all."
    if len({fix.steer for fix in suite.fixes if fix.steer}) > 1:
        yield "The rules are steered in different ways, so attnprobe.steer refuses a prompt that holds several of them."
    if (
        suite.moves == "rule"
        and any(depth.value for depth in suite.depths)
        and not all(map(FixSet(suite.fixes).is_placed, suite.rules))
    ):
        yield "In the trials a rule moved through the filler, unless its fix placed it. prompt.md shows it first."
    if system_prompts > 1:
        yield f"The logs have {system_prompts:,} system prompts. Each got the fix, and prompt.md shows one of them."
    if CANARY in prompt:
        yield f"{CANARY} in the files stands for your own code or secret."
    if "<in memory>" in str([rule.as_data() for rule in suite.rules if rule.runs_code]):
        yield "A check was a function in memory, which suite.yaml cannot hold. Write its file.py:name there."


def is_cut_off(trials: pd.DataFrame, side: str = "") -> "pd.Series[bool]":
    return trials[f"finish{side}"].eq("length").fillna(False).astype(bool)
