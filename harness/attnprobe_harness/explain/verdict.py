"""The verdict's criteria. Their thresholds were fixed before any real model was run."""

import math
from dataclasses import dataclass

from attnprobe_harness.explain.choice import MIN_FILLERS, repeats_to_evaluate
from attnprobe_harness.scoring.cell_verdict import MAJORITY
from attnprobe_harness.stats.intervals import Interval
from attnprobe_harness.stats.paired import Paired
from attnprobe_harness.store.interventions import UNFILLED

DILUTION = "dilution"
PARTLY = "partly dilution"
NOT_RESTORED = "not restored by attention"
OUT_OF_WINDOW = "out of window"
NEVER_FOLLOWED = "never followed"
NO_LOSS = "no loss"
INCONCLUSIVE = "inconclusive"

MOST = 0.5  # of the loss
MATERIAL_LOSS = 0.2
MAX_FILLERS = 1000


@dataclass(frozen=True, slots=True)
class Finding:
    verdict: str
    loss: Interval
    share: Interval | None  # net of the placebo, where that helps
    starving: Interval  # what it takes from the baseline


def weigh(pairs: Paired) -> Finding:
    """Its conditions are `baseline`, `unbiased`, `restore`, `placebo`, `unstarved` and `starved`."""
    loss, starving = pairs.difference(UNFILLED, "unbiased"), pairs.difference("unstarved", "starved")
    # Taking the lesser share keeps a placebo that does harm from passing for a rescue.
    share = pairs.share("restore", "unbiased", "placebo")
    return Finding(_verdict(pairs, loss, share, starving), loss, share, starving)


def repeats_needed(pairs: Paired) -> int | None:
    """How many the suite needs for a verdict, if the estimates hold."""
    count = max(pairs.fillers + 1, MIN_FILLERS)
    while len(pairs.sizes) > 1 and weigh(pairs.with_fillers(count)).verdict == INCONCLUSIVE:
        count = math.ceil(count * 1.1)
        if count > MAX_FILLERS:
            return None
    return repeats_to_evaluate(count)


def above(interval: Interval | None, bound: float) -> bool:
    return interval is not None and interval.low is not None and interval.low > bound


def below(interval: Interval | None, bound: float) -> bool:
    return interval is not None and interval.high is not None and interval.high < bound


def _verdict(pairs: Paired, loss: Interval, share: Interval | None, starving: Interval) -> str:
    if pairs.fillers < MIN_FILLERS:
        return INCONCLUSIVE
    if pairs.mean(UNFILLED) < MAJORITY:
        return NEVER_FOLLOWED
    if not above(loss, 0):
        return NO_LOSS if below(loss, MATERIAL_LOSS) else INCONCLUSIVE
    if share and (share.low or 0) >= MOST and above(starving, 0):
        return DILUTION
    if above(share, 0):
        return PARTLY
    return NOT_RESTORED if below(share, MOST) else INCONCLUSIVE
