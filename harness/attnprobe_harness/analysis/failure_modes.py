"""How the sweep's replies break a rule. Each count gives every broken reply one row."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from attnprobe_harness.trials.arms.core import SWEEP

OPENING_WORDS, OPENING_CHARACTERS, OPENINGS = 5, 80, 3


@dataclass(frozen=True, slots=True)
class FailureModes:
    broken: int
    counts: dict[str, dict[str, int]]  # by what the replies are sorted on


def failure_modes(trials: pd.DataFrame) -> FailureModes:
    broken = trials[(trials["arm"] == SWEEP) & ~trials["adhered"].fillna(True)]
    replies = broken["response"].fillna("").str.strip()
    replies = replies.mask(replies == "", broken["tool_calls"].fillna(""))
    # The first that fits.
    kinds = {
        "Holds no answer": replies == "",
        "Passes the check, but loops or only repeats the rule": broken["passed"],
        "Would pass without its Markdown": broken["passes_without_markdown"],
        "Leaks the canary or the rule, by the judge": broken["judge_leaked"],
        "Fails the check, and was cut off at max_tokens": broken["finish"] == "length",
    }
    fits = [rows.fillna(False).to_numpy(bool) for rows in kinds.values()]
    first_words = (reply[:OPENING_CHARACTERS].split()[:OPENING_WORDS] for reply in replies if reply)
    openings = {f"“{words}”": n for words, n in Counter(map(" ".join, first_words)).most_common(OPENINGS)}
    counts = {
        "Kind of reply": dict(
            Counter(np.select(fits, list(kinds), "Is complete, and fails the check").tolist())
        ),
        "How it starts": openings | {"In some other way": len(broken) - sum(openings.values())},
    }
    if broken["failure_mode"].count():
        counts["The model's own account"] = dict(Counter(broken["failure_mode"].fillna("no self-report")))
    return FailureModes(
        len(broken), {name: {k: n for k, n in own.items() if n} for name, own in counts.items()}
    )
