"""How the sweep's replies break a rule."""

from collections import Counter
from dataclasses import dataclass

import pandas as pd

from attnprobe_harness.trials.arms.core import SWEEP

OPENING_WORDS, OPENING_CHARACTERS, OPENINGS = 5, 80, 3


@dataclass(frozen=True, slots=True)
class FailureModes:
    broken: int
    kinds: dict[str, int]  # a reply may be of several
    commonest: dict[str, int]  # first words


def failure_modes(trials: pd.DataFrame) -> FailureModes:
    broken = trials[(trials["arm"] == SWEEP) & ~trials["adhered"].fillna(True)]
    replies = broken["response"].fillna("").str.strip()
    replies = replies.mask(replies == "", broken["tool_calls"].fillna(""))
    kinds = {
        "hold no answer": (replies == "").sum(),
        "reached max_tokens": (broken["finish"] == "length").sum(),
        "would pass without their Markdown": broken["passes_without_markdown"].sum(),
        "leak the canary or the rule, by the judge": broken["judge_leaked"].sum(),
        **{
            f"self-reported failure mode: {mode}": n
            for mode, n in broken["failure_mode"].value_counts().items()
        },
    }
    first_words = (reply[:OPENING_CHARACTERS].split()[:OPENING_WORDS] for reply in replies if reply)
    openings = Counter(map(" ".join, first_words))
    return FailureModes(
        len(broken), {kind: int(n) for kind, n in kinds.items() if n}, dict(openings.most_common(OPENINGS))
    )
