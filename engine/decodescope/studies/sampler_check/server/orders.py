"""Tells the order of a sampler's stages from outside, given only its likeliest tokens' logprobs."""

import math
from itertools import islice, permutations, product

import numpy as np

from decodescope.sampling.reference import Floats, stage_counts, weights
from decodescope.sampling.samplers import SAMPLER_STAGES, SamplerRule, SamplingParams

Order = tuple[str, ...]
# Only in these pairs does it matter which comes first.
_PAIRS = (
    ("temperature", "top_p"),
    ("temperature", "min_p"),
    ("top_k", "top_p"),
    ("min_p", "top_p"),
)
_GRID = {
    "temperature": (0.3, 0.5, 0.7, 1.5, 2.0),
    "top_k": (2, 3, 4, 6, 8),
    "top_p": (0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9),
    "min_p": (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7),
}
# A server's logits move a little from one request to the next, and no cut-off may be so close.
_WOBBLE = 0.03
_MAX_TAIL, _LONG_TAIL = 2000, 100_000
_TELLS_APART = 0.05
_OFF = SamplingParams()


def with_tail(logprobs: Floats) -> Floats:
    """The tokens that are not listed hold the rest, in as few as they can."""
    rest, last = 1 - np.exp(logprobs).sum(), math.exp(logprobs[-1]) * (1 - _WOBBLE)
    count = min(max(1, math.ceil(rest / last)), _MAX_TAIL)
    return np.append(logprobs, np.full(count, math.log(min(max(rest, 1e-30) / count, last))))


def orders_from(usual: Order) -> list[Order]:
    """Every order, the nearest to the usual one first."""

    def swaps(order: Order) -> int:
        places = [usual.index(stage) for stage in order]
        return sum(early > late for at, early in enumerate(places) for late in places[at:])

    return sorted(permutations(SAMPLER_STAGES), key=swaps)


def settings_that_reveal_order(
    logprobs: Floats, stages: set[str], max_top_k: int, usual: Order
) -> list[SamplingParams]:
    """For each pair of these stages, the settings under which its two orders differ most."""
    rows: list[SamplingParams] = []
    wide = SamplingParams(top_k=max_top_k)._asdict()
    for pair in _PAIRS:
        if not stages.issuperset(pair):
            continue
        tried = [
            SamplingParams._make((wide | dict(zip(pair, values, strict=True))).values())
            for values in product(*(_GRID[stage] for stage in pair))
        ]
        others = tuple(stage for stage in SAMPLER_STAGES if stage not in pair)
        orders: list[Order] = [others + pair, others + pair[::-1]]
        distances = [_tvd_between(logprobs, params, orders) for params in tried]
        telling = (tried[at] for at in np.argsort(distances)[::-1] if distances[at] >= _TELLS_APART)
        safe = (
            params
            for params in telling
            if _is_steady(logprobs, params, [*orders, usual])
            and is_predictable(logprobs, params, usual)
        )
        rows += islice(safe, 1)
    # Else a sampler that ignores a cut-off would pass, as one that applies it too early to bite.
    every_order = orders_from(usual)
    for stage in sorted(stages & {"top_p", "min_p"}):
        tried = [SamplingParams._make((wide | {stage: value}).values()) for value in _GRID[stage]]
        biting = (
            params
            for params in [*rows, *tried]
            if _least_cut(logprobs, params, stage, every_order) >= _TELLS_APART
            and _is_steady(logprobs, params, [usual])
            and is_predictable(logprobs, params, usual)
        )
        rows += islice(biting, 1)
    return list(dict.fromkeys(rows))


def is_predictable(logprobs: Floats, params: SamplingParams, order: Order) -> bool:
    """Whether the same tokens are left, however the unlisted ones share their probability."""
    rest = max(1 - np.exp(logprobs).sum(), 1e-30) / _LONG_TAIL
    spread_out = np.append(logprobs, np.full(_LONG_TAIL, min(math.log(rest), logprobs[-1])))
    return _left(spread_out, params, order) == _left(with_tail(logprobs), params, order)


def undecided_pairs(fitting: list[Order]) -> list[tuple[str, str]]:
    """The pairs of stages that come in both orders among the orders that fit."""
    return [
        (first, second)
        for first, second in _PAIRS
        if len({order.index(first) < order.index(second) for order in fitting}) > 1
    ]


def _left(ranked: Floats, params: SamplingParams, order: Order) -> int:
    return min(stage_counts(ranked, params, SamplerRule(order, "exact")).values())


def _tvd_between(logprobs: Floats, params: SamplingParams, orders: list[Order]) -> float:
    """The TVD between the distributions that the two orders give."""
    ranked = with_tail(logprobs)
    fewer, more = sorted(_left(ranked, params, order) for order in orders)
    held = weights(ranked, params.temperature).cumsum()
    distance = 1 - held[fewer - 1] / held[more - 1]
    # One token alone would show nothing of the draw, so it is the last resort.
    return min(float(distance), 1 if fewer > 1 else _TELLS_APART)


def _least_cut(logprobs: Floats, params: SamplingParams, stage: str, orders: list[Order]) -> float:
    """The probability that the stage removes, in the orders that hide it best."""
    ranked, without = with_tail(logprobs), params._replace(**{stage: getattr(_OFF, stage)})
    held = weights(ranked, params.temperature).cumsum()
    most = max(_left(ranked, params, order) for order in orders)
    fewest = min(_left(ranked, without, order) for order in orders)
    return float(1 - held[most - 1] / held[fewest - 1])


def _is_steady(logprobs: Floats, params: SamplingParams, orders: list[Order]) -> bool:
    """Whether the same tokens are left if the cut-offs move a little."""
    ranked = with_tail(logprobs)
    for order in orders:
        left = _left(ranked, params, order)
        for factor in (1 - _WOBBLE, 1 + _WOBBLE):
            top_p = params.top_p * factor if params.top_p < 1 else 1
            if (
                _left(ranked, params._replace(top_p=top_p, min_p=params.min_p / factor), order)
                != left
            ):
                return False
        if left < len(ranked) and ranked[left - 1] - ranked[left] < _WOBBLE:
            return False
    return True
