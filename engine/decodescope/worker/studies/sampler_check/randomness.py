"""Checks a sampler's random numbers, on flat rows with every setting off."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from decodescope.formatting import format_percent
from decodescope.sampling.samplers import SamplingParams
from decodescope.studies.sampler_check.checks import failed_check, passed_check, skipped_check
from decodescope.studies.sampler_check.contract import CheckResult
from decodescope.studies.sampler_check.judging.causes import NEIGHBOURS
from decodescope.studies.sampler_check.judging.independence import (
    CLASSES,
    Dependence,
    dependences,
)
from decodescope.worker.studies.sampler_check.drawing import Drawer

# Calls and rows. Many short calls show patterns in time, and a few long ones streams that repeat.
_GRIDS = ((512, 16), (4, 4500))
_GRID_SECONDS = 1.0
_COMPARED_ROWS = 512
# A GPU may add in another order each time, which moves a rare draw to the next token.
_MAX_CHANGED = 0.01


def check_independence(drawer: Drawer) -> list[CheckResult]:
    grids = [_grid(drawer, calls, rows) for calls, rows in _GRIDS]
    by_axis = {dependence.between: dependence for dependence in dependences(grids)}
    tried = f"{sum(grid.size for grid in grids):,} draws in {sum(map(len, grids)):,} calls."
    checks = []
    for between, other in (("rows", "calls"), ("calls", "rows")):
        name = f"{between}_independent"
        if between in by_axis:
            checks.append(failed_check(name, *_describe(by_axis[between], other in by_axis)))
        elif by_axis:
            checks.append(skipped_check(name, f"It needs independent {other}."))
        else:
            checks.append(passed_check(name, tried))
    return checks


def check_seeds(drawer: Drawer, seed: int) -> Iterator[CheckResult]:
    flat = torch.zeros(_COMPARED_ROWS, CLASSES)
    first = _from_the_start(drawer, seed, flat)
    changed = np.mean(first != _from_the_start(drawer, seed, flat))
    if changed > _MAX_CHANGED:
        detail = f"{format_percent(changed)} of the tokens changed under the same seed."
        yield failed_check("same_seed", detail, "the same seed does not repeat")
        for name in ("other_seed", "neighbours"):
            yield skipped_check(name, "It needs a seed that repeats.")
        return
    yield passed_check("same_seed", f"{first.size:,} draws came again.")
    yield _other_seeds(drawer, seed, flat, first)
    yield _neighbours(drawer, seed, flat, first)


def _other_seeds(drawer: Drawer, seed: int, flat: Tensor, first: NDArray[Any]) -> CheckResult:
    if len(np.unique(first)) == 1:
        return skipped_check("other_seed", "Every draw was the same token.")
    # Several, since rows that share a random number often agree under two seeds by chance.
    for step in range(1, 5):
        changed = np.mean(first != _from_the_start(drawer, (seed + step) % 2**64, flat))
        if changed > _MAX_CHANGED:
            return passed_check("other_seed", f"{format_percent(changed)} of the tokens changed.")
    return failed_check(
        "other_seed",
        "Five seeds gave the same tokens.",
        "the seed is ignored: another gives the same tokens",
    )


def _neighbours(drawer: Drawer, seed: int, flat: Tensor, first: NDArray[Any]) -> CheckResult:
    """Every other row gets new logits. Nothing is cut, so no draw is rejected and made again."""
    for parity in (0, 1):
        mixed = torch.randn(flat.shape, generator=torch.Generator().manual_seed(parity))
        mixed[parity::2] = flat[parity::2]
        changed = np.mean((first != _from_the_start(drawer, seed, mixed))[:, parity::2])
        if changed > _MAX_CHANGED:
            detail = f"{format_percent(changed)} of rows' tokens changed with other rows' logits."
            return failed_check("neighbours", detail, NEIGHBOURS)
    return passed_check("neighbours", "No row followed the other rows' logits.")


def _from_the_start(drawer: Drawer, seed: int, logits: Tensor) -> NDArray[Any]:
    """The tokens of a run's first calls."""
    drawer.restart(seed)
    return np.array([_tokens(drawer, logits) for _ in range(3)])


def _grid(drawer: Drawer, calls: int, rows: int) -> NDArray[Any]:
    flat, deadline = torch.zeros(rows, CLASSES), time.monotonic() + _GRID_SECONDS
    grid: list[NDArray[Any]] = []
    while len(grid) < calls and (len(grid) < max(2, calls / 16) or time.monotonic() < deadline):
        grid.append(_tokens(drawer, flat))
    return np.array(grid)


def _tokens(drawer: Drawer, logits: Tensor) -> NDArray[Any]:
    return drawer.call(logits.to(drawer.device), SamplingParams()._asdict()).cpu().numpy().copy()


def _describe(dependence: Dependence, is_one_of_two: bool) -> tuple[str, str]:
    """The evidence, and the cause."""
    whose = "" if is_one_of_two else f" of the {dependence.between}"
    related = f"the random numbers{whose} are not independent"
    if dependence.agreement is None:
        return f"Rows {dependence.apart:,} apart kept one offset from call to call.", related
    detail = (
        f"Draws of {dependence.between} {dependence.apart:,} apart agreed "
        f"{format_percent(dependence.agreement)} of the time, where chance gives "
        f"{format_percent(1 / CLASSES)}."
    )
    if dependence.agreement < 1:
        return detail, related
    if dependence.apart > 1:
        return detail, f"the random numbers repeat every {dependence.apart:,} {dependence.between}"
    if dependence.between == "rows":
        return detail, "the rows share one random number"
    return detail, "each call uses the random numbers of the call before"
