"""95% intervals for trials that come in clusters: the questions and samples on one filler."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

Z = float(ndtri(0.975))
ROUNDING = 1e-9


@dataclass(frozen=True, slots=True)
class Interval:
    value: float
    low: float | None
    high: float | None

    def bounds_in_points(self) -> str:
        """To follow the value in a sentence. Empty where there are none."""
        if self.low is None or self.high is None:
            return ""
        return f" ({self.low * 100:z.0f} to {self.high * 100:z.0f})"


def wilson(share: float, n: float, z: float = Z) -> Interval:
    centre = (share + z**2 / (2 * n)) / (1 + z**2 / n)
    half = z * math.sqrt(share * (1 - share) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    return Interval(share, 0.0 if share == 0 else centre - half, 1.0 if share == 1 else centre + half)


def widened(change: float, ends: list[float], least: float) -> tuple[float, float]:
    """The bounds of a change in a rate: they hold all the `ends`, and lie at least `least` from it."""
    return max(min(change - least, *ends), -1.0), min(max(change + least, *ends), 1.0)


def with_unseen(change: float, unseen: float) -> list[float]:
    """What `change` would be if that share of the fillers, of a kind never drawn, had none or all of it."""
    return [(1 - unseen) * change, (1 - unseen) * change + math.copysign(unseen, change)]


def clustered_rate(outcomes: ArrayLike, clusters: ArrayLike, tail: float = 0.025) -> Interval:
    _, cluster_of = np.unique(np.asarray(clusters), return_inverse=True)
    return rate_of_counts(np.bincount(cluster_of, np.asarray(outcomes, float)), np.bincount(cluster_of), tail)


def rate_of_counts(successes: ArrayLike, trials: ArrayLike, tail: float = 0.025) -> Interval:
    """Return Wilson's interval from each cluster's counts.

    Its effective sample size lies between the number of clusters and the number of trials.
    """
    hits, sizes = np.asarray(successes, float), np.asarray(trials, float)
    n, count, z = float(sizes.sum()), int(np.count_nonzero(sizes)), float(ndtri(1 - tail))
    share = float(hits.sum()) / n
    variance = count / (count - 1) * float(((hits - share * sizes) ** 2).sum()) / n**2 if count > 1 else 0
    # Clusters that all agree say nothing on how alike their trials are, so each counts as one trial.
    if variance < 1e-12:
        return wilson(share, count, z)
    # The variance is itself estimated from few clusters: Korn and Graubard's correction.
    effective = min(share * (1 - share) / variance, n) * (z / stdtrit(count - 1, 1 - tail)) ** 2
    return wilson(share, max(float(effective), count), z)


def clustered_mean(values: ArrayLike, clusters: ArrayLike) -> Interval:
    """For attention mass, which is positive and skewed: a t interval on the log scale."""
    mean, variance, _, count = _mean_and_variance(values, clusters)
    if count < 2:
        return Interval(mean, None, None)
    factor = math.exp(stdtrit(count - 1, 0.975) * math.sqrt(variance) / mean) if mean else 1
    return Interval(mean, mean / factor, min(mean * factor, 1.0))


def _mean_and_variance(values: ArrayLike, clusters: ArrayLike) -> tuple[float, float, int, int]:
    """The mean, its cluster-robust variance, and the numbers of values and of clusters."""
    numbers = np.asarray(values, dtype=float)
    _, cluster_of = np.unique(np.asarray(clusters), return_inverse=True)
    residuals = np.bincount(cluster_of, weights=numbers - numbers.mean())
    count = len(residuals)
    variance = count / (count - 1) * (residuals**2).sum() / len(numbers) ** 2 if count > 1 else 0
    return float(numbers.mean()), float(variance), len(numbers), count
