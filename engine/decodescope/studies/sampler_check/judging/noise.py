"""How far a perfect sampler's counts stray by chance."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from decodescope.sampling.reference import Floats

_POWER = 0.9
# Chi-square needs this many draws expected in a bin, or fewer where the bins are very many.
_MIN_EXPECTED, _MIN_IF_MANY, _MANY_BINS = 50, 2, 2000
_COARSE_BINS = 8


def tvd_limit(expected: Floats, draws: int, chance: float) -> float:
    """The exact mean (de Moivre), plus what is passed only by this chance (McDiarmid)."""
    p = expected[(expected > 0) & (expected < 1)]
    above = np.floor(draws * p) + 1
    choices = (
        special.gammaln(draws + 1) - special.gammaln(above + 1) - special.gammaln(draws - above + 1)
    )
    halves = above * np.exp(choices + above * np.log(p) + (draws - above + 1) * np.log1p(-p))
    return min(1, float(halves.sum() / draws + math.sqrt(-math.log(chance) / (2 * draws))))


def chance_of_at_least(counts: NDArray[Any], draws: int | NDArray[Any], p: Floats) -> Floats:
    tail = special.betainc(np.maximum(counts, 1), draws - counts + 1, np.minimum(p, 1))
    return np.where(counts > 0, tail, 1)


def chance_of_at_most(counts: NDArray[Any], draws: int | NDArray[Any], p: Floats) -> Floats:
    return chance_of_at_least(draws - counts, draws, np.maximum(1 - p, 0))


def band(p: Floats, draws: int, chance: float) -> tuple[Floats, Floats]:
    """The frequencies that a token passes, either way, only by this chance."""
    counts = stats.binom(draws, np.minimum(p, 1))
    return np.asarray(counts.ppf(chance) / draws), np.asarray(counts.isf(chance) / draws)


def fine_bins(means: Floats) -> NDArray[np.intp]:
    """Where each bin starts. `means` are expected counts, and rare tokens share a bin."""
    many = _bins(means, _MIN_IF_MANY)
    return many if len(many) >= _MANY_BINS else _bins(means, _MIN_EXPECTED)


def coarse_bins(means: Floats) -> NDArray[np.intp]:
    """A few, in which a slight tilt of a wide row adds up."""
    return _bins(means, max(_MIN_EXPECTED, means.sum() / (2 * _COARSE_BINS)))


def _bins(means: Floats, least: float) -> NDArray[np.intp]:
    rare = means < least
    before = np.where(rare, means, 0).cumsum() - np.where(rare, means, 0)
    starts = np.flatnonzero(
        (np.diff(before // (2 * least), prepend=-1) > 0) | ~rare | ~np.roll(rare, 1)
    )
    # One that is still too small joins the bin before it.
    large = starts[np.add.reduceat(means, starts) >= least]
    return np.concatenate([[0], large[1:]]).astype(np.intp)


def chi_square_p(counts: NDArray[Any], means: Floats, starts: NDArray[np.intp]) -> float:
    if len(starts) < 2:
        return 1
    observed, expected = np.add.reduceat(counts, starts), np.add.reduceat(means, starts)
    statistic = ((observed - expected) ** 2 / expected).sum()
    # Small bins fatten the tail, so a chi-square with the same first three moments is used.
    freedom, inverse = len(starts) - 1, 1 / expected
    variance = 2 * freedom + inverse.sum()
    scale = (8 * freedom + 22 * inverse.sum() + (inverse**2).sum()) / (4 * variance)
    matched = variance / (2 * scale**2)
    return float(special.chdtrc(matched, max(0, matched + (statistic - freedom) / scale)))


@lru_cache(1024)
def detectable_tvd(bin_count: int, token_count: int, draws: int, chance: float) -> float:
    """The least error, spread evenly over the bins, that is caught nine times in ten."""
    if token_count < 2:
        return min(1, -math.log(1 - _POWER) / draws)
    freedom = max(1, bin_count - 1)
    needed = special.chndtrinc(special.chdtri(freedom, chance), freedom, 1 - _POWER)
    return min(1, math.sqrt(needed / (4 * draws)))
