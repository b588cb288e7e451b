"""Scores models on paired draws, and says whether one is the best."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import pandas as pd

from attnprobe_harness.analysis.pairing import paired_gap
from attnprobe_harness.stats.intervals import Interval, clustered_rate

ALIKE_WITHIN = 0.05
# A model's table has a row for each draw. The verdicts are 1, 0, or NaN for none.
VERDICTS = ["long", "short", "held_back", "short_held_back"]
COLUMNS = ["part", "rule_id", "filler", "extent", *VERDICTS, "has_counter"]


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
    score: Interval  # of all draws: one with no verdict earns nothing, and only the upper bound allows for it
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
    points: Interval

    @property
    def is_clear(self) -> bool:
        return (self.points.low or 0) > 0

    @property
    def is_negligible(self) -> bool:
        low, high = self.points.low, self.points.high
        return low is not None and high is not None and low > -ALIKE_WITHIN and high < ALIKE_WITHIN


@dataclass(frozen=True, slots=True)
class Ranking:
    standings: list[Standing]  # best first
    gaps: list[Gap]  # from the first to each other, and then between neighbours
    draws: int
    fillers: int
    confidence: float  # of the intervals of the scores, the losses and the gaps

    @property
    def rivals(self) -> list[Gap]:
        """From the first to those that it is not clearly ahead of."""
        return [gap for gap in self.gaps if gap.ahead == self.standings[0].model and not gap.is_clear]

    @property
    def winner(self) -> str | None:
        return None if self.rivals else self.standings[0].model

    @property
    def outcome(self) -> Literal["winner", "alike", "undecided"]:
        if self.winner:
            return "winner"
        return "alike" if all(gap.is_negligible for gap in self.rivals) else "undecided"


def rank(tables: Mapping[str, pd.DataFrame], tail: float) -> Ranking:
    """The tables have the same draws in the same order. `tail` is each bound's chance of being wrong."""
    tables = {name: _with_counters(table) for name, table in tables.items()}
    standings = sorted(
        (_standing(name, table, tail) for name, table in tables.items()), key=lambda s: -s.score.value
    )
    names, any_table = [standing.model for standing in standings], next(iter(tables.values()))
    pairs = [(names[0], other) for other in names[1:]] + list(pairwise(names[1:]))
    gaps = [
        Gap(a, b, paired_gap(tables[a]["long"], tables[b]["long"], any_table["filler"], tail))
        for a, b in pairs
    ]
    return Ranking(standings, gaps, len(any_table), any_table["filler"].nunique(), 1 - 2 * tail)


def _with_counters(table: pd.DataFrame) -> pd.DataFrame:
    """A model that fires a rule on every question does not follow it."""

    def both(asked: str, counter: str) -> "pd.Series[float]":
        verdicts, held = table[asked], table[counter].where(table["has_counter"], 1.0)
        return (verdicts * held).mask((verdicts == 0) | (held == 0), 0.0)

    return table.assign(long=both("long", "held_back"), short=both("short", "short_held_back"))


def _standing(name: str, table: pd.DataFrame, tail: float) -> Standing:
    long, fillers = table["long"], table["filler"]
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
        paired_gap(both["short"], both["long"], both["filler"], tail) if len(both) else None,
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
