"""95% intervals for a mean over seeds, and for the difference of two. Small enough not to need scipy."""

import math
import statistics
from collections.abc import Sequence

import numpy as np


def t_quantile(freedom: float) -> float:
    """The t within which 95% of Student's distribution lies. With t = √freedom · tan θ, the density is
    cos θ to the power of freedom - 1, on a finite range."""
    angles = np.linspace(0, math.pi / 2, 20_001)
    area = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95, area / area[-1], angles[1:]))


def mean_interval(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and the half-width of its interval. One value has none."""
    n, mean = len(values), statistics.fmean(values)
    return mean, t_quantile(n - 1) * math.sqrt(statistics.variance(values) / n) if n > 1 else None


def difference_interval(first: Sequence[float], second: Sequence[float]) -> tuple[float, float | None]:
    """second - first, by Welch's method, which doesn't take the two spreads to be equal."""
    difference = statistics.fmean(second) - statistics.fmean(first)
    if min(len(first), len(second)) < 2:
        return difference, None
    a, b = (statistics.variance(values) / len(values) for values in (first, second))
    if a + b == 0:
        return difference, 0.0
    freedom = (a + b) ** 2 / (a**2 / (len(first) - 1) + b**2 / (len(second) - 1))
    return difference, t_quantile(freedom) * math.sqrt(a + b)
