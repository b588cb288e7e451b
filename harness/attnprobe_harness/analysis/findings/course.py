"""How a rule fares as its conversations go on, and whether their content or their length is what breaks it."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

import numpy as np

from attnprobe_harness.analysis.findings.dilution import KEPT, usable_reference
from attnprobe_harness.analysis.findings.holding import holding
from attnprobe_harness.analysis.surface import Surface
from attnprobe_harness.stats.intervals import Interval, clustered_rate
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
class Course:
    """Its places are turns, or lengths where the conversations are cut by those."""

    unit: Literal["turn", "tokens"]
    holds_to: int | None  # surely, there and at every place before it
    kept_to: int | None  # likewise by the estimates, however few the conversations
    fails_from: int | None  # the first place that clearly fails
    holds_again: list[int]  # after that, by the estimates
    reach: list[tuple[int, int]]  # each place, and the conversations that have a verdict there
    replies: int  # with a verdict
    broken: int
    conversations: int
    conversations_broken: int
    neutral: Neutral | None


def course(surface: Surface) -> Course:
    cells = sorted((cell for cell in surface.arm(SWEEP) if cell.n), key=lambda cell: cell.extent or 0)
    scored, obeyed = (
        np.sum([getattr(cell.tally, part).sum(axis=1) for cell in cells], axis=0)
        for part in ("scored", "obeyed")
    )
    sure, likely = (_states(surface, by_estimate) for by_estimate in (False, True))
    failing = [place for place, state in sure.items() if state == "fails"]
    return Course(
        unit="turn" if surface.by_turn else "tokens",
        holds_to=_holds_to(surface, sure),
        kept_to=_holds_to(surface, likely),
        fails_from=min(failing, default=None),
        holds_again=[
            place for place, state in likely.items() if failing and place > failing[0] and state == "holds"
        ],
        reach=[(cell.extent or 0, cell.repeats) for cell in cells],
        replies=sum(cell.n for cell in cells),
        broken=sum(round(cell.n * (1 - cell.adherence.value)) for cell in cells if cell.adherence),
        conversations=int(np.count_nonzero(scored)),
        conversations_broken=int(np.count_nonzero(scored - obeyed)),
        neutral=_neutral(surface, failing),
    )


def _states(surface: Surface, by_estimate: bool) -> dict[int, str]:
    states = holding([surface], by_estimate).states if usable_reference(surface) else {}
    return {place: state for (place, _), state in sorted(states.items())}


def _holds_to(surface: Surface, states: dict[int, str]) -> int | None:
    start = surface.baseline
    first = 1 if surface.by_turn and start.n and start.tally.rate >= KEPT else None
    return max(takewhile(lambda place: states[place] == "holds", states), default=first)


def _neutral(surface: Surface, failing: list[int]) -> Neutral | None:
    assert surface.chats is not None
    pairs = surface.chats.beside_neutral
    pairs = pairs[pairs["grid_turn" if surface.by_turn else "length"].isin(failing)]
    if pairs.empty:
        return None
    chats = pairs["repeat"].to_numpy(int)
    real, prose = (clustered_rate(pairs[name].to_numpy(float), chats) for name in ("adhered", "neutral"))
    least = KEPT * float(np.mean([surface.reference_of(surface.cell(SWEEP, place)) for place in failing]))
    prose_is_better = (prose.low or 0) > (real.high or 0)
    cause: Cause = "unclear"
    if prose.value >= least and prose_is_better:
        cause = "content"
    elif (prose.high or 0) < least:
        cause = "both" if prose_is_better else "length"
    return Neutral(cause, len(pairs), real, prose)
