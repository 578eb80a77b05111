"""The built-in rows, and the settings under which a check with no options tries them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from decodescope.sampling.reference import Floats
from decodescope.studies.sampler_check.cases import Case, make_case

_RANK = np.arange(20.0)
_PEAKED = 2 - 1.7 * np.log1p(_RANK)
_USUAL = {
    "peaked": _PEAKED,
    "flat": -0.013 * _RANK,
    "tied": np.repeat([3.0, 2.0, 1.5, 0.0, -1.0], 4),
    "masked": np.where(_RANK % 3 == 1, -np.inf, -0.31 * _RANK),
}
# Far apart in float32, and tied in float16.
_CLOSE = np.where(_RANK < 4, 12.003 - 0.002 * _RANK, 11 - 0.3 * _RANK)
_ONE_ALLOWED = np.where(_RANK == 0, -7.0, -np.inf)
_ALL_FOUR = {"temperature": 0.6, "top_k": 12, "top_p": 0.9, "min_p": 0.05}


def built_in_cases(settings: dict[str, list[Any]]) -> list[Case]:
    """The usual rows under these settings. With none, every check."""
    return [_case("", _USUAL, **settings)] if settings else list(_suite())


def _suite() -> Iterator[Case]:
    for usual in (
        {"temperature": 0.7, "top_k": 5},
        {"temperature": 1.3, "top_p": 0.8},
        {"temperature": 0.9, "min_p": 0.15},
        _ALL_FOUR,
    ):
        yield _case("settings", _USUAL, **usual)._replace(weight=4)
    yield _case("greedy", _USUAL | {"close": _CLOSE}, temperature=0)
    yield _case("greedy", _USUAL, **_ALL_FOUR | {"temperature": 0})
    yield from _mixed_batches()
    yield from _extremes()
    yield from _precision()
    yield _case(
        "penalties",
        _rows("peaked", "masked"),
        **_ALL_FOUR,
        repetition_penalty=1.3,
        presence_penalty=0.4,
        frequency_penalty=0.2,
    )
    yield from _shapes()


def _mixed_batches() -> Iterator[Case]:
    yield _case(
        "row_settings",
        _USUAL,
        temperature=[0.7, 1.5, 1.0, 0.5],
        top_k=[9, 6, 0, 3],
        top_p=[0.8, 1.0, 0.6, 0.97],
        min_p=[0.02, 0.0, 0.1, 0.3],
    )
    # One tensor beside three scalars, with the setting off in the first row.
    three = _rows("flat", "peaked", "masked")
    yield _case("row_settings", three, temperature=0.8, top_k=[0, 2, 7])
    yield _case("row_settings", three, top_k=10, top_p=[1.0, 0.5, 0.85])
    yield _case("row_settings", three, temperature=1.2, min_p=[0.0, 0.3, 0.1])
    # Only ties tell greedy from a tiny temperature.
    four = _rows("flat", "peaked", "masked", "tied")
    yield _case("mixed_greedy", four, temperature=[0, 0.8, 0, 0], top_k=6)
    yield _case("mixed_greedy", four, temperature=[1.2, 0, 0.7, 0], top_k=[4, 0, 8, 0])


def _extremes() -> Iterator[Case]:
    rows = _rows("peaked", "masked")
    yield _case("extremes", _rows("peaked", "flat"), temperature=0.01)
    yield _case("extremes", rows, temperature=1e-4)
    yield _case("extremes", rows, temperature=100)
    yield _case("extremes", rows, top_k=1)
    yield _case("extremes", rows, top_k=len(_RANK))
    yield _case("extremes", rows, top_k=1000)
    yield _case("extremes", rows, top_p=1e-6)
    yield _case("extremes", _rows("peaked", "tied"), min_p=1)
    yield _case("extremes", {"one allowed": _ONE_ALLOWED, "peaked": _PEAKED}, **_ALL_FOUR)


def _precision() -> Iterator[Case]:
    """Large logits overflow exp, and lose whole units in 16 bits."""
    slope = -0.37 * _RANK
    rows = {"large": 300.7 + slope, "very large": 1500.3 + slope, "very low": -300.2 + slope}
    yield _case("precision", rows)
    # Its rarest tokens lie between two random numbers of 16 bits.
    yield _case("precision", {"long tail": -0.6 * _RANK})._replace(weight=16)
    yield _case("precision", {"close": _CLOSE, "large": rows["large"]}, top_k=2)
    edges = {"just short of p": _first_three(0.8 - 1e-4), "just past p": _first_three(0.8 + 1e-4)}
    yield _case("precision", edges, top_p=0.8)


def _shapes() -> Iterator[Case]:
    """Spot checks of the shapes at which kernels take other paths."""
    for row, settings in (("peaked", _ALL_FOUR), ("tied", {"temperature": 0})):
        alone = _case("shapes", {"batch of one": _USUAL[row]}, **settings)
        yield alone._replace(spot_draws=200, is_repeated=False)
    wide = {"3,001 tokens": -np.linspace(0, 2, 3001)}
    for cut in ({}, {"top_k": 300}, {"top_k": 2000}, {"top_p": 0.9}):
        yield _case("shapes", wide, **cut)._replace(spot_draws=400)
    # The likeliest ids are the last, past 16 bits and past the last whole block.
    rising = -2.5 * np.log(np.arange(70_001, 0, -1.0))[None]
    last = make_case(["70,001 tokens"], rising, {"top_k": [40], "top_p": [0.9]})
    yield last._replace(check="shapes", spot_draws=30)


def _first_three(share: float) -> Floats:
    """Logits whose three likeliest tokens hold this probability."""
    rest = 0.6 ** _RANK[:-3]
    return np.log([*share * np.array([0.45, 0.32, 0.23]), *(1 - share) * rest / rest.sum()])


def _rows(*names: str) -> dict[str, Floats]:
    return {name: _USUAL[name] for name in names}


def _case(check: str, rows: dict[str, Floats], **settings: Any) -> Case:
    # Shuffled, since a sampler may be right only where ids and ranks agree.
    logits = np.random.default_rng(0).permuted(np.array(list(rows.values())), axis=1)
    lists = {name: one if isinstance(one, list) else [one] for name, one in settings.items()}
    return make_case(list(rows), logits, lists)._replace(check=check)
