"""Reasons that come from the fix `retry`, where an application would do worse than the rule's cells show."""

from collections.abc import Iterator

import pandas as pd

from attnprobe_harness.analysis.verdicts.reason import Reason, undecided_reason
from attnprobe_harness.scoring.outcome import gave_up
from attnprobe_harness.stats.counts import REQUIRED_ADHERENCE
from attnprobe_harness.trials.arms import COUNTER, HISTORY, ORDINARY, SWEEP

MOST_CUT_OFF_RETRIES = 0.05  # Each such retry may be counted as obeyed though it would be refused.
OTHER_MESSAGES = {
    HISTORY: "the conversations' other turns",
    ORDINARY: "ordinary questions",
    COUNTER: "counter-questions",
}


def retry_reasons(trials: pd.DataFrame) -> Iterator[Reason]:
    """Yield the reasons against passing one rule. `trials` are its own, applicable or not."""
    for arm, name in OTHER_MESSAGES.items():
        refused = gave_up(trials[trials["arm"] == arm])
        if refused.sum() > (1 - REQUIRED_ADHERENCE) * len(refused):
            message = f"The fix gives up on {refused.sum():,} of {len(refused):,} replies to {name}."
            yield Reason("gives_up", "fails", message)
    sweep = trials[trials["arm"] == SWEEP]
    cut_off = ((sweep["retries"] > 0) & (sweep["finish"] == "length")).fillna(False) & ~gave_up(sweep)
    if cut_off.sum() > MOST_CUT_OFF_RETRIES * len(sweep):
        yield undecided_reason(
            "retry_cut_off",
            f"{cut_off.sum():,} retries were accepted though cut off, and an application may refuse the whole reply.",
            "Raise max_tokens, and remove any score_first.",
        )
