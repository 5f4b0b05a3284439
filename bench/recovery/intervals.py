"""Estimates with 95% intervals."""

import math
import random
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 2000


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def wilson(hits: int, total: int) -> Estimate:
    """Unlike the normal approximation, it stays honest at 0% and 100% of a small sample."""
    centre = (hits + _Z**2 / 2) / (total + _Z**2)
    spread = _Z * math.sqrt(hits * (total - hits) / total + _Z**2 / 4) / (total + _Z**2)
    return Estimate(hits / total, max(0.0, centre - spread), min(1.0, centre + spread))


def bootstrap_mean(values: Sequence[float]) -> Estimate:
    """The percentile bootstrap, seeded so that the same results always give the same report."""
    rng = random.Random(0)
    means = sorted(fmean(rng.choices(values, k=len(values))) for _ in range(_RESAMPLES))
    tail = _RESAMPLES // 40
    return Estimate(fmean(values), means[tail], means[-tail - 1])
