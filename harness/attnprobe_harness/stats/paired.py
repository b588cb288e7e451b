"""95% intervals for paired outcomes, with each filler as one independent draw."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit

from attnprobe_harness.stats import differences
from attnprobe_harness.stats.intervals import Interval, wilson
from attnprobe_harness.stats.tally import evenly_spread

Sums = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Paired:
    sums: dict[str, Sums]  # of each condition's outcomes, by filler
    sizes: Sums
    fillers: int  # may be raised, to see what more of the same would show

    @classmethod
    def of(cls, outcomes: Mapping[str, ArrayLike], fillers: ArrayLike) -> Self:
        _, filler_of = np.unique(np.asarray(fillers), return_inverse=True)
        sums = {k: np.bincount(filler_of, np.asarray(v, float)).astype(float) for k, v in outcomes.items()}
        sizes = np.bincount(filler_of).astype(float)
        return cls(sums, sizes, len(sizes))

    def mean(self, name: str) -> float:
        return float(self.sums[name].sum() / self.sizes.sum())

    def difference(self, name: str, against: str) -> Interval:
        """Return the change in an outcome that is 0 or 1, by the same test as the gate's."""
        sums = self.sums[name] - self.sums[against]
        # Where `fillers` was raised, the fillers that were seen are repeated evenly.
        evenly = evenly_spread(len(sums), self.fillers)
        order = np.argsort(sums / self.sizes)[evenly] if self.fillers != len(sums) else evenly
        found = differences.difference(sums[order], self.sizes[order])
        assert found is not None
        return found.change

    def mean_difference(self, name: str, against: str) -> Interval:
        """Return the change in an outcome between 0 and 1, such as a probability, with a t interval."""
        found = self._ratio(self.sums[name] - self.sums[against], self.sizes)
        assert found is not None
        if found.low is None or found.high is None:
            return found
        return Interval(found.value, max(found.low, -1.0), min(found.high, 1.0))

    def share(self, name: str, *controls: str) -> Interval | None:
        """What `name` wins back of the fall from `baseline` to `unbiased`, over the best of the `controls`."""
        loss = self.sums["baseline"] - self.sums["unbiased"]
        gains = [self.sums[name] - self.sums[control] for control in controls]
        shares = [self._ratio(gain, loss) for gain in gains]
        if not (found := [share for share in shares if share]):
            return None
        value = min(share.value for share in found)
        bounds = [(s.low, s.high) for s in found if s.low is not None and s.high is not None]
        if not bounds:
            return Interval(value, None, None)
        unseen = self._unseen(
            min(gains, key=np.sum), loss, whole_fillers=self.fillers < differences.MANY_FILLERS
        )
        low, high = map(min, zip(*bounds, strict=True))
        # A kind of loss that was never drawn may be won back not at all, or wholly.
        return Interval(value, min(low, (1 - unseen) * value), max(high, (1 - unseen) * value + unseen))

    def with_fillers(self, count: int) -> Self:
        return replace(self, fillers=count)

    def _ratio(self, top: Sums, bottom: Sums) -> Interval | None:
        """Fieller's interval, which has no bounds where the denominator may be 0."""
        a, b = top.mean(), bottom.mean()
        if b <= 0:
            return None
        if len(top) < 2:
            return Interval(float(a / b), None, None)
        (aa, ab), (_, bb) = np.cov(top, bottom) * stdtrit(self.fillers - 1, 0.975) ** 2 / self.fillers
        if b * b <= bb:
            return Interval(float(a / b), None, None)
        centre = (a * b - ab) / (b * b - bb)
        half = math.sqrt(max(centre**2 - (a * a - aa) / (b * b - bb), 0))
        return Interval(float(a / b), float(centre - half), float(centre + half))

    def _unseen(self, top: Sums, bottom: Sums, whole_fillers: bool = False) -> float:
        """How common an outcome may be that no pair showed. Fillers that all agree count as one pair each."""
        agree = whole_fillers or np.allclose(top * bottom.sum(), bottom * top.sum())
        return wilson(0, self.fillers * (min(bottom.mean(), 1) if agree else bottom.mean())).high or 0
