"""Sorts the replies that broke a rule into categories, to show how it is broken. Control trials are left out."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from attnprobe_harness.trials.arms import SWEEP

OPENING_WORDS = 5
OPENING_CHARACTERS = 80
OPENINGS_SHOWN = 3


@dataclass(frozen=True, slots=True)
class FailureModes:
    """Several breakdowns of the broken replies. Each breakdown counts every such reply once."""

    broken: int  # This counts the replies that broke the rule.
    counts: dict[str, dict[str, int]]  # The keys are a breakdown's title, and then a category's label.


def failure_modes(trials: pd.DataFrame) -> FailureModes:
    """Count one rule's broken replies by kind, by their first words, and by the model's own explanation."""
    broken = trials[(trials["arm"] == SWEEP) & ~trials["adhered"].fillna(True)]
    replies = broken["response"].fillna("").str.strip()
    replies = replies.mask(replies == "", broken["tool_calls"].fillna(""))
    breakdowns = {
        "Kind of reply": _count_kinds(broken, replies),
        "How it starts": _count_openings(replies),
    }
    if broken["failure_mode"].count():
        breakdowns["The model's own account"] = dict(Counter(broken["failure_mode"].fillna("no self-report")))
    return FailureModes(len(broken), breakdowns)


def _count_kinds(broken: pd.DataFrame, replies: "pd.Series[str]") -> dict[str, int]:
    """Count each broken reply under the first kind that fits it."""
    kinds = {
        "Holds no answer": replies == "",
        "Passes the check, but loops or only repeats the rule": broken["passed"],
        "Would pass without its Markdown": broken["passes_without_markdown"],
        "Leaks the canary or the rule, by the judge": broken["judge_leaked"],
        "Fails the check, and was cut off at max_tokens": broken["finish"] == "length",
    }
    masks = [mask.fillna(False).to_numpy(bool) for mask in kinds.values()]
    labels = np.select(masks, list(kinds), default="Is complete, and fails the check")
    return dict(Counter(labels.tolist()))


def _count_openings(replies: "pd.Series[str]") -> dict[str, int]:
    """Count the commonest first words, with all other replies in one last category."""
    openings = Counter(
        " ".join(reply[:OPENING_CHARACTERS].split()[:OPENING_WORDS]) for reply in replies if reply
    )
    counts = {f"“{words}”": count for words, count in openings.most_common(OPENINGS_SHOWN)}
    if others := len(replies) - sum(counts.values()):
        counts["In some other way"] = others
    return counts
