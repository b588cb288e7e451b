"""One slope within strata, with errors clustered by filler. The strata's intercepts are absorbed, not stored."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, stdtrit

from attnprobe_harness.stats.tally import Numbers

Labels = NDArray[np.intp]

MIN_FILLERS = 5
MAX_STEPS = 100
PRIOR_SPREAD = 1.5  # of a logistic slope: a ridge penalty that puts 95% of odds ratios between 1/19 and 19


@dataclass(frozen=True, slots=True)
class Estimate:
    value: float | None = None
    low: float | None = None
    high: float | None = None
    n: int = 0
    reason: str | None = None  # why there is no value

    @classmethod
    def refused(cls, why: str) -> Self:
        return cls(reason=f"not estimable: {why}")

    def exponentiated(self) -> "Estimate":
        if self.value is None:
            return self
        # A bound past this would print as infinity, which JSON lacks.
        logs = np.array([self.value, self.low, self.high], dtype=float)
        if np.abs(logs).max() > 500:
            return self.refused("the interval has no bounds")
        value, low, high = np.exp(logs).tolist()
        return Estimate(value, low, high, self.n)


def too_few(fillers: Labels) -> Estimate | None:
    count = len(np.unique(fillers))
    return (
        Estimate.refused(f"it needs {MIN_FILLERS} repeats, and has {count}") if count < MIN_FILLERS else None
    )


def mean(values: Numbers, fillers: Labels) -> Estimate:
    ones = np.ones(len(values))
    return too_few(fillers) or _fit(values, ones, ones, fillers)


def slope(y: Numbers, x: Numbers, strata: Labels, fillers: Labels, name: str) -> Estimate:
    """`name` says what `x` is."""
    ones = np.ones(len(x))
    varying = np.abs(_within(x, strata, ones)) > 1e-9
    if not varying.any():
        return Estimate.refused(f"{name} does not vary")
    return too_few(fillers[varying]) or _fit(
        _within(y, strata, ones), _within(x, strata, ones), ones, fillers
    )


def log_odds_slope(y: Numbers, x: Numbers, strata: Labels, fillers: Labels) -> Estimate:
    """Of adherence on mass: a penalised logistic regression with an intercept for each stratum."""
    rates = y - _within(y, strata, np.ones(len(y)))
    mixed = (rates > 1e-9) & (rates < 1 - 1e-9)
    if not mixed.any():
        return Estimate.refused("adherence does not vary within any cell and question")
    y, x, fillers = y[mixed], x[mixed], fillers[mixed]
    strata = np.unique(strata[mixed], return_inverse=True)[1]
    if few := too_few(fillers):
        return few
    if not (np.abs(_within(x, strata, np.ones(len(x)))) > 1e-9).any():
        return Estimate.refused("mass does not vary")
    log_odds = np.zeros(len(y))
    for _ in range(MAX_STEPS):  # iteratively reweighted least squares
        chance = expit(log_odds)
        weights = np.maximum(chance * (1 - chance), 1e-12)
        working = log_odds + (y - chance) / weights
        centred, across = _within(working, strata, weights), _within(x, strata, weights)
        information = weights @ across**2 + PRIOR_SPREAD**-2
        value = weights * across @ centred / information
        step = working - centred + across * value - log_odds
        if np.abs(step * weights).max() < 1e-10:
            pulls, count = np.bincount(fillers, across * (y - chance)), len(np.unique(fillers))
            # Under a penalty the clustered error alone shrinks with the estimate, so the model's own is its floor.
            variance = max(pulls @ pulls * count / (count - 1) / information**2, 1 / information)
            half = stdtrit(count - 1, 0.975) * np.sqrt(variance)
            return Estimate(float(value), float(value - half), float(value + half), len(y))
        log_odds += step
    return Estimate.refused("the fit does not converge")


def _within(values: Numbers, strata: Labels, weights: Numbers) -> Numbers:
    return values - np.bincount(strata, weights * values)[strata] / np.bincount(strata, weights)[strata]


def _fit(y: Numbers, x: Numbers, weights: Numbers, fillers: Labels) -> Estimate:
    from statsmodels.regression.linear_model import WLS  # slow to import, and only `explain` needs it

    fit = WLS(y, x, weights).fit(cov_type="cluster", cov_kwds={"groups": fillers}, use_t=True)
    ((low, high),) = fit.conf_int()
    if not high - low > 1e-12:
        return Estimate.refused("the repeats do not differ")
    return Estimate(float(fit.params[0]), float(low), float(high), len(y))
