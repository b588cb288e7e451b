"""What a comparison of models found, in words and as summary.json. Users' programs rely on its keys."""

from dataclasses import asdict, dataclass
from typing import Any

from attnprobe_harness.compare.ranking import ALIKE_WITHIN, Gap, Ranking, Standing
from attnprobe_harness.compare.ranking_text import (
    MIXED_VERSIONS,
    NO_OCCASION,
    SUSPECT_PASSES,
    UNEVEN_OCCASIONS,
    by_reason,
)
from attnprobe_harness.report.labels import points_interval, rate_interval, rate_label
from attnprobe_harness.stats.differences import MIN_FILLERS_FOR_TEST
from attnprobe_harness.trials.cell import length_label

PART_NAMES = {
    "prose": "In prose",
    "filler": "In filler",
    "conversations": "In conversations",
    "tools": "Tool calls, in prose",
}


@dataclass(frozen=True, slots=True)
class Ranked:
    ranking: Ranking
    suite: str
    by_turn: bool
    most_draws: int
    versions: dict[str, str]  # by model, and likewise
    provenance: dict[str, dict[str, str]]
    tokens: dict[str, int]
    statuses: dict[str, list[str]]  # of the trials with no verdict
    degenerate: dict[str, int]  # These draws passed with a defect that the model also has in a short prompt.
    errors: int  # requests that the same command would ask again
    notes: list[str]
    doubts: dict[str, str]  # It says why a rule has no draw or an unreliable check, and what settles that.
    limits: list[str]  # The headline adds these, where less was tested than was asked for.

    @property
    def extents(self) -> list[int]:
        curves = (curve for standing in self.ranking.standings for curve in standing.curves.values())
        return sorted({at for curve in curves for at in curve if at})

    @property
    def scope(self) -> str:
        """What a score is to be cited with."""
        ends = [self.extents[0], self.extents[-1]] if self.extents else []
        span = " to ".join(dict.fromkeys(map(str if self.by_turn else length_label, ends)))
        reach = f"turns {span}" if self.by_turn else f"{span} tokens"
        rules = len(self.ranking.standings[0].rules)
        return f"{self.suite} · {rules} rule{'s' * (rules > 1)} · {reach} · {self.ranking.draws:,} draws"

    @property
    def headline(self) -> str:
        ranking = self.ranking
        limits = "".join(f", {limit}" for limit in self.limits)
        if ranking.winner:
            return f"{ranking.winner} keeps its rules best{limits}."
        if ranking.mixed:
            return "There is no winner, because a model changed during the comparison."
        if ranking.untested:
            return "There is no winner, because not every rule was tested."
        names = [ranking.standings[0].model, *(gap.behind for gap in ranking.rivals)]
        return f"{', '.join(names[:-1])} and {names[-1]} cannot be told apart{limits}."

    @property
    def reasons(self) -> list[str]:
        """Why the outcome is undecided, each with the step that would settle it."""
        ranking = self.ranking
        if ranking.outcome != "undecided":
            return []
        doubts = [(name, MIXED_VERSIONS) for name in ranking.mixed]
        doubts += [(rule_id, self.doubts.get(rule_id, NO_OCCASION)) for rule_id in ranking.untested]
        if ranking.rivals:
            doubts += [(rule_id, self.doubts[rule_id]) for rule_id in ranking.unreliable]
        for gap in (gap for gap in ranking.rivals if not gap.is_negligible):
            doubts += [(rule_id, UNEVEN_OCCASIONS) for rule_id in gap.uneven]
            if gap.is_in_doubt:
                doubts += [(rule_id, SUSPECT_PASSES[ground]) for rule_id, ground in gap.suspects]
        lines = by_reason(doubts)
        if ranking.rivals and ranking.fillers < MIN_FILLERS_FOR_TEST:
            lines.append(
                f"A winner takes at least {MIN_FILLERS_FOR_TEST} different fillers or conversations, "
                f"and there are {ranking.fillers}. Add more, or raise the budget."
            )
        elif any(not gap.is_in_doubt and not gap.is_negligible for gap in ranking.rivals):
            unscored = any(standing.unscored for standing in ranking.standings)
            remedy = "More draws, and a verdict on each," if unscored else "More draws"
            lines.append(f"That does not show that they are equal. {remedy} would narrow the interval.")
        return lines

    @property
    def grounds(self) -> list[str]:
        ranking, lines = self.ranking, [_gap_line(gap) for gap in self.ranking.gaps]
        if ranking.outcome == "alike":
            lines.append(f"Any difference at the top is under {ALIKE_WITHIN * 100:.0f} points.")
        lines += self.reasons
        if ranking.draws < self.most_draws and ranking.outcome != "undecided":
            lines.append(f"That was settled after {ranking.draws:,} of at most {self.most_draws:,} draws.")
        level = f"{ranking.confidence * 100:.3g}%"
        return [*lines, f"The figures in brackets are {level} intervals."]

    @property
    def cautions(self) -> list[str]:
        unscored = [self._unscored(standing) for standing in self.ranking.standings if standing.unscored]
        degenerate = [
            f"In {count:,} of the draws that {name} passed, it only copied the rule, looped or gave no answer, as "
            "it does in a short prompt. Read some with `show`."
            for name, count in self.degenerate.items()
            if count
        ]
        failed = f"Failed requests: {self.errors:,}. The same command asks them again."
        return [*unscored, *degenerate, *([failed] if self.errors else [])]

    def _unscored(self, standing: Standing) -> str:
        statuses = self.statuses[standing.model]
        remedy = " Raise max_tokens in its entry, so that its replies can end." * ("truncated" in statuses)
        return (
            f"{standing.model} has no verdict on {standing.unscored:,} of {self.ranking.draws:,} draws (status: "
            f"{', '.join(statuses)}). They add nothing to its score, so that may be too low. Its interval and the "
            f"choice of a winner count them both as obeyed and as broken.{remedy}"
        )

    def table(self) -> dict[str, list[str]]:
        standings = self.ranking.standings
        return {
            "Model": [standing.model for standing in standings],
            "Score": [rate_interval(standing.score) for standing in standings],
            "Broken even in a short prompt": [
                rate_label(1 - s.short.value) if s.short else "" for s in standings
            ],
            "Lost with length, in points": [
                points_interval(s.lost).lstrip("+") if s.lost else "" for s in standings
            ],
            "Overreach": [rate_label(s.overreach.value) if s.overreach else "" for s in standings],
        }

    def summary(self) -> dict[str, Any]:
        ranking = self.ranking
        return {
            "ranking": [self._standing(standing) for standing in ranking.standings],
            "winner": ranking.winner,
            "outcome": ranking.outcome,
            "reasons": self.reasons,
            "limits": self.limits,
            "gaps": [
                {"ahead": gap.ahead, "behind": gap.behind, **asdict(gap.points)} for gap in ranking.gaps
            ],
            "suite": self.suite,
            "turns" if self.by_turn else "lengths": self.extents,
            "draws": ranking.draws,
            "confidence": ranking.confidence,
            "notes": [*self.cautions, *self.notes],
        }

    def _standing(self, standing: Standing) -> dict[str, Any]:
        name, score, data = standing.model, standing.score, asdict(standing)
        return {
            "model": name,
            "score": score.value,
            "low": score.low,
            "high": score.high,
            "model_version": self.versions[name],
            "provenance": self.provenance[name],
            "prompt_tokens": self.tokens[name],
            **{key: data[key] for key in ("unscored", "short", "lost", "overreach")},
            "never_follows": standing.never_follows,
            "curves": [
                {"context": part, "turn" if self.by_turn else "length": at or None, **asdict(rate)}
                for part, curve in standing.curves.items()
                for at, rate in curve.items()
            ],
            "rules": [{"id": rule_id, **counts} for rule_id, counts in data["rules"].items()],
        }


def _gap_line(gap: Gap) -> str:
    bounds = gap.points.bounds_in_points()
    if gap.is_clear:
        bounds = bounds.replace("(0 to", "(just over 0 to")
    lead = f"{gap.points.value * 100:z.0f}{bounds} points"
    if gap.is_in_doubt:
        return f"{gap.ahead} leads {gap.behind} by {lead}, which rests on verdicts that may be wrong."
    return f"{gap.ahead} leads {gap.behind} by {lead}{'.' if gap.is_clear else ', which may be chance.'}"
