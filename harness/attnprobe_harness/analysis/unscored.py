"""Says which trials a report counts, and which of those it reports as having no verdict."""

import pandas as pd

from attnprobe_harness.scoring.outcome import applicable_trials
from attnprobe_harness.trials.arms import HISTORY, ORDINARY


def reported_trials(trials: pd.DataFrame) -> pd.DataFrame:
    """Return the trials that their rule applies to, without the untested replies of live conversations.

    Such a reply needs no verdict. It is kept only if its request failed or it holds no answer, which harms later turns.
    """
    has_content = (trials["response"].fillna("") != "") | trials["tool_calls"].notna()
    has_answer = trials["finish"].isin(["stop", "length"]) & has_content & (trials["status"] != "empty")
    return applicable_trials(trials[(trials["arm"] != HISTORY) | ~has_answer])


def unscored_trials(trials: pd.DataFrame) -> pd.DataFrame:
    """Return the reported trials that lack a verdict. An ordinary question needs none."""
    return reported_trials(trials[trials["adhered"].isna() & (trials["arm"] != ORDINARY)])
