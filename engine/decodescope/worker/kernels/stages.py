"""The loops of the sampler's stages, for a chain that runs them one at a time."""

import numpy as np
from numpy.typing import NDArray

from decodescope.worker.kernels.compiling import kernel
from decodescope.worker.kernels.rows import (
    Floats,
    Ints,
    at_least,
    block_maxima,
    exp,
    key_of,
    largest,
    value_of,
)
from decodescope.worker.kernels.sampler import nucleus_of, total_of


@kernel("void(f4[::1], i8[::1], i8, i8, f4, f4, f4)")
def penalise(
    logits: Floats,
    history: NDArray[np.int64],
    seen_from: int,
    counted_from: int,
    repetition: float,
    presence: float,
    frequency: float,
) -> None:
    """In place. A drafter's row may be too short for some of the history's ids."""
    is_seen = np.zeros(len(logits), np.bool_)
    for token in history[seen_from:]:
        if token < len(logits) and not is_seen[token]:
            logit = logits[token]
            logits[token] = logit / repetition if logit > 0 else logit * repetition
            is_seen[token] = True
    is_seen[:] = False
    for token in history[counted_from:]:
        if token < len(logits):
            logits[token] -= frequency + (0 if is_seen[token] else presence)
            is_seen[token] = True


@kernel("Tuple((i8[::1], i8[::1]))(i8[::1], i8)")
def repeats(window: NDArray[np.int64], least: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The token after each earlier match of the window's end, and the length of that match.

    This is the Z algorithm on the reversed window, so a long loop costs no more than other text.
    """
    backwards, size = window[::-1], len(window)
    matched = np.zeros(size, np.int64)
    tokens, lengths = np.empty(size, np.int64), np.empty(size, np.int64)
    box_start = box_end = count = 0
    for shift in range(1, size):
        length = min(matched[shift - box_start], box_end - shift) if shift < box_end else 0
        while shift + length < size and backwards[length] == backwards[shift + length]:
            length += 1
        matched[shift] = length
        if shift + length > box_end:
            box_start, box_end = shift, shift + length
        # In a loop every match is followed by the same token, and the first is the longest.
        is_known = (
            count and tokens[count - 1] == backwards[shift - 1] and length <= lengths[count - 1]
        )
        if length >= least and not is_known:
            tokens[count], lengths[count] = backwards[shift - 1], length
            count += 1
    return tokens[:count], lengths[:count]


@kernel("Tuple((i4[::1], f4))(f4[::1])")
def survey(logits: Floats) -> tuple[Ints, float]:
    """The blocks' maxima, and the largest logit, which is NaN if any is."""
    maxima = block_maxima(logits)
    return maxima, float(value_of(maxima.max()))


@kernel("Tuple((i4[::1], f4[::1], Tuple((i4[::1], f4))))(i4[::1], f4[::1], i4[::1])")
def gather(ids: Ints, logits: Floats, places: Ints) -> tuple[Ints, Floats, tuple[Ints, float]]:
    """The ids and logits at these places, and their survey. With no ids, a place is an id."""
    kept = logits[places]
    return ids[places] if len(ids) else places, kept, survey(kept)


@kernel("Tuple((f4[::1], Tuple((i4[::1], f4))))(f4[::1], f4)")
def divide(logits: Floats, temperature: float) -> tuple[Floats, tuple[Ints, float]]:
    scaled = logits / temperature
    return scaled, survey(scaled)


@kernel("i4[::1](f4[::1], i4[::1], i8)")
def top(logits: Floats, maxima: Ints, count: int) -> Ints:
    return largest(logits, maxima, count)


@kernel("i4[::1](f4[::1], i4[::1], f4)")
def reaching(logits: Floats, maxima: Ints, floor: float) -> Ints:
    return at_least(logits, maxima, int(key_of(np.float32(floor).view(np.int32))))[0]


@kernel("f8(f4[::1], f4)", sums=True)
def deviation(logits: Floats, peak: float) -> float:
    """The standard deviation of those that are not masked."""
    count = total = squares = 0.0
    for at in range(len(logits)):
        is_left = logits[at] > -np.inf
        below = np.float64(logits[at] - peak if is_left else np.float32(0))
        count += is_left
        total += below
        squares += below * below
    return float(np.sqrt(max(0.0, squares / count - (total / count) ** 2)))


@kernel("Tuple((f4[::1], f8))(f4[::1], f4)")
def weigh(logits: Floats, peak: float) -> tuple[Floats, float]:
    weights = np.empty_like(logits)
    for at in range(len(logits)):
        weights[at] = exp(logits[at] - peak)
    return weights, total_of(weights)


@kernel("i4[::1](f4[::1], f4, f8)", sums=True)
def typical(logits: Floats, peak: float, share: float) -> Ints:
    """The places whose surprise is nearest the entropy, up to the one that crosses the share."""
    weights, total = weigh(logits, peak)
    mean = 0.0
    for at in range(len(logits)):
        mean += float(weights[at] * (logits[at] - peak)) if weights[at] > 0 else 0.0
    keys, centre = np.empty(len(logits), np.int32), np.float32(peak + mean / total)
    for at in range(len(logits)):
        keys[at] = key_of(np.float32(-abs(logits[at] - centre)).view(np.int32))
    return nucleus_of(np.arange(len(keys), dtype=np.int32), keys, weights, share * total)
