"""The sources of a trial's verdict: the rule's check, the model's self-report, a judge and a review's label.

This module switches a run from one scorer to another, measures how far they agree, and samples trials for review. That
sample is stratified: a stratum is the trials of one rule on which the automatic scorers gave the same set of verdicts.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, islice
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from attnprobe_harness.analysis.cells import is_blank
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.parsing.base import suggestion
from attnprobe_harness.scoring.outcome import NOT_APPLICABLE
from attnprobe_harness.stats.intervals import FloatArray
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.arms import ABSENT, ASSESSED, SIDE_QUESTION_ARMS

VERDICT_COLUMNS = {
    "check": "adhered",
    "self": "self_adhered",
    "judge": "judge_adhered",
    "label": "label_adhered",
}
AUTOMATIC_SCORERS = ("check", "self", "judge")
AUTOMATIC_COLUMNS = [VERDICT_COLUMNS[scorer] for scorer in AUTOMATIC_SCORERS]
DISPUTED_OVERSAMPLING = 3  # A review draws this many times as often from a stratum whose scorers disagree.


def scored_by(tables: RunTables, scorer: str) -> RunTables:
    """Return the same run with that scorer's verdicts in the column `adhered`."""
    _require_scorer(tables, scorer)
    if scorer == "check":
        return tables
    trials, suite = tables.trials, tables.meta.suite
    verdicts = trials[VERDICT_COLUMNS[scorer]]
    meta = replace(tables.meta, scorer=scorer)
    if scorer == "self" and suite.self_report_mode == "inline":
        trials = _as_inline_reports(trials)
        meta = replace(meta, role="user")
    else:
        # Saying nothing never counts as obeying, and the rest of a reply that was cut off may break the rule.
        is_cut_off = (trials["finish"] == "length").fillna(False) & (suite.score_first is None)
        verdicts = verdicts.mask((is_blank(trials) | is_cut_off) & verdicts.fillna(False))
    # The recall question has only its own check, whoever scores the rest.
    verdicts = verdicts.mask(trials["arm"].isin(SIDE_QUESTION_ARMS), trials["adhered"])
    verdicts = verdicts.mask(trials["status"] == NOT_APPLICABLE)
    return replace(tables, trials=trials.assign(adhered=verdicts), meta=meta)


def _require_scorer(tables: RunTables, scorer: str) -> None:
    """Raise InputError unless the run has verdicts from this scorer."""
    if scorer not in AUTOMATIC_SCORERS:
        raise InputError(f"There is no scorer {scorer!r}. {suggestion(scorer, AUTOMATIC_SCORERS)}")
    if scorer == "self" and not tables.meta.suite.self_report_mode:
        raise InputError(
            "This run has no self-reports. Add self_report: followup to the suite and run it again."
        )
    if scorer == "judge" and not tables.meta.judge:
        raise InputError("This run has no judge. Add one with `attnprobe score RUN --judge MODEL`.")


def _as_inline_reports(trials: pd.DataFrame) -> pd.DataFrame:
    """Return the trials with the inline self-report as their request, and the columns on their own replies blanked.

    An inline self-report answers another prompt, which a context's trials share and whose attention was not measured.
    """
    unknown: dict[str, Any] = dict.fromkeys(
        ["attention_mass", "attention_lift", "rule_visible", "position", "judge_leaked", "degenerate"], pd.NA
    )
    request_ids = trials["self_request_id"].fillna(trials["request_id"])
    return trials.assign(request_id=request_ids, recited=False, quoted=False, response="{}", **unknown)


@dataclass(frozen=True, slots=True)
class ScorerAgreement:
    """How often two scorers give the same verdict. The field names are keys of summary.json."""

    first: str  # This and `second` are scorers, such as "check" and "judge".
    second: str
    n: int  # Both have scored this many trials.
    agreement: float
    kappa: float | None  # Cohen's kappa is undefined where both scorers give one verdict throughout.
    # This share of the trials lies in a stratum with a label. It is 1 between automatic scorers.
    coverage: float


def scorer_agreements(tables: RunTables) -> list[ScorerAgreement]:
    """Return the agreement of each pair of scorers that have scored the same trials.

    A review oversamples disagreements, so each label is weighted by the inverse of its stratum's sampling rate.
    """
    scorers_with_verdicts = tables.trials[list(VERDICT_COLUMNS.values())].notna().any().sum()
    if scorers_with_verdicts < 2:
        return []
    trials = _reviewable_trials(tables)
    # The strata are those of the last draw. By today's verdicts, one could mix trials that had different chances.
    strata = trials["trial_id"].map(next_review_strata(tables) | tables.strata)
    sampling_rates = trials["label_adhered"].notna().groupby(strata).transform("mean")
    rubric_rule_ids = [rule.id for rule in tables.meta.suite.rules if rule.rubric]
    agreements = []
    for first, second in combinations(VERDICT_COLUMNS, 2):
        is_eligible = trials[VERDICT_COLUMNS[first]].notna()
        if (first, second) == ("check", "judge"):  # The check of a rule with a rubric is the judge itself.
            is_eligible &= ~trials["rule_id"].isin(rubric_rule_ids)
        rows = trials[is_eligible & trials[VERDICT_COLUMNS[second]].notna()]
        if rows.empty:
            continue
        weights = np.ones(len(rows))
        coverage = 1.0
        if second == "label":
            weights = 1 / sampling_rates[rows.index].to_numpy(float)
            coverage = float((sampling_rates[is_eligible] > 0).mean())
        agreement, kappa = _agreement_and_kappa(
            rows[VERDICT_COLUMNS[first]].to_numpy(bool), rows[VERDICT_COLUMNS[second]].to_numpy(bool), weights
        )
        agreements.append(
            ScorerAgreement(first, second, n=len(rows), agreement=agreement, kappa=kappa, coverage=coverage)
        )
    return agreements


def _agreement_and_kappa(
    first: NDArray[np.bool_], second: NDArray[np.bool_], weights: FloatArray
) -> tuple[float, float | None]:
    """Return the weighted share of equal verdicts, and Cohen's kappa if it is defined."""
    agreement = float(np.average(first == second, weights=weights))
    first_rate = float(np.average(first, weights=weights))
    second_rate = float(np.average(second, weights=weights))
    by_chance = first_rate * second_rate + (1 - first_rate) * (1 - second_rate)
    kappa = (agreement - by_chance) / (1 - by_chance) if by_chance < 1 - 1e-12 else None
    return agreement, kappa


def false_claims(tables: RunTables) -> pd.DataFrame:
    """Return the trials in which the model claims to have obeyed a rule that it broke. A label outranks the check."""
    trials = _reviewable_trials(tables)
    # Where a payload moves, the absent arm lacks the payload and still has the rule.
    had_the_rule = (trials["arm"] != ABSENT) | (tables.meta.suite.moves == "payload")
    broke_it = ~trials["label_adhered"].fillna(trials["adhered"])
    return trials[(had_the_rule & trials["self_adhered"] & broke_it).fillna(False)]


@dataclass(frozen=True, slots=True)
class _ReviewStratum:
    """The unlabelled trials of one rule that have the same automatic verdicts."""

    is_high_risk: bool
    is_disputed: bool  # If true, the automatic scorers disagree with each other.
    undrawn_rows: Iterator[int]  # It yields the index of each trial that is not yet in the sample.


def review_sample(tables: RunTables, size: int, seed: int) -> pd.DataFrame:
    """Return a stratified sample of up to `size` unlabelled trials, in random order."""
    trials = _reviewable_trials(tables).sample(frac=1, random_state=seed)
    trials = trials[trials["label_adhered"].isna()]
    high_risk_ids = {rule.id for rule in tables.meta.suite.rules if rule.risk == "high"}
    strata = [
        _ReviewStratum(
            is_high_risk=rows["rule_id"].iloc[0] in high_risk_ids,
            is_disputed=rows[AUTOMATIC_COLUMNS].iloc[0].dropna().nunique() > 1,
            undrawn_rows=iter(rows.index),
        )
        for _, rows in trials.groupby(trials["trial_id"].map(next_review_strata(tables)), sort=False)
    ]
    strata.sort(key=lambda stratum: (stratum.is_high_risk, stratum.is_disputed), reverse=True)
    drawn_rows = list(islice(_round_robin(strata), size))
    return trials.loc[drawn_rows].sample(frac=1, random_state=seed)


def _round_robin(strata: list[_ReviewStratum]) -> Iterator[int]:
    """Yield rows from each stratum in turn, taking more from those whose scorers disagree."""
    # The first round takes one from each, because a stratum with no label cannot be weighted.
    rows = [row for stratum in strata for row in islice(stratum.undrawn_rows, 1)]
    while rows:
        yield from rows
        rows = []
        for stratum in strata:
            rows += islice(stratum.undrawn_rows, DISPUTED_OVERSAMPLING if stratum.is_disputed else 1)


def next_review_strata(tables: RunTables) -> dict[str, str]:
    """Return each trial's stratum for the next review: its last stratum, split by rule and by automatic verdicts."""
    rows = tables.trials[["trial_id", "rule_id", *AUTOMATIC_COLUMNS]].itertuples(index=False)
    return {trial_id: digest(tables.strata.get(trial_id), *map(str, pattern)) for trial_id, *pattern in rows}


def _reviewable_trials(tables: RunTables) -> pd.DataFrame:
    """Return the scored trials that a review can label, with one for each set of identical greedy prompts."""
    trials = tables.trials
    trials = trials[trials["arm"].isin(ASSESSED) & (trials["status"] == "ok")]
    labelled_first = trials.sort_values("label_adhered", kind="stable")
    return labelled_first.drop_duplicates(["rule_id", "request_id"]).sort_index()
