"""Whether draws from one flat row depend on each other, within a call or from call to call."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodescope.studies.sampler_check.judging import noise

# For a whole run. With the judge's, it stays under the promised 1 in 1,000.
FALSE_ALARM_RATE = 1e-4
CLASSES = 8


class Dependence(NamedTuple):
    # "rows" or "calls", and how many of them.
    between: str
    apart: int
    # How often such a pair of draws agrees, where 1 in CLASSES should. None for a fixed offset.
    agreement: float | None
    # In standard deviations.
    size: float


def dependences(grids: list[NDArray[Any]]) -> list[Dependence]:
    """The strongest between rows, and between calls. Each grid is tokens shaped [calls, rows].

    One kind widens the noise in the other's test, so draws that plainly repeat are given alone.
    """
    chance = FALSE_ALARM_RATE / (3 * len(grids))
    if not (strongest := _strongest(list(map(_evened, grids)), chance)):
        return []
    # Evening out blurs draws that are exactly the same.
    repeats = [dependence for dependence in _strongest(grids, chance) if dependence.agreement == 1]
    return repeats or strongest


def _strongest(grids: list[NDArray[Any]], chance: float) -> list[Dependence]:
    candidates = [
        dependence
        for grid in grids
        for dependence in (*_agreements(grid, chance), *_fixed_offsets(grid, chance))
    ]
    ranked = sorted(candidates, key=lambda dependence: (dependence.agreement == 1, dependence.size))
    return list({dependence.between: dependence for dependence in ranked}.values())


def _evened(grid: NDArray[Any]) -> NDArray[np.intp]:
    """Classes that are equally common, so that a wrong distribution is not taken for dependence."""
    counts = np.bincount(grid.ravel(), minlength=CLASSES)
    if noise.chi_square_p(counts, np.full(CLASSES, counts.mean()), np.arange(CLASSES)) > 1e-6:
        return grid
    tie_breaks = np.random.default_rng(0).random(grid.size)
    ranks = np.lexsort((tie_breaks, grid.ravel())).argsort()
    return (ranks * CLASSES // grid.size).reshape(grid.shape)


def _agreements(grid: NDArray[np.intp], chance: float) -> Iterator[Dependence]:
    """Counts the equal pairs at every shift. Those pairs form chains, so each count is binomial."""
    calls, rows = grid.shape
    padded = (2 * calls, 2 * rows)
    power = sum(np.abs(np.fft.rfft2(grid == kind, padded)) ** 2 for kind in range(CLASSES))
    equal = np.rint(np.fft.irfft2(power, padded))
    by_call, by_row = np.mgrid[:calls, 1 - rows : rows]
    counts, pairs = equal[by_call, by_row], (calls - by_call) * (rows - np.abs(by_row))
    for between, apart, cells in (
        ("rows", by_row, (by_call == 0) & (by_row > 0)),
        ("calls", by_call, by_call > 0),
    ):
        if worst := _least_likely(counts[cells], pairs[cells], chance):
            at, size = worst
            yield Dependence(
                between, int(apart[cells][at]), counts[cells][at] / pairs[cells][at], size
            )


def _fixed_offsets(grid: NDArray[np.intp], chance: float) -> Iterator[Dependence]:
    """Rows that each add a constant to one random number agree no more often than others do."""
    offsets = (grid[:, 1:] - grid[:, :1]) % CLASSES
    counts = (offsets[..., None] == np.arange(CLASSES)).sum(0).ravel()
    if worst := _least_likely(counts, np.full(len(counts), len(grid)), chance):
        yield Dependence("rows", worst[0] // CLASSES + 1, None, worst[1])


def _least_likely(
    counts: NDArray[Any], trials: NDArray[Any], chance: float
) -> tuple[int, float] | None:
    """The count furthest from its mean and how far, of those that chance does not explain."""
    p = np.full(len(counts), 1 / CLASSES)
    tails = np.minimum(
        noise.chance_of_at_least(counts, trials, p), noise.chance_of_at_most(counts, trials, p)
    )
    sizes = np.abs(counts - trials * p) / np.sqrt(trials * p * (1 - p))
    sizes[2 * len(counts) * tails >= chance] = 0
    return (int(sizes.argmax()), float(sizes.max())) if sizes.any() else None
