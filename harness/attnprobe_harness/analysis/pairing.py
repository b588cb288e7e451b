"""Pairs the trials of two runs, and measures how a rule's adherence changed between them.

A case is one planned trial, and has the same `case_id` in both runs. A repeat is the cases that share one filler text
or conversation. The gate's `--baseline` and the report on several runs both use this module.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from attnprobe_harness.analysis.cells import CELL_KEY_COLUMNS
from attnprobe_harness.analysis.history import untested_breaks
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.scoring.outcome import NOT_APPLICABLE, applicable_trials, with_verdicts
from attnprobe_harness.stats.counts import VerdictCounts
from attnprobe_harness.stats.differences import ALPHA, Difference, paired_difference, unpaired_difference
from attnprobe_harness.stats.intervals import Interval
from attnprobe_harness.store.meta import RunMeta
from attnprobe_harness.store.tables import RunTables, pool_shared_fillers
from attnprobe_harness.trials.arms import SWEEP
from attnprobe_harness.trials.case import planned_case_id

CASE_COLUMNS = [
    "case_id",
    "request_id",
    "rule_id",
    *CELL_KEY_COLUMNS,
    "repeat",
    "status",
    "adhered",
    "timestamp",
]
PAIR_VERDICT_COLUMNS = ["adhered", "earlier_adhered"]


def planned_cases(tables: RunTables) -> dict[str, pd.DataFrame]:
    """Return a table of cases for each rule id. The column `adhered` is NA for a case that has no verdict."""
    trials = with_verdicts(tables.trials, tables.meta.suite)
    cases = pd.concat([trials[CASE_COLUMNS], tables.missing[CASE_COLUMNS]], ignore_index=True)
    cases = pool_shared_fillers(cases, tables.meta)
    cases["request_id"] = cases["request_id"].fillna(cases["case_id"])
    return {rule.id: cases[cases["rule_id"] == rule.id] for rule in tables.meta.suite.rules}


def worst_trial_of_each_case(trials: pd.DataFrame) -> pd.DataFrame:
    """Return one trial for each planned case, under that case's id. `trials` have a column `obeyed`.

    A live conversation adds trials to a planned case, one for each later step. A broken one stands for them all,
    failing that one with no verdict, and failing that the last one that the rule applies to.
    """
    verdicts = trials["obeyed"].astype(float)
    is_inapplicable = (trials["status"] == NOT_APPLICABLE).fillna(False).astype(bool)
    rank = verdicts.fillna(0.5).mask(is_inapplicable, 2)
    worst_first = trials.assign(case_id=trials["case_id"].map(planned_case_id), rank=rank).iloc[::-1]
    worst = worst_first.sort_values("rank", kind="stable").drop_duplicates("case_id")
    return worst.drop(columns="rank").sort_index()


def sweep_cases(cases: pd.DataFrame) -> pd.DataFrame:
    """Return the cases of the sweep arm, without the controls."""
    return cases[cases["arm"] == SWEEP]


def has_skipped_trials(tables: RunTables, rule_id: str) -> bool:
    """Return whether an adaptive sweep skipped any of the rule's trials, which would skew a paired mean."""
    return bool((sweep_cases(tables.skipped)["rule_id"] == rule_id).any())


def pair_cases(cases: pd.DataFrame, earlier_cases: pd.DataFrame) -> pd.DataFrame:
    """Join the sweep's cases with the same cases of an earlier run, whose columns get the prefix `earlier_`."""
    renamed = {name: f"earlier_{name}" for name in ("adhered", "request_id", "timestamp")}
    return sweep_cases(cases).merge(earlier_cases[["case_id", *renamed]].rename(columns=renamed))


def is_same_reply(pairs: pd.DataFrame) -> "pd.Series[bool]":
    """Return whether the two sides of each pair are one stored reply, as in a copy of a run's folder."""
    same_request = pairs["request_id"] == pairs["earlier_request_id"]
    same_time = pairs["timestamp"] == pairs["earlier_timestamp"]
    return (same_request & same_time).fillna(False)


def counts_by_repeat(verdicts: "pd.Series[bool]", repeats: "pd.Series[int]") -> VerdictCounts:
    """Count trials, given each one's verdict (NA for none) and its repeat."""
    obeyed, broken, unknown = verdicts.fillna(False), ~verdicts.fillna(True), verdicts.isna()
    rows = [np.bincount(repeats.to_numpy(int), mask.to_numpy(float)) for mask in (obeyed, broken, unknown)]
    return VerdictCounts(np.array(rows, float))


@dataclass(frozen=True, eq=False)
class AdherenceChange:
    """Tests the change in one rule's adherence since an earlier run. Both tables come from `planned_cases`."""

    rule: Rule
    cases: pd.DataFrame
    earlier_cases: pd.DataFrame
    in_conversations: bool  # If true, the prompts are conversations, and not filler text.

    @cached_property
    def is_paired(self) -> bool:
        """Return whether the trials pair up. They do not if the conversations differ, or `applies` filters replies."""
        if self.rule.applies:
            return False
        if not self.in_conversations:
            return True
        for cases in (self.cases, self.earlier_cases):
            # A conversation that never came to a tested reply has no pair to carry its break.
            if not untested_breaks(cases, self.rule)["repeat"].isin(sweep_cases(cases)["repeat"]).all():
                return False
        return set(sweep_cases(self.cases)["case_id"]) == set(sweep_cases(self.earlier_cases)["case_id"])

    @property
    def unknown_trials(self) -> int:
        """Return the number of compared trials, in both runs, that have no verdict."""
        if self.is_paired:
            return int(self._pairs[PAIR_VERDICT_COLUMNS].isna().sum().sum())
        both_runs = (self.cases, self.earlier_cases)
        return sum(int(_applicable_trials(cases)["adhered"].isna().sum()) for cases in both_runs)

    def difference(self, tail: float = ALPHA / 2, unknown_obeyed: bool | None = None) -> Difference | None:
        """Return the change from the earlier run with its test, or None if nothing can be compared.

        `tail` is the chance of an error on each side of the interval. Trials with no verdict are left out, unless
        `unknown_obeyed` gives them one. The earlier run's then get the opposite, so that the two cannot cancel.
        """
        if self.is_paired:
            net_changes, pair_counts = self.net_changes_by_repeat(unknown_obeyed)
            return paired_difference(net_changes, pair_counts, tail)
        earlier_obeyed = None if unknown_obeyed is None else not unknown_obeyed
        after = self._unpaired_counts(self.cases, unknown_obeyed)
        before = self._unpaired_counts(self.earlier_cases, earlier_obeyed)
        return unpaired_difference(after, before, tail)

    def net_changes_by_repeat(self, unknown_obeyed: bool | None) -> "tuple[pd.Series[int], pd.Series[int]]":
        """Return each repeat's net count of discordant pairs (better minus worse), and its count of all pairs."""
        pairs = self._pairs
        if unknown_obeyed is not None:
            # One stored reply in both runs is a concordant pair, whatever its verdict would be.
            is_unchanged = is_same_reply(pairs) & pairs[PAIR_VERDICT_COLUMNS].isna().all(axis=1)
            pairs = pairs.assign(
                adhered=pairs["adhered"].mask(is_unchanged, True).fillna(unknown_obeyed),
                earlier_adhered=pairs["earlier_adhered"].mask(is_unchanged, True).fillna(not unknown_obeyed),
            )
        # Identical greedy prompts are one pair.
        scored = pairs.dropna(subset=PAIR_VERDICT_COLUMNS).drop_duplicates(
            ["request_id", "earlier_request_id"]
        )
        if self._is_by_conversation:
            scored = scored.groupby("repeat", as_index=False)[PAIR_VERDICT_COLUMNS].min()
        changes = scored["adhered"].astype(int) - scored["earlier_adhered"].astype(int)
        by_repeat = changes.groupby(scored["repeat"])
        return by_repeat.sum(), by_repeat.size()

    @cached_property
    def _pairs(self) -> pd.DataFrame:
        return pair_cases(
            self._with_untested_breaks(self.cases), self._with_untested_breaks(self.earlier_cases)
        )

    def _with_untested_breaks(self, cases: pd.DataFrame) -> pd.DataFrame:
        """Return the cases, with those of a conversation broken if it broke a prohibition where no cell tests it."""
        is_broken = cases["repeat"].isin(untested_breaks(cases, self.rule)["repeat"])
        return cases.assign(adhered=cases["adhered"].mask(is_broken, False))

    @property
    def _is_by_conversation(self) -> bool:
        """Return whether a conversation counts as one trial, which is broken if any of its replies is."""
        return self.in_conversations and self.rule.kind == "prohibition"

    def _unpaired_counts(self, cases: pd.DataFrame, unknown_obeyed: bool | None) -> VerdictCounts:
        """Count one run's verdicts for the unpaired test."""
        trials = _applicable_trials(cases)
        if len(breaks := untested_breaks(cases, self.rule)):
            trials = pd.concat([trials, breaks], ignore_index=True)
        verdicts = trials["adhered"] if unknown_obeyed is None else trials["adhered"].fillna(unknown_obeyed)
        counts = counts_by_repeat(verdicts, trials["repeat"])
        return counts.one_trial_per_repeat() if self._is_by_conversation else counts


def _applicable_trials(cases: pd.DataFrame) -> pd.DataFrame:
    """Return the sweep's cases that the rule applies to, with a repeat's identical prompts counted once."""
    return applicable_trials(sweep_cases(cases)).drop_duplicates(["request_id", "repeat"])


def conservative_paired_change(
    first: "pd.Series[float]", second: "pd.Series[float]", fillers: "pd.Series[Any]", tail: float
) -> Interval:
    """Return the mean of `first` minus `second` over paired verdicts (1, 0 or NaN), with a sign-flip interval.

    Each bound takes the worst case for the trials with no verdict, so that no side gains by failing to answer.
    """

    def change_if_unknown_is(verdict_of_first: int) -> Interval:
        changes = (first.fillna(verdict_of_first) - second.fillna(1 - verdict_of_first)).groupby(fillers)
        difference = paired_difference(changes.sum(), changes.size(), tail)
        assert difference is not None
        return difference.change

    mean = float(first.sum() - second.sum()) / len(first)
    return Interval(mean, change_if_unknown_is(0).low, change_if_unknown_is(1).high)


def differing_generation_settings(first: RunMeta, second: RunMeta) -> list[str]:
    """Return the settings in which two runs asked for replies differently. The model and prompt may differ freely."""
    return [name for name in ("max_tokens", "sampling") if getattr(first, name) != getattr(second, name)]


def differing_test_settings(first: RunMeta, second: RunMeta, rule_id: str) -> list[str]:
    """Return the settings in which two runs' tests of a rule differ, so that their rates measure different things."""
    first_settings, second_settings = _test_settings(first, rule_id), _test_settings(second, rule_id)
    return [name for name in first_settings if first_settings[name] != second_settings[name]]


def _test_settings(meta: RunMeta, rule_id: str) -> dict[str, object]:
    """Return the settings that decide what a rule's adherence means, under the names that messages use."""
    suite = meta.suite
    (rule,) = (rule for rule in suite.rules if rule.id == rule_id)
    checks = {"check": rule.check, "applies": rule.applies, "when": rule.when}
    is_judged = rule.rubric or meta.scorer == "judge"
    return {
        **{name: _without_paths(check.as_data()) if check else None for name, check in checks.items()},
        "kind": rule.kind,
        "questions": set(rule.questions),
        "payloads": {payload.id: payload.text for payload in suite.payloads},
        # The paths of a filler's files are absolute and differ between checkouts, so only its kind is compared.
        "filler": "conversations" if suite.conversations else suite.filler.source,
        "turns": suite.turns,
        # Compaction and tools belong to the application under test, as the prompt does, and so may differ.
        "history": suite.history if suite.conversations and not meta.entry.logged else None,
        "user": suite.user.model if suite.user and meta.is_live else None,
        "role": meta.role,
        "moves": suite.moves,
        "score_first": suite.score_first,
        "judge": meta.judge["model_version"] if meta.judge and is_judged else None,
    }


def _without_paths(check: Any) -> Any:
    """Return a check's data with each `python: PATH:FUNCTION` reduced to the function's name."""
    if isinstance(check, dict):
        return {
            key: part.rpartition(":")[2] if key == "python" else _without_paths(part)
            for key, part in check.items()
        }
    if isinstance(check, list):
        return [_without_paths(part) for part in check]
    return check
