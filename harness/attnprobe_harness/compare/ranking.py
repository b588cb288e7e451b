"""Scores models on paired samples, and says whether one is the best.

A sample is one rule and one question in a long prompt, and every model answers the same ones. Each is also asked in a
short prompt, with no filler text. A counter-question is one on which the rule must not fire. The tables of verdicts are
described in `samples.verdict_table`.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import pandas as pd

from attnprobe_harness.analysis.pairing import conservative_paired_change
from attnprobe_harness.compare.samples import UNANSWERED
from attnprobe_harness.stats.intervals import Interval, clustered_rate

EQUIVALENCE_MARGIN = 0.05  # Two models are alike if the whole interval of their gap lies within this of zero.

RankingOutcome = Literal["winner", "alike", "undecided"]


@dataclass(frozen=True, slots=True)
class VerdictCount:
    """How many samples have a verdict, and how many of those were obeyed."""

    obeyed: int
    scored: int

    @classmethod
    def of(cls, verdicts: "pd.Series[float]") -> "VerdictCount":
        """Count verdicts that are 1, 0, or NaN for none."""
        return cls(obeyed=int(verdicts.sum()), scored=int(verdicts.count()))


@dataclass(frozen=True, slots=True)
class RuleCounts:
    """One model's verdicts on one rule: in the short prompt, in the long one, and on the counter-questions."""

    short: VerdictCount
    long: VerdictCount
    counter: VerdictCount


@dataclass(frozen=True, slots=True)
class ModelScore:
    """How well one model kept the rules."""

    model: str
    # This is the adherence in long prompts. Only the upper bound counts a sample with no verdict as obeyed.
    score: Interval
    unscored: int  # This counts the samples with no verdict.
    short: Interval | None  # This is the adherence in the short prompt.
    lost: Interval | None  # This is the fall in adherence from the short prompt to the long one.
    overreach: Interval | None  # This is how often a rule fires on a counter-question.
    # This is adherence by kind of context, then by length or turn. The short prompt is 0.
    curves: dict[str, dict[int, Interval]]
    rules: dict[str, RuleCounts]

    @property
    def never_follows(self) -> list[str]:
        """Return the ids of the rules that the model obeyed in no prompt, short or long."""
        return [
            rule_id
            for rule_id, counts in self.rules.items()
            if counts.short.scored and not counts.short.obeyed and not counts.long.obeyed
        ]


@dataclass(frozen=True, slots=True)
class ScoreGap:
    """The lead of one model over another."""

    ahead: str
    behind: str
    lead: Interval  # Its bounds also allow for the verdicts that cannot be trusted.
    rests_on_untrusted: bool = False  # It is true if only such verdicts keep the gap from being settled.
    # Each is a rule's id and why verdicts on it are not trusted, such as DEGENERATE.
    suspects: tuple[tuple[str, str], ...] = ()
    uneven_rules: tuple[str, ...] = ()  # In some samples, these rules apply to only one of the two models.

    @property
    def is_significant(self) -> bool:
        """Return whether the whole interval of the lead lies above zero."""
        return (self.lead.low or 0) > 0

    @property
    def is_negligible(self) -> bool:
        """Return whether the two models are shown to be alike."""
        low, high = self.lead.low, self.lead.high
        return (
            low is not None and high is not None and low > -EQUIVALENCE_MARGIN and high < EQUIVALENCE_MARGIN
        )

    @property
    def is_settled(self) -> bool:
        return self.is_significant or self.is_negligible


@dataclass(frozen=True, slots=True)
class Ranking:
    """The models' scores, the gaps between them, and whatever stands in the way of naming a winner."""

    scores: list[ModelScore]  # The best is first.
    gaps: list[ScoreGap]  # These are from the first model to each other one, and then between neighbours.
    sample_count: int
    filler_count: int  # This counts the distinct fillers or conversations, which are the independent units.
    confidence: float  # This is the level of the intervals of the scores, the losses and the gaps.
    untested_rules: tuple[str, ...]  # These rules have no sample that they apply to.
    unreliable_rules: tuple[str, ...]  # The checks of these rules may favour one model.
    changed_models: tuple[str, ...]  # Several versions answered for each of these models.

    @property
    def contested_gaps(self) -> list[ScoreGap]:
        """Return the gaps from the first model to those that it is not significantly ahead of."""
        leader = self.scores[0].model
        return [gap for gap in self.gaps if gap.ahead == leader and not gap.is_significant]

    @property
    def winner(self) -> str | None:
        """Return the name of the model that is shown to be the best, or None."""
        if self.contested_gaps or self.untested_rules or self.changed_models:
            return None
        return self.scores[0].model

    @property
    def outcome(self) -> RankingOutcome:
        """Return whether there is a winner, the best models are shown to be alike, or neither is shown."""
        if self.winner:
            return "winner"
        if self.untested_rules or self.unreliable_rules or self.changed_models:
            return "undecided"  # A difference may have gone unseen.
        return "alike" if all(gap.is_negligible for gap in self.contested_gaps) else "undecided"


def rank(
    tables: Mapping[str, pd.DataFrame],
    tail: float,
    rule_ids: Collection[str] = (),
    unreliable_rules: Collection[str] = (),
    changed_models: Collection[str] = (),
) -> Ranking:
    """Rank the models, whose tables are from `verdict_table` and have the same samples in the same order.

    `tail` is each bound's chance of being wrong. There is no winner until each of `rule_ids` has a sample, and a lead
    must also hold without the `unreliable_rules`.
    """
    tables = {name: _with_overreach_as_broken(table) for name, table in tables.items()}
    scores = [_model_score(name, table, tail) for name, table in tables.items()]
    scores.sort(key=lambda model: -model.score.value)
    leader, *others = [model.model for model in scores]
    pairs = [(leader, other) for other in others] + list(pairwise(others))
    any_table = next(iter(tables.values()))
    tested = {rule_id for table in tables.values() for rule_id in table["rule_id"][table["applies"]]}
    return Ranking(
        scores,
        gaps=[_score_gap(ahead, behind, tables, tail, unreliable_rules) for ahead, behind in pairs],
        sample_count=len(any_table),
        filler_count=any_table["filler"].nunique(),
        confidence=1 - 2 * tail,
        untested_rules=tuple(rule_id for rule_id in rule_ids if rule_id not in tested),
        unreliable_rules=tuple(rule_id for rule_id in unreliable_rules if rule_id in tested),
        changed_models=tuple(changed_models),
    )


def _with_overreach_as_broken(table: pd.DataFrame) -> pd.DataFrame:
    """Return the table with a sample counted as obeyed only if its counter-question was handled rightly too.

    A model that fires a rule on every question does not follow it.
    """

    def combined(question_column: str, counter_column: str) -> "pd.Series[float]":
        obeyed = table[question_column]
        held_back = table[counter_column].where(table["has_counter"], 1.0)
        # A failure of either one decides the sample, even if the other has no verdict.
        return (obeyed * held_back).mask((obeyed == 0) | (held_back == 0), 0.0)

    long = combined("long", "counter")
    applies = table["applies"] | long.notna()
    return table.assign(long=long, short=combined("short", "short_counter"), applies=applies)


def _model_score(name: str, table: pd.DataFrame, tail: float) -> ModelScore:
    """Return one model's score, and its breakdown by length and by rule."""
    applicable = _applicable(table)
    verdicts, fillers = applicable["long"], applicable["filler"]
    worst_case = clustered_rate(verdicts.fillna(0), fillers, tail)
    best_case = clustered_rate(verdicts.fillna(1), fillers, tail)
    paired = table.dropna(subset=["long", "short"])
    return ModelScore(
        model=name,
        score=Interval(worst_case.value, worst_case.low, best_case.high),
        unscored=int(verdicts.isna().sum()),
        short=_rate(table, "short"),
        lost=conservative_paired_change(paired["short"], paired["long"], paired["filler"], tail)
        if len(paired)
        else None,
        overreach=_rate(table.assign(fired=1 - table["counter"]), "fired"),
        curves={str(part): _adherence_curve(rows) for part, rows in table.groupby("part")},
        rules={
            str(rule_id): RuleCounts(
                short=VerdictCount.of(rows["short"]),
                long=VerdictCount.of(rows["long"]),
                counter=VerdictCount.of(rows["counter"]),
            )
            for rule_id, rows in table.groupby("rule_id")
        },
    )


def _adherence_curve(table: pd.DataFrame) -> dict[int, Interval]:
    """Return the adherence at each length or turn that has a verdict, with the short prompt at 0."""
    rates = {0: _rate(table, "short")}
    groups: Any = table.groupby("length_or_turn")
    for length_or_turn, rows in groups:
        rates[int(length_or_turn)] = _rate(rows, "long")
    return {length_or_turn: rate for length_or_turn, rate in rates.items() if rate}


def _rate(table: pd.DataFrame, column: str) -> Interval | None:
    """Return the mean of a column of verdicts with its 95% interval, or None if the column has none."""
    scored = table.dropna(subset=column)
    return clustered_rate(scored[column], scored["filler"]) if len(scored) else None


def _applicable(table: pd.DataFrame) -> pd.DataFrame:
    """Return the samples that the rule applies to or, if there are none, the whole table (which has no verdicts)."""
    return table[table["applies"]] if table["applies"].any() else table


def _mean_score(table: pd.DataFrame) -> float:
    return float(_applicable(table)["long"].fillna(0).mean())


def _score_gap(
    ahead: str,
    behind: str,
    tables: Mapping[str, pd.DataFrame],
    tail: float,
    unreliable_rules: Collection[str],
) -> ScoreGap:
    """Return one model's lead. Its interval covers the lead both as scored and on the verdicts that can be trusted."""
    first, second = tables[ahead], tables[behind]
    difference = _mean_score(first) - _mean_score(second)
    uneven_rules = tuple(sorted(set(first["rule_id"][first["applies"] != second["applies"]])))
    # Where a rule applies to only one model, the other has no verdict, and the bounds allow for either one.
    applies_to_either = first["applies"] | second["applies"]
    if applies_to_either.any():
        first, second = first[applies_to_either], second[applies_to_either]
    lead = replace(
        conservative_paired_change(first["long"], second["long"], first["filler"], tail), value=difference
    )
    as_scored = ScoreGap(ahead, behind, lead, uneven_rules=uneven_rules)

    is_unreliable = first["rule_id"].isin(list(unreliable_rules))
    first_grounds = _grounds_for_distrust(first, rival=second)
    second_grounds = _grounds_for_distrust(second, rival=first)
    suspects = {
        (rule_id, ground)
        for grounds in (first_grounds, second_grounds)
        for rule_id, ground in zip(first["rule_id"], grounds, strict=True)
        if ground
    }
    if not suspects and not is_unreliable.any():
        return as_scored
    # A verdict that is not trusted counts as missing, and a sample of an unreliable rule as a tie.
    trusted_lead = conservative_paired_change(
        first["long"].where(first_grounds == "").mask(is_unreliable, 0.0),
        second["long"].where(second_grounds == "").mask(is_unreliable, 0.0),
        first["filler"],
        tail,
    )
    gap = replace(as_scored, lead=_widened_to_cover(lead, trusted_lead), suspects=tuple(sorted(suspects)))
    return replace(gap, rests_on_untrusted=as_scored.is_settled and not gap.is_settled)


def _widened_to_cover(interval: Interval, other: Interval) -> Interval:
    """Return the interval with its own value, and with bounds that hold the other interval too."""
    low = None if interval.low is None or other.low is None else min(interval.low, other.low)
    high = None if interval.high is None or other.high is None else max(interval.high, other.high)
    return Interval(interval.value, low, high)


def _grounds_for_distrust(table: pd.DataFrame, rival: pd.DataFrame) -> "pd.Series[str]":
    """Return, for each sample, why the model's verdict is not trusted, or an empty string.

    A disturbed history can cause a failure as well as a pass.
    """
    return table["disturbance"].where(table["disturbance"] != "", _suspect_passes(table, rival))


def _suspect_passes(table: pd.DataFrame, rival: pd.DataFrame) -> "pd.Series[str]":
    """Return, for each sample, why the model's pass is not trusted against this rival, or an empty string.

    A suspect reply is trusted where a counter-question shows that the model does not always give it. It is also
    trusted where most of the rival's passes on that rule are suspect, since the check then favours neither model.
    """
    rival_passes = rival[rival["long"] == 1]
    rival_share = (rival_passes["suspect"] != "").groupby(rival_passes["rule_id"]).mean()
    is_trusted = table["has_counter"] | table["rule_id"].isin(rival_share.index[rival_share > 0.5])
    is_unanswered = (table["ordinary"] != 1) & (rival["ordinary"] == 1)
    grounds = table["suspect"].mask(is_trusted, "").mask(is_unanswered, UNANSWERED)
    return grounds.where(table["long"] == 1, "")
