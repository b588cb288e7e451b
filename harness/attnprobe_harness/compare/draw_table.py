"""Turns one model's trials into the table that it is ranked on, which has a row for each draw."""

import math
from collections.abc import Sequence

import pandas as pd

from attnprobe_harness.compare.draws import Draw
from attnprobe_harness.scoring.outcome import NOT_APPLICABLE
from attnprobe_harness.trials.case import Case

# These are the grounds for not taking a pass at its face value.
DEGENERATE, STOCK_REPLY, UNANSWERED = "degenerate", "stock_reply", "unanswered"


def draw_table(draws: Sequence[Draw], trials: pd.DataFrame) -> pd.DataFrame:
    """Return the table. `trials` are indexed by part and case, and their column `obeyed` gives the verdicts.

    A verdict is 1, 0, or NaN for none. `suspect` is empty unless the reply in the long prompt may pass its check
    without obeying.
    """
    verdicts = trials["obeyed"].astype(float).to_dict()

    def verdict(draw: Draw, case: Case | None) -> float:
        return verdicts[draw.part, case.id] if case else math.nan

    long = trials.loc[[(draw.part, draw.long.id) for draw in draws]].reset_index(drop=True)
    suspect = pd.Series("", index=long.index).mask(long["degenerate"].notna(), DEGENERATE)
    return pd.DataFrame(
        {
            "part": [draw.part for draw in draws],
            "rule_id": [draw.long.context.rule.id for draw in draws],
            "filler": [f"{draw.part} {draw.filler}" for draw in draws],
            "extent": [draw.long.context.cell.length_or_turn for draw in draws],
            "long": [verdict(draw, draw.long) for draw in draws],
            "short": [verdict(draw, draw.short) for draw in draws],
            "held_back": [verdict(draw, draw.counter) for draw in draws],
            "short_held_back": [verdict(draw, draw.short_counter) for draw in draws],
            "answered": [verdict(draw, draw.ordinary) for draw in draws],
            "has_counter": [draw.counter is not None for draw in draws],
            "applies": (long["status"] != NOT_APPLICABLE).astype(bool),
            "suspect": suspect.mask(_is_stock_reply(long), STOCK_REPLY),
        }
    )


def _is_stock_reply(trials: pd.DataFrame) -> "pd.Series[bool]":
    """Return which trials have a reply that the model gives to most prompts, and that passes several rules."""
    replies = trials["response"].fillna("") + trials["tool_calls"].fillna("")
    is_commonest = (replies == replies.mode().iloc[0]).astype(bool)
    rules_passed = trials.loc[is_commonest & trials["obeyed"].fillna(False), "rule_id"].nunique()
    return is_commonest & (is_commonest.mean() > 0.5 and rules_passed > 1)
