"""When to look at a sample that grows, so that stopping at a clear result keeps the chance of a false one at 5%."""

from dataclasses import dataclass

from attnprobe_harness.stats.differences import ALPHA

# The share of the sample, and the chance of an error that a look there may use up. The last look has the rest.
EARLY_LOOKS = {1 / 16: 0.001, 1 / 8: 0.001, 1 / 4: 0.002, 1 / 2: 0.003}
FEWEST = 48


@dataclass(frozen=True, slots=True)
class Look:
    size: int
    tail: float  # the chance of an error in each direction


def looks(most: int) -> list[Look]:
    early = {int(share * most): alpha for share, alpha in EARLY_LOOKS.items() if share * most >= FEWEST}
    return [Look(size, alpha / 2) for size, alpha in (*early.items(), (most, ALPHA - sum(early.values())))]
