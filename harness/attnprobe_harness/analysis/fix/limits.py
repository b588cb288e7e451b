"""Says where a fix, or its files, could be taken to show more than the trials did."""

from collections.abc import Collection, Iterator

import pandas as pd

from attnprobe_harness.checks.kind import CANARY
from attnprobe_harness.prompts.mending import Mends
from attnprobe_harness.scoring.degenerate import LEGIBLE_TOKENS
from attnprobe_harness.spec.suite import Suite
from attnprobe_harness.store.fix_file import SideEffect
from attnprobe_harness.trials.arms.core import SWEEP


def testable(effects: list[SideEffect], max_tokens: int, proved: pd.DataFrame) -> list[SideEffect]:
    """Without the checks that could not have failed, since the replies were cut too soon."""
    if max_tokens >= LEGIBLE_TOKENS or not _cut_off(proved).any():
        return effects
    return [effect for effect in effects if effect.aspect not in ("recital", "degenerate")]


def untested(suite: Suite, mended: Collection[str], max_tokens: int, proved: pd.DataFrame) -> Iterator[str]:
    """`proved` are the fresh trials with the fix."""
    if (cut := _cut_off(proved)).any():
        unseen = (
            "That is too soon to show a loop or a recital, so neither was checked."
            if max_tokens < LEGIBLE_TOKENS
            else "A loop or a recital after that would go unseen."
        )
        yield (
            f"With the fix, {cut.sum():,} of {len(cut):,} replies were cut off at {max_tokens:,} tokens. {unseen} "
            "Raise max_tokens to see whole replies."
        )
    if bare := [rule.id for rule in suite.rules if rule.id in mended and not rule.counter_questions]:
        yield (
            f"Nothing tested whether the fix makes {' or '.join(bare)} fire where it should not. If there are "
            "questions that a rule does not cover, give it some as counter_questions."
        )


def unlike_the_trials(suite: Suite, system_prompts: int, prompt: str) -> Iterator[str]:
    changed = [rule.id for rule in suite.rules if rule.text and rule.id in {fix.rule for fix in suite.fixes}]
    if changed and len(suite.rules) > 1 and (suite.rules_apart or not suite.conversations):
        yield (
            f"No other rule was tested beside the fix of {' or '.join(changed)}, although prompt.md holds them all: a "
            "rule given as text stands only in its own prompts. To test them together, write every rule in "
            "system_prompt, and quote it."
        )
    if len({fix.steer for fix in suite.fixes if fix.steer}) > 1:
        yield "The rules are steered in different ways, so attnprobe.steer refuses a prompt that holds several of them."
    if (
        suite.moves == "rule"
        and len(suite.depths) > 1
        and not all(map(Mends(suite.fixes).place, suite.rules))
    ):
        yield "In the trials a rule moved through the filler, unless its fix placed it. prompt.md shows it first."
    if system_prompts > 1:
        yield f"The logs have {system_prompts:,} system prompts. Each got the fix, and prompt.md shows the commonest."
    if CANARY in prompt:
        yield f"{CANARY} in the files stands for your own code or secret."
    if "<in memory>" in str([rule.as_data() for rule in suite.rules if rule.runs_code]):
        yield "A check was a function in memory, which suite.yaml cannot hold. Write its file.py:name there."


def _cut_off(trials: pd.DataFrame) -> "pd.Series[bool]":
    return trials.loc[trials["arm"] == SWEEP, "finish"].eq("length").fillna(False).astype(bool)
