"""The grammar's mask and our sampler, on the host."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decodescope.worker.kernels.compiling import kernel
from decodescope.worker.kernels.rows import (
    BLOCK,
    LOWEST,
    Floats,
    Ints,
    at_least,
    block_maxima,
    exp,
    is_usable,
    key_of,
    largest,
    mass,
    value_of,
)

# For a row whose logits hold NaN or leave nothing to draw.
NO_TOKEN = -1
_TINY = float(np.finfo(np.float32).tiny)
# Temperature, top-k, top-p and min-p, and then the place of each in the order.
Settings = tuple[float, float, float, float, float, float, float, float]
_SETTINGS = "UniTuple(f8, 8)"
_BITS_OF_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little").view(np.uint64)


@kernel("Tuple((u1[:, ::1], f4[:, ::1]))(f4[:, ::1], u1[:, ::1])")
def apply_masks(logits: Floats, masks: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], Floats]:
    """From one bit a token: 1 for each allowed token, and the logits with the rest at −inf."""
    allowed, masked = np.empty(logits.shape, np.uint8), np.empty_like(logits)
    spread = np.empty(masks.shape[1], np.uint64)
    flags = spread.view(np.uint8)
    for row in range(len(logits)):
        for byte in range(len(spread)):
            spread[byte] = _BITS_OF_BYTE[masks[row, byte]]
        for at in range(logits.shape[1]):
            allowed[row, at] = flags[at]
        for at in range(logits.shape[1]):
            # Added, so that NaN under the mask still shows.
            masked[row, at] = logits[row, at] + np.float32(0 if flags[at] else -np.inf)
    return allowed, masked


@kernel()
def _weights(logits: Floats, ids: Ints, top: np.float32, scale: np.float32) -> Floats:
    weights = np.empty(len(ids), np.float32)
    for at in range(len(ids)):
        weights[at] = logits[ids[at]]
    for at in range(len(ids)):
        weights[at] = exp((weights[at] - top) * scale)
    return weights


@kernel(sums=True)
def total_of(weights: Floats) -> float:
    total = 0.0
    for at in range(len(weights)):
        total += weights[at]
    return total


@kernel(sums=True)
def _nucleus_floor(keys: Ints, weights: Floats, wanted: float) -> tuple[int, float]:
    """The highest key such that the tokens which reach it hold the wanted mass, and the mass of
    those above it.
    """
    low, high, above = int(keys.min()), int(keys.max()), 0.0
    while low < high:
        middle, held = np.int32((low + high + 1) >> 1), 0.0
        for at in range(len(keys)):
            held += weights[at] * np.float32(keys[at] >= middle)
        if held >= wanted:
            low = int(middle)
        else:
            high, above = int(middle) - 1, held
    return low, above


@kernel()
def nucleus_of(ids: Ints, keys: Ints, weights: Floats, wanted: float) -> Ints:
    """The ids of the highest keys, up to the one whose weight crosses the wanted mass.

    They stay in their order, and of equal keys the earlier comes first. `ids` is overwritten.
    """
    floor, held = _nucleus_floor(keys, weights, wanted)
    count = 0
    for at in range(len(ids)):
        ids[count] = ids[at]
        count += keys[at] > floor
        if keys[at] == floor and (held < wanted or not held):
            held += weights[at]
            count += 1
    return ids[:count]


@kernel()
def _key_below(top: np.float32, distance: float) -> Any:
    return np.int64(key_of(np.float32(top + distance if distance < 0 else top).view(np.int32)))


@kernel(f"Tuple((i4[::1], f4[::1], f8))(f4[::1], {_SETTINGS})")
def distribution(logits: Floats, settings: Settings) -> tuple[Ints, Floats, float]:
    """The ids that are left, their weights, and the sum of those.

    After top-k the ids come likeliest first, and otherwise in their own order. With no stage that
    drops any, there are no ids, and a weight for every token. An unusable row has neither.
    """
    temperature, top_k, top_p, min_p, temperature_at, top_k_at, top_p_at, min_p_at = settings
    maxima = block_maxima(logits)
    top_key = maxima.max()
    if not is_usable(top_key):
        return np.empty(0, np.int32), np.empty(0, np.float32), 0.0
    if temperature == 0:
        return largest(logits, maxima, 1), np.ones(1, np.float32), 1.0
    top, temperature = value_of(top_key), max(temperature, _TINY)
    scale, has_top_k = np.float32(1 / temperature), 0 < top_k < len(logits)
    if not has_top_k and top_p == 1 and min_p == 0:
        weights = np.empty_like(logits)
        for at in range(len(logits)):
            weights[at] = exp((logits[at] - top) * scale)
        return np.empty(0, np.int32), weights, total_of(weights)

    # Every stage keeps the likeliest tokens, so each only raises a floor or shortens a list.
    floor = LOWEST
    if min_p > 0:
        floor = _key_below(top, math.log(min_p) * (temperature if temperature_at < min_p_at else 1))
    # What top-p sees depends on the stages before it.
    seen_temperature = temperature if temperature_at < top_p_at else 1.0
    seen_scale = np.float32(1 / seen_temperature)
    seen_floor = value_of(floor if min_p_at < top_p_at else LOWEST)
    if has_top_k:
        ids = largest(logits, maxima, int(top_k))
        count = len(ids)
        if top_p < 1:
            seen = logits[ids] if top_k_at < top_p_at else logits
            wanted, held, count = top_p * mass(seen, top, seen_scale, seen_floor), 0.0, 0
            # The token that crosses top-p stays.
            while count < len(ids) and (held < wanted or not count):
                held += float(exp((logits[ids[count]] - top) * seen_scale))
                count += 1
        while logits[ids[count - 1]] < value_of(floor):
            count -= 1
        ids = ids[:count]
    elif top_p < 1:
        whole = mass(logits, top, seen_scale, seen_floor)
        # All the tokens below this together hold less than top-p may drop.
        lightest = math.log((1 - top_p) * whole / len(logits)) * seen_temperature
        ids, keys = at_least(logits, maxima, max(floor, _key_below(top, lightest)))
        ids = nucleus_of(ids, keys, _weights(logits, ids, top, seen_scale), top_p * whole)
    else:
        ids, _ = at_least(logits, maxima, floor)
    weights = _weights(logits, ids, top, scale)
    return ids, weights, total_of(weights)


@kernel("i8(i4[::1], f4[::1], f8, f8)")
def pick(ids: Ints, weights: Floats, total: float, uniform: float) -> int:
    """By inverse CDF, in float64, since a float32 sum would round the tail away."""
    left, start = uniform * total, 0
    while start + 4 * BLOCK < len(weights):
        held = total_of(weights[start : start + 4 * BLOCK])
        if held > left:
            break
        left, start = left - held, start + 4 * BLOCK
    chosen = start
    while chosen < len(weights) - 1 and weights[chosen] <= left:
        left, chosen = left - weights[chosen], chosen + 1
    # Rounding can carry it past the last token that has any weight.
    while 0 <= chosen < len(weights) and not weights[chosen]:
        chosen -= 1
    if not total > 0:
        return NO_TOKEN
    return int(ids[chosen]) if len(ids) else chosen


@kernel(f"i8[::1](f4[:, ::1], {_SETTINGS}, f8[::1])")
def sample(logits: Floats, settings: Settings, uniforms: NDArray[np.float64]) -> NDArray[np.int64]:
    tokens = np.empty(len(logits), np.int64)
    for row in range(len(logits)):
        ids, weights, total = distribution(logits[row], settings)
        tokens[row] = pick(ids, weights, total, uniforms[row])
    return tokens
