"""How a rule fares as its conversations go on, and whether their content or their length is what breaks it."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from attnprobe_harness.analysis.findings.limits import limit_at_every_depth
from attnprobe_harness.analysis.result_grid import ResultGrid
from attnprobe_harness.analysis.verdicts.rule import RuleVerdict
from attnprobe_harness.scoring.cell_verdict import required_adherence
from attnprobe_harness.stats.counts import REQUIRED, Counts
from attnprobe_harness.stats.intervals import ROUNDING, Interval, clustered_rate
from attnprobe_harness.trials.arms.core import SWEEP

Cause = Literal["content", "length", "both", "unclear"]


@dataclass(frozen=True, slots=True)
class Neutral:
    """The trials of the turns that fail, and the same questions after prose."""

    cause: Cause
    trials: int
    in_conversation: Interval
    after_prose: Interval


@dataclass(frozen=True, slots=True)
class TurnCurve:
    """Its places are turns, or lengths where the conversations are cut by those."""

    unit: Literal["turn", "tokens"]
    holds_to: int | None  # surely, there and at every place before it
    kept_to: int | None  # likewise by the estimates, however few the conversations
    fails_from: int | None  # the first place that clearly fails
    holds_again: list[int]  # after that
    reach: list[tuple[int, int]]  # each place, and the conversations that have a verdict there
    replies: int  # with a verdict
    broken: int
    conversations: int
    conversations_broken: int
    neutral: Neutral | None
    # Each listed length that the prompts fall well short of, and their median length. The longest comes first.
    real_lengths: list[tuple[int, int]]


def turn_curve(surface: ResultGrid, verdict: RuleVerdict) -> TurnCurve:
    cells = sorted(
        (cell for cell in surface.arm(SWEEP) if cell.replies), key=lambda cell: cell.length_or_turn or 0
    )
    outcomes = {place: outcome for (place, _), outcome in verdict.places().items()}
    failing = [place for place, outcome in outcomes.items() if outcome == "fails"]
    required = required_adherence(surface.rule) - ROUNDING
    meets = {
        cell.length_or_turn or 0: cell.counts.worst >= required and cell.length_or_turn not in failing
        for cell in cells
    }
    conversations = Counts.pooled(cell.counts for cell in surface.arm(SWEEP)).by_repeat()
    limit = limit_at_every_depth(verdict.places()).in_real_lengths(surface)
    return TurnCurve(
        unit="turn" if surface.by_turn else "tokens",
        holds_to=limit.holds_to,
        kept_to=max(takewhile(meets.__getitem__, meets), default=None),
        fails_from=limit.fails_at,
        holds_again=[
            place for place, one in outcomes.items() if one == "holds" and failing and place > failing[0]
        ],
        reach=[(cell.length_or_turn or 0, cell.repeats) for cell in cells],
        replies=sum(cell.replies for cell in cells),
        broken=sum(cell.broken_replies for cell in cells),
        conversations=conversations.total,
        conversations_broken=conversations.broken,
        neutral=_neutral(surface, failing),
        real_lengths=sorted(surface.short_lengths.items(), reverse=True),
    )


def _neutral(surface: ResultGrid, failing: list[int]) -> Neutral | None:
    assert surface.chats is not None
    pairs = surface.chats.beside_neutral
    pairs = pairs[pairs["grid_turn" if surface.by_turn else "length"].isin(failing)]
    if pairs.empty:
        return None
    chats = pairs["repeat"].to_numpy(int)
    real, prose = (clustered_rate(pairs[name].to_numpy(float), chats) for name in ("adhered", "neutral"))
    prose_is_better = (prose.low or 0) > (real.high or 0)
    cause: Cause = "unclear"
    if prose.value >= REQUIRED and prose_is_better:
        cause = "content"
    elif (prose.high or 0) < REQUIRED:
        cause = "both" if prose_is_better else "length"
    return Neutral(cause, len(pairs), real, prose)
