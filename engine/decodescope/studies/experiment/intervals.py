"""Intervals for ratios of times, and what they allow one to claim.

The false alarm rate is split by Bonferroni's correction, half to the metrics and half to the
stages.
"""

import math

import numpy as np
from scipy.special import stdtrit

from decodescope.analysis.statistics import Times
from decodescope.studies.experiment.result import RatioVerdict, StageRatio

# The chance of claiming any difference where there is none, over all figures and variants.
EXPERIMENT_FALSE_ALARM_RATE = 0.01
MIN_EFFECT = 1.05
# "No difference" must rule out a change of this size.
RULED_OUT = 1.2
_POWER = 0.9
_BLOCKS = 8
_ENOUGH_TO_TRIM = 12
_MOST_REPEATS = 100_000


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
    return _judged(base_ms, ms, error, len(middle) - 1, claims, count)


def lacks_power(base: Times, other: Times, claims: int) -> bool:
    """By the interval's width alone, so that going on until it has adds no false alarm."""
    interval = from_repeats(base, other, claims).interval
    assert interval
    # Nine times in ten, a change is caught if it is 1.4 times the margin.
    return 1.4 * math.log(interval[1] / interval[0]) / 2 > math.log(RULED_OUT)


def from_single_runs(base_ms: float, ms: float, variance: float, claims: int) -> StageRatio:
    """`variance` is of the log of their ratio."""
    return _judged(base_ms, ms, math.sqrt(variance), math.inf, claims, 1)


def variance_within(times: Times) -> float:
    """The variance of the log mean. It comes from blocks, since neighbouring steps are alike."""
    means = block_means(times)
    return float(means.var(ddof=1) / len(means) / means.mean() ** 2) if len(means) > 1 else 1.0


def block_means(times: Times) -> Times:
    return np.array([block.mean() for block in np.array_split(times, min(_BLOCKS, len(times)))])


def _judged(
    base_ms: float, ms: float, error: float, freedom: float, claims: int, repeats: int
) -> StageRatio:
    ratio, level = ms / base_ms, 1 - EXPERIMENT_FALSE_ALARM_RATE / claims / 2
    margin = math.exp(min(20, error * stdtrit(min(freedom, 1e6), level)))
    low, high = ratio / margin, ratio * margin
    verdict: RatioVerdict = "inconclusive"
    if low > 1 and ratio >= MIN_EFFECT:
        verdict = "slower"
    elif high < 1 and ratio <= 1 / MIN_EFFECT:
        verdict = "faster"
    elif low >= 1 / RULED_OUT and high <= RULED_OUT:
        verdict = "no difference"
    # The change that is surely there if the noise is as seen, or else the smallest that matters.
    change = max(abs(math.log(ratio)) - 2 * error, math.log(RULED_OUT))
    needed = _repeats_needed(error, repeats, level, change) if verdict == "inconclusive" else None
    return StageRatio(
        base_ms=base_ms,
        ms=ms,
        ratio=ratio,
        interval=(low, high),
        verdict=verdict,
        repeats_needed=needed,
    )


def _repeats_needed(error: float, repeats: int, level: float, change: float) -> int:
    """To catch this change of the log ratio nine times in ten, if the noise stays as it was."""
    counts = np.unique(np.geomspace(max(repeats + 1, 3), _MOST_REPEATS, 400).astype(int))
    freedom = np.where(counts >= _ENOUGH_TO_TRIM, counts - counts // 4 * 2, counts) - 1
    reach = (stdtrit(freedom, level) + stdtrit(freedom, _POWER)) * error * np.sqrt(repeats / counts)
    return int(counts[reach <= change].min(initial=_MOST_REPEATS))
