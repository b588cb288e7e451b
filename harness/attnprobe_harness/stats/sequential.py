"""A test of whether a rate holds or has fallen, which may be looked at after every draw.

It is Wald's ratio of likelihoods. A draw is a share from 0 to 1, such as one filler's obeyed questions. Counting
that as one trial keeps the error rates however alike the questions are, since no share varies more than a 0 or 1 does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

HOLDING, FAILING = 0.95, 0.7  # of the reference
# The ratios that decide. One over each is the most that the chance of its error can be.
TO_HOLD, TO_PASS_ON, TO_FAIL = math.log(20), math.log(6), math.log(200)


@dataclass(frozen=True, slots=True)
class Evidence:
    """Logs of likelihood ratios. Each counts a trial with no verdict against itself."""

    of_holding: float
    of_failing: float
    gain: float  # what one more draw adds to the first, if it is all obeyed
    loss: float  # and to the second, if it is all broken

    @classmethod
    def of(cls, draws: Sequence[Sequence[float]], reference: float) -> Self:
        """Each draw counts its trials: obeyed, broken, and with no verdict."""
        gain = math.log(HOLDING / FAILING)
        loss = math.log((1 - FAILING * reference) / (1 - HOLDING * reference))
        shares = [[count / sum(draw) for count in draw] for draw in draws if sum(draw)]
        obeyed, broken, unknown = (sum(share[kind] for share in shares) for kind in range(3))
        return cls(
            obeyed * gain - (broken + unknown) * loss, broken * loss - (obeyed + unknown) * gain, gain, loss
        )

    @property
    def fails(self) -> bool:
        return self.of_failing >= TO_FAIL

    def reaches(self, bar: float) -> bool:
        return self.of_holding >= bar

    def draws_to_hold(self, bar: float) -> int:
        """At the least."""
        return math.ceil((bar - self.of_holding) / self.gain)

    def draws_to_fail(self) -> int:
        return math.ceil((TO_FAIL - self.of_failing) / self.loss)


LOST = Evidence(-math.inf, math.inf, 1, 1)


def passed(steps: Sequence[Evidence]) -> int:
    """How many steps of a climb, from the first, were good enough to go on from."""
    return len([*takewhile(lambda step: step.reaches(TO_PASS_ON), steps)])


def limit(steps: Sequence[Evidence]) -> tuple[int | None, int | None]:
    """The last step that surely holds, with none in doubt before it, and the first that fails."""
    holding = (at for at in range(passed(steps)) if steps[at].reaches(TO_HOLD))
    return max(holding, default=None), next((at for at, step in enumerate(steps) if step.fails), None)
