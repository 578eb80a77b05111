"""Intervals for ratios of times, and what they allow one to claim."""

import math

import numpy as np
from scipy.special import stdtrit

from decodescope.analysis.statistics import Times
from decodescope.studies.experiment.result import RatioVerdict, StageRatio

# The chance of claiming any difference where there is none, over all stages and variants.
EXPERIMENT_FALSE_ALARM_RATE = 0.01
MIN_EFFECT = 1.05
# The least that is allowed for drift between two runs, as the standard deviation of a log ratio.
MIN_DRIFT = 0.15
_BLOCKS = 8
_ENOUGH_TO_TRIM = 12


def from_repeats(base: Times, other: Times, claims: int) -> StageRatio:
    """Each holds one mean a repeat. Neighbours in time share their drift, which so cancels.

    The machine can change speed between the two of a pair, so the extreme pairs are left out, and
    the interval is that of a trimmed mean (Tukey and McLaughlin).
    """
    logs = np.log(other / base)
    count, order = len(logs), logs.argsort()
    cut = count // 4 if count >= _ENOUGH_TO_TRIM else 0
    middle = order[cut : count - cut]
    pulled_in = logs.clip(logs[middle[0]], logs[middle[-1]])
    error = math.sqrt(pulled_in.var() * count / (len(middle) * (len(middle) - 1)))
    base_ms, ms = (math.exp(np.log(times[middle]).mean()) for times in (base, other))
    return _judged(base_ms, ms, error, len(middle) - 1, claims)


def from_single_runs(base: Times, other: Times, drift: float, claims: int) -> StageRatio:
    """Each holds one time a token. Those cannot show how two runs drift apart, so that is added."""
    error = math.sqrt(_variance_within(base) + _variance_within(other) + max(MIN_DRIFT, drift) ** 2)
    return _judged(float(base.mean()), float(other.mean()), error, math.inf, claims)


def _variance_within(times: Times) -> float:
    """Of the log of the mean, from stretches of the run, since neighbouring steps are alike."""
    means = np.array([block.mean() for block in np.array_split(times, min(_BLOCKS, len(times)))])
    return float(means.var(ddof=1) / len(means) / means.mean() ** 2) if len(means) > 1 else 1.0


def _judged(base_ms: float, ms: float, error: float, freedom: float, claims: int) -> StageRatio:
    ratio = ms / base_ms
    margin = math.exp(
        min(20, error * stdtrit(min(freedom, 1e6), 1 - EXPERIMENT_FALSE_ALARM_RATE / claims / 2))
    )
    low, high = ratio / margin, ratio * margin
    verdict: RatioVerdict = "no difference"
    if low > 1 and ratio >= MIN_EFFECT:
        verdict = "slower"
    elif high < 1 and ratio <= 1 / MIN_EFFECT:
        verdict = "faster"
    return StageRatio(base_ms=base_ms, ms=ms, ratio=ratio, interval=(low, high), verdict=verdict)
