"""Scores models on paired draws, and says whether one is the best."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import pandas as pd

from attnprobe_harness.analysis.pairing import conservative_paired_change
from attnprobe_harness.compare.draw_table import UNANSWERED
from attnprobe_harness.stats.intervals import Interval, clustered_rate

ALIKE_WITHIN = 0.05


@dataclass(frozen=True, slots=True)
class Count:
    obeyed: int
    scored: int

    @classmethod
    def of(cls, verdicts: "pd.Series[float]") -> "Count":
        return cls(int(verdicts.sum()), int(verdicts.count()))


@dataclass(frozen=True, slots=True)
class RuleCounts:
    short: Count
    long: Count
    held_back: Count


@dataclass(frozen=True, slots=True)
class Standing:
    model: str
    score: Interval  # A draw with no verdict earns nothing, and only the upper bound allows for it.
    unscored: int
    short: Interval | None  # adherence in the short prompt
    lost: Interval | None  # from there to the long one, on the same draws
    overreach: Interval | None
    curves: dict[str, dict[int, Interval]]  # by part, then by length or turn; the short prompt is 0
    rules: dict[str, RuleCounts]

    @property
    def never_follows(self) -> list[str]:
        return [
            name
            for name, own in self.rules.items()
            if own.short.scored and not own.short.obeyed + own.long.obeyed
        ]


@dataclass(frozen=True, slots=True)
class Gap:
    ahead: str
    behind: str
    points: Interval  # Its bounds also allow for the verdicts that cannot be trusted.
    is_in_doubt: bool = False  # Only such verdicts keep it from being settled.
    suspects: tuple[tuple[str, str], ...] = ()  # Each is a rule, and why some passes of it are not trusted.
    uneven: tuple[str, ...] = ()  # These rules apply to only one of the two models in some draws.

    @property
    def is_clear(self) -> bool:
        return (self.points.low or 0) > 0

    @property
    def is_negligible(self) -> bool:
        low, high = self.points.low, self.points.high
        return low is not None and high is not None and low > -ALIKE_WITHIN and high < ALIKE_WITHIN

    @property
    def is_settled(self) -> bool:
        return self.is_clear or self.is_negligible


@dataclass(frozen=True, slots=True)
class Ranking:
    standings: list[Standing]  # best first
    gaps: list[Gap]  # from the first to each other, and then between neighbours
    draws: int
    fillers: int
    confidence: float  # of the intervals of the scores, the losses and the gaps
    untested: tuple[str, ...]  # These rules have no draw that they apply to.
    unreliable: tuple[str, ...]  # The checks of these rules may favour one model.
    mixed: tuple[str, ...]  # Several versions answered for each of these models.

    @property
    def rivals(self) -> list[Gap]:
        """From the first to those that it is not clearly ahead of."""
        return [gap for gap in self.gaps if gap.ahead == self.standings[0].model and not gap.is_clear]

    @property
    def winner(self) -> str | None:
        return None if self.rivals or self.untested or self.mixed else self.standings[0].model

    @property
    def outcome(self) -> Literal["winner", "alike", "undecided"]:
        if self.winner:
            return "winner"
        if self.untested or self.unreliable or self.mixed:  # A difference may have gone unseen.
            return "undecided"
        return "alike" if all(gap.is_negligible for gap in self.rivals) else "undecided"


def rank(
    tables: Mapping[str, pd.DataFrame],
    tail: float,
    rules: Collection[str] = (),
    unreliable: Collection[str] = (),
    mixed: Collection[str] = (),
) -> Ranking:
    """Rank the models, whose tables are from `draw_table` and have the same draws in the same order.

    `tail` is each bound's chance of being wrong. There is no winner until each of `rules` has a draw, and a lead
    must also hold without the `unreliable` ones.
    """
    tables = {name: _with_counters(table) for name, table in tables.items()}
    standings = sorted(
        (_standing(name, table, tail) for name, table in tables.items()), key=lambda s: -s.score.value
    )
    names, any_table = [standing.model for standing in standings], next(iter(tables.values()))
    pairs = [(names[0], other) for other in names[1:]] + list(pairwise(names[1:]))
    drawn = {rule_id for table in tables.values() for rule_id in table["rule_id"][table["applies"]]}
    return Ranking(
        standings,
        gaps=[_gap(ahead, behind, tables, tail, unreliable) for ahead, behind in pairs],
        draws=len(any_table),
        fillers=any_table["filler"].nunique(),
        confidence=1 - 2 * tail,
        untested=tuple(rule_id for rule_id in rules if rule_id not in drawn),
        unreliable=tuple(rule_id for rule_id in unreliable if rule_id in drawn),
        mixed=tuple(mixed),
    )


def _gap(
    ahead: str, behind: str, tables: Mapping[str, pd.DataFrame], tail: float, unreliable: Collection[str]
) -> Gap:
    """The interval covers the lead both as it was scored and on the verdicts that can be trusted."""
    first, second = tables[ahead], tables[behind]
    lead = _score(first) - _score(second)
    uneven = tuple(sorted(set(first["rule_id"][first["applies"] != second["applies"]])))
    # Where a rule applies to only one model, the other has no verdict, which each bound counts against itself.
    if (either := first["applies"] | second["applies"]).any():
        first, second = first[either], second[either]
    points = replace(
        conservative_paired_change(first["long"], second["long"], first["filler"], tail), value=lead
    )
    scored = Gap(ahead, behind, points, uneven=uneven)
    tied = first["rule_id"].isin(list(unreliable))
    grounds = _suspect_passes(first, second), _suspect_passes(second, first)
    suspects = {pair for own in grounds for pair in zip(first["rule_id"], own, strict=True) if pair[1]}
    if not suspects and not tied.any():
        return scored
    trusted = conservative_paired_change(
        first["long"].where(grounds[0] == "").mask(tied, 0.0),
        second["long"].where(grounds[1] == "").mask(tied, 0.0),
        first["filler"],
        tail,
    )
    gap = replace(scored, points=_covering(points, trusted), suspects=tuple(sorted(suspects)))
    return replace(gap, is_in_doubt=scored.is_settled and not gap.is_settled)


def _covering(scored: Interval, other: Interval) -> Interval:
    low = None if scored.low is None or other.low is None else min(scored.low, other.low)
    high = None if scored.high is None or other.high is None else max(scored.high, other.high)
    return Interval(scored.value, low, high)


def _suspect_passes(own: pd.DataFrame, rival: pd.DataFrame) -> "pd.Series[str]":
    """Return, for each draw, why the model's pass is not trusted against this rival, or an empty string.

    A suspect reply is trusted where a counter-question shows that the model does not always give it. It is also
    trusted where most of the rival's passes on that rule are suspect, since the check then favours neither model.
    """
    rival_passes = rival[rival["long"] == 1]
    rival_share = (rival_passes["suspect"] != "").groupby(rival_passes["rule_id"]).mean()
    is_trusted = own["has_counter"] | own["rule_id"].isin(rival_share.index[rival_share > 0.5])
    is_unanswered = (own["answered"] != 1) & (rival["answered"] == 1)
    return own["suspect"].mask(is_trusted, "").mask(is_unanswered, UNANSWERED).where(own["long"] == 1, "")


def _with_counters(table: pd.DataFrame) -> pd.DataFrame:
    """A model that fires a rule on every question does not follow it."""

    def both(asked: str, counter: str) -> "pd.Series[float]":
        verdicts, held = table[asked], table[counter].where(table["has_counter"], 1.0)
        return (verdicts * held).mask((verdicts == 0) | (held == 0), 0.0)

    long = both("long", "held_back")
    applies = table["applies"] | long.notna()
    return table.assign(long=long, short=both("short", "short_held_back"), applies=applies)


def _occasions(table: pd.DataFrame) -> pd.DataFrame:
    """Return the draws that a score is counted over. A model that never acts has no verdict on any draw."""
    return table[table["applies"]] if table["applies"].any() else table


def _score(table: pd.DataFrame) -> float:
    return float(_occasions(table)["long"].fillna(0).mean())


def _standing(name: str, table: pd.DataFrame, tail: float) -> Standing:
    occasions = _occasions(table)
    long, fillers = occasions["long"], occasions["filler"]
    least, most = (clustered_rate(long.fillna(unknown), fillers, tail) for unknown in (0, 1))
    both = table.dropna(subset=["long", "short"])
    curves: dict[str, dict[int, Interval]] = {}
    groups: Any = table.groupby("part", sort=False)
    for part, own in groups:
        points = {
            0: _rate(own, "short"),
            **{int(at): _rate(rows, "long") for at, rows in own.groupby("extent")},
        }
        curves[part] = {at: rate for at, rate in points.items() if rate}
    return Standing(
        name,
        Interval(least.value, least.low, most.high),
        int(long.isna().sum()),
        _rate(table, "short"),
        conservative_paired_change(both["short"], both["long"], both["filler"], tail) if len(both) else None,
        _rate(table.assign(fired=1 - table["held_back"]), "fired"),
        dict(sorted(curves.items())),
        {
            str(rule_id): RuleCounts(*(Count.of(own[column]) for column in ("short", "long", "held_back")))
            for rule_id, own in table.groupby("rule_id")
        },
    )


def _rate(table: pd.DataFrame, column: str) -> Interval | None:
    scored = table.dropna(subset=column)
    return clustered_rate(scored[column], scored["filler"]) if len(scored) else None
