"""How far the check, the self-report, the judge and a review's labels agree, and which trials to review."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, islice

import numpy as np
import pandas as pd

from attnprobe_harness.analysis.scorers import VERDICTS
from attnprobe_harness.hashing import digest
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.arms import ASSESSED
from attnprobe_harness.trials.arms.core import ABSENT

MACHINES = ["adhered", "self_adhered", "judge_adhered"]
TURNS = {True: 3, False: 1}  # of a stratum in a draw for review, by whether its scorers disagree


@dataclass(frozen=True, slots=True)
class Agreement:
    first: str
    second: str
    n: int
    agreement: float
    kappa: float | None  # Cohen's. None where both always say the same thing, and it is undefined
    coverage: float  # the share of trials that lie in a stratum with a label; 1 between machines


def agreements(tables: RunTables) -> list[Agreement]:
    """A review favours disagreements, so each label is weighted by the trials that it stands for."""
    if tables.trials[list(VERDICTS.values())].notna().any().sum() < 2:
        return []
    trials = _reviewable(tables)
    # As drawn: by today's verdicts, a stratum could mix trials that had different chances.
    strata = trials["trial_id"].map(next_strata(tables) | tables.strata)
    labelled = trials["label_adhered"].notna().groupby(strata).transform("mean")
    judged_rules = [rule.id for rule in tables.meta.suite.rules if rule.rubric]
    found = []
    for first, second in combinations(VERDICTS, 2):
        usable = trials[VERDICTS[first]].notna()
        if (first, second) == ("check", "judge"):
            usable &= ~trials["rule_id"].isin(judged_rules)  # there the two are one verdict
        rows = trials[usable & trials[VERDICTS[second]].notna()]
        if rows.empty:
            continue
        weights, coverage = np.ones(len(rows)), 1.0
        if second == "label":
            weights, coverage = 1 / labelled[rows.index].to_numpy(float), float((labelled[usable] > 0).mean())
        a, b = (rows[VERDICTS[name]].to_numpy(bool) for name in (first, second))
        same, share_a, share_b = (float(np.average(values, weights=weights)) for values in (a == b, a, b))
        chance = share_a * share_b + (1 - share_a) * (1 - share_b)
        kappa = (same - chance) / (1 - chance) if chance < 1 - 1e-12 else None
        found.append(Agreement(first, second, len(rows), same, kappa, coverage))
    return found


def false_claims(tables: RunTables) -> pd.DataFrame:
    """The model said that it followed a rule that it was given, and it did not. A label outranks the check."""
    trials = _reviewable(tables)
    given = (trials["arm"] != ABSENT) | (tables.meta.suite.moves == "payload")
    broke = ~trials["label_adhered"].fillna(trials["adhered"])
    return trials[(given & trials["self_adhered"] & broke).fillna(False)]


def review_sample(tables: RunTables, size: int, seed: int) -> pd.DataFrame:
    """Trials with no label yet, in random order. Strata take turns, and disagreements get more turns."""
    trials = _reviewable(tables).sample(frac=1, random_state=seed)
    trials = trials[trials["label_adhered"].isna()]
    risky = {rule.id for rule in tables.meta.suite.rules if rule.risk == "high"}
    strata = []
    for _, rows in trials.groupby(trials["trial_id"].map(next_strata(tables)), sort=False):
        disputed = rows[MACHINES].iloc[0].dropna().nunique() > 1
        strata.append((rows["rule_id"].iloc[0] in risky, disputed, iter(rows.index)))
    strata.sort(key=lambda stratum: stratum[:2], reverse=True)

    def in_turn() -> Iterator[int]:
        # One from every stratum first: a stratum with no label cannot be weighted.
        turn = [index for *_, rows in strata for index in islice(rows, 1)]
        while turn:
            yield from turn
            turn = [index for _, disputed, rows in strata for index in islice(rows, TURNS[disputed])]

    return trials.loc[list(islice(in_turn(), size))].sample(frac=1, random_state=seed)


def next_strata(tables: RunTables) -> dict[str, str]:
    """Splits the last draw's strata by rule and by the pattern of machine verdicts."""
    rows = tables.trials[["trial_id", "rule_id", *MACHINES]].itertuples(index=False)
    return {trial: digest(tables.strata.get(trial), *map(str, pattern)) for trial, *pattern in rows}


def _reviewable(tables: RunTables) -> pd.DataFrame:
    """Identical greedy prompts are one trial."""
    trials = tables.trials
    trials = trials[trials["arm"].isin(ASSESSED) & (trials["status"] == "ok")]
    labelled_first = trials.sort_values("label_adhered", kind="stable")
    return labelled_first.drop_duplicates(["rule_id", "request_id"]).sort_index()
