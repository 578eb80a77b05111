"""Means and percentiles of measured values."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Times: TypeAlias = NDArray[np.float64]
_PERCENTS = (50, 90, 95, 99)


class Spread(NamedTuple):
    mean_ms: float | None
    p50_ms: float | None
    p90_ms: float | None
    p99_ms: float | None
    max_ms: float | None


def percentiles(values: Times) -> dict[str, float | None]:
    """A percentile is a value that was measured: the one at index floor(q × n) in order."""
    ordered = np.sort(values[~np.isnan(values)])
    if not (count := len(ordered)):
        return dict.fromkeys(["min", "mean", *(f"p{percent}" for percent in _PERCENTS), "max"])
    statistics = {f"p{percent}": ordered[count * percent // 100] for percent in _PERCENTS}
    statistics = {
        "min": ordered[0],
        "mean": ordered.mean(dtype=float),
        **statistics,
        "max": ordered[-1],
    }
    return {name: float(value) for name, value in statistics.items()}


def spread(times: Times) -> Spread:
    statistics = percentiles(times)
    return Spread(*(statistics[name.removesuffix("_ms")] for name in Spread._fields))


def share_interval(hits: int, count: int) -> tuple[float, float]:
    """Clopper and Pearson's 95% interval, which holds for the smallest sets too."""
    # Slow to import, and a plain report needs none.
    from scipy.special import betaincinv

    low = betaincinv(hits, count - hits + 1, 0.025) if hits else 0
    high = betaincinv(hits + 1, count - hits, 0.975) if hits < count else 1
    return float(low), float(high)
