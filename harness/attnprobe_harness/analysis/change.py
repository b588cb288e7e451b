"""How one rule's adherence changed between two runs. The gate and the comparison of runs both read this."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from attnprobe_harness.analysis.pairing import pairs, swept
from attnprobe_harness.config.suite import Rule
from attnprobe_harness.scoring.outcome import applicable_trials
from attnprobe_harness.stats.counts import Counts
from attnprobe_harness.stats.differences import ALPHA, Difference, difference
from attnprobe_harness.stats.unpaired import unpaired_difference


@dataclass(frozen=True, eq=False)
class Change:
    rule: Rule
    cases: pd.DataFrame  # the rule's, as `pairing.planned` gives them
    earlier: pd.DataFrame
    in_conversations: bool

    @cached_property
    def is_paired(self) -> bool:
        """Pairs would leave out the conversations, or the occasions, that only one of the runs has."""
        if self.rule.applies:
            return False
        own, earlier = (set(swept(cases)["case_id"]) for cases in (self.cases, self.earlier))
        return own == earlier or not self.in_conversations

    @property
    def unknown(self) -> int:
        """The trials with no verdict that the change rests on."""
        if self.is_paired:
            return int(self._pairs[["adhered", "earlier"]].isna().sum().sum())
        return sum(int(_occasions(cases)["adhered"].isna().sum()) for cases in (self.cases, self.earlier))

    def difference(self, tail: float = ALPHA / 2, unknown_obeyed: bool | None = None) -> Difference | None:
        """`unknown_obeyed` is the verdict for trials that have none. By default they are left out.

        Those of the earlier run go the other way, or the two sides could cancel.
        """
        if self.is_paired:
            return difference(*self.by_repeat(unknown_obeyed), tail)
        earlier_obeyed = None if unknown_obeyed is None else not unknown_obeyed
        after, before = self._counts(self.cases, unknown_obeyed), self._counts(self.earlier, earlier_obeyed)
        return unpaired_difference(after, before, tail)

    def by_repeat(self, unknown_obeyed: bool | None) -> "tuple[pd.Series[int], pd.Series[int]]":
        """Return each repeat's net count of pairs that improved, and its count of pairs."""
        paired, verdicts = self._pairs, ["adhered", "earlier"]
        if unknown_obeyed is not None:
            # One stored reply in both runs has changed in nothing, whatever its verdict would be.
            unchanged = is_same_reply(paired) & paired[verdicts].isna().all(axis=1)
            paired = paired.assign(**{name: paired[name].mask(unchanged, True) for name in verdicts})
            paired = paired.fillna({"adhered": unknown_obeyed, "earlier": not unknown_obeyed})
        # Identical greedy prompts are one pair.
        scored = paired.dropna(subset=verdicts).drop_duplicates(["request_id", "earlier_request"])
        if self._is_by_conversation:
            scored = scored.groupby("repeat", as_index=False)[verdicts].min()
        changes = (scored["adhered"].astype(int) - scored["earlier"].astype(int)).groupby(scored["repeat"])
        return changes.sum(), changes.size()

    @cached_property
    def _pairs(self) -> pd.DataFrame:
        return pairs(self.cases, self.earlier)

    @property
    def _is_by_conversation(self) -> bool:
        return self.in_conversations and self.rule.kind == "prohibition"

    def _counts(self, cases: pd.DataFrame, unknown_obeyed: bool | None) -> Counts:
        trials = _occasions(cases)
        verdicts = trials["adhered"] if unknown_obeyed is None else trials["adhered"].fillna(unknown_obeyed)
        counts = counts_by_repeat(verdicts, trials["repeat"])
        return counts.by_repeat() if self._is_by_conversation else counts


def counts_by_repeat(verdicts: "pd.Series[bool]", repeats: "pd.Series[int]") -> Counts:
    kinds = verdicts.fillna(False), ~verdicts.fillna(True), verdicts.isna()
    return Counts(
        np.array([np.bincount(repeats.to_numpy(int), kind.to_numpy(float)) for kind in kinds], float)
    )


def is_same_reply(paired: pd.DataFrame) -> "pd.Series[bool]":
    same = (paired["request_id"] == paired["earlier_request"]) & (
        paired["timestamp"] == paired["earlier_timestamp"]
    )
    return same.fillna(False)


def _occasions(cases: pd.DataFrame) -> pd.DataFrame:
    return applicable_trials(swept(cases)).drop_duplicates(["request_id", "repeat"])
