"""A model whose adherence at each length and depth is known, for the adaptive sweep."""

import math
from dataclasses import dataclass
from random import Random

LENGTHS = [4, 8, 16, 32, 64, 128]  # in thousands of tokens; a test may scale them down
DEPTHS = [0, 0.25, 0.5, 0.75, 0.95]
REACH = dict(zip(DEPTHS, [4, 2, 1, 2, 4], strict=True))  # the ends hold longer than the middle


@dataclass(frozen=True)
class World:
    middle_fails_at: float = math.inf
    baseline: float = 0.99
    lost: float = 0.3  # adherence where it fails, as a share of the baseline's
    recovers: bool = False  # at every length past the first that fails
    correlated: bool = False  # all of a filler's questions go the same way

    def limit(self, depth):
        fails = min(
            (length for length in LENGTHS if length >= self.middle_fails_at * REACH[depth]), default=None
        )
        return max((length for length in LENGTHS if length < (fails or math.inf)), default=None), fails

    def obeys(self, seed, length, depth, repeat, question):
        fails = length and self.limit(depth)[1]
        failing = fails and (length == fails if self.recovers else length >= fails)
        luck = Random(str((seed, length, depth, repeat, self.correlated or question))).random()
        return luck < self.baseline * (self.lost if failing else 1)
