"""The profiler's own figures about one token's distribution, on the host."""

import math
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from decodescope.session.records import CANDIDATES, DTYPES, HISTOGRAM_BINS, HISTOGRAM_FLOOR
from decodescope.worker.kernels.compiling import kernel
from decodescope.worker.kernels.rows import (
    SHORT_SUM,
    UNDERFLOW,
    Floats,
    Ints,
    block_maxima,
    exp,
    is_usable,
    largest,
    mass,
    value_of,
)

BINS_PER_NAT = HISTOGRAM_BINS / (-HISTOGRAM_FLOOR * math.log(10))
_LISTED = CANDIDATES[1]
_types: Any = numba
_FLOATS, _BYTES = _types.f4[::1], _types.u1[::1]
_SIGNATURE = _types.void(
    *(_FLOATS, _FLOATS, _BYTES, _types.i8),
    *(_types.i4[::1], _FLOATS, _types.f8),
    *(_types.from_dtype(DTYPES[table])[::1] for table in ("probes", "distributions")),
    _types.i8,
)


@kernel(sums=True)
def _sums(logits: Floats, top: np.float32, chosen: np.float32) -> tuple[float, float, int]:
    """Sums the weights, each weight times its logarithm, and the tokens above the chosen."""
    total, weighted, likelier = 0.0, 0.0, 0
    for start in range(0, len(logits), SHORT_SUM):
        part = logits[start : start + SHORT_SUM]
        own_total, own_weighted, own_likelier = np.float32(0), np.float32(0), np.int32(0)
        for at in range(len(part)):
            below = part[at] - top
            weight = exp(below)
            own_total += weight
            own_weighted += weight * (below if below > UNDERFLOW else UNDERFLOW)
            own_likelier = np.int32(own_likelier + (part[at] > chosen))
        total, weighted, likelier = (
            total + float(own_total),
            weighted + float(own_weighted),
            likelier + int(own_likelier),
        )
    return total, weighted, likelier


@kernel()
def _histogram(
    logits: Floats, allowed: NDArray[np.uint8], top: np.float32, log_total: float
) -> Ints:
    """The allowed tokens' bins, and then the masked ones'."""
    bins = np.empty(len(logits), np.uint8)
    slope, offset = np.float32(BINS_PER_NAT), np.float32(HISTOGRAM_BINS - log_total * BINS_PER_NAT)
    for at in range(len(logits)):
        place = (logits[at] - top) * slope + offset
        bins[at] = min(
            np.int32(place if place > 0 else np.float32(0)), np.int32(HISTOGRAM_BINS - 1)
        )
    for at in range(len(allowed)):
        bins[at] += np.uint8(0 if allowed[at] else HISTOGRAM_BINS)
    # Neighbours often share a bin, and each would have to wait for the last one's count.
    counts = np.zeros((8, 2 * HISTOGRAM_BINS), np.int32)
    whole = len(bins) // 8
    for eight in bins[: whole * 8].view(np.uint64):
        for lane in range(8):
            counts[lane, (eight >> np.uint64(8 * lane)) & np.uint64(255)] += 1
    for at in range(whole * 8, len(bins)):
        counts[0, bins[at]] += 1
    for lane in range(1, 8):
        for column in range(2 * HISTOGRAM_BINS):
            counts[0, column] += counts[lane, column]
    return np.asarray(counts[0])


@kernel()
def _weight_of(token: int, ids: Ints, weights: Floats) -> float:
    if not len(ids):
        return float(weights[token]) if len(weights) else 0.0
    place = np.int32(-1)
    for at in range(len(ids)):
        place = max(place, np.int32(at if ids[at] == token else -1))
    return float(weights[place]) if place >= 0 else 0.0


@kernel(_SIGNATURE)
def probe(
    logits: Floats,
    masked: Floats,
    allowed: NDArray[np.uint8],
    chosen: int,
    ids: Ints,
    weights: Floats,
    total: float,
    probes: NDArray[Any],
    distributions: NDArray[Any],
    row: int,
) -> None:
    """Fills in a row of both tables. With no mask, `allowed` is empty.

    `ids`, `weights` and `total` are the sampler's distribution.
    """
    figures, lists = probes[row], distributions[row]
    maxima = block_maxima(logits)
    if chosen < 0 or not is_usable(maxima.max()):
        return
    by_model = by_grammar = largest(logits, maxima, _LISTED)
    top = value_of(maxima.max())
    whole, weighted, likelier = _sums(logits, top, logits[chosen])
    log_whole, allowed_logprob = math.log(whole), 0.0
    if len(allowed):
        by_grammar = largest(masked, block_maxima(masked), _LISTED)
        if not len(by_grammar):
            return
        # From its own top, since all that is allowed may be too unlikely for the model's.
        best = masked[by_grammar[0]]
        among_allowed = math.log(_sums(masked, best, best)[0])
        allowed_logprob = min(float(best - top) + among_allowed - log_whole, 0.0)
    by_sampler = largest(weights, block_maxima(weights), _LISTED)
    if len(ids):
        by_sampler = ids[by_sampler]

    for which, listed in enumerate((by_model, by_grammar, by_sampler)):
        for at in range(_LISTED):
            # A short list is padded with a token that it has already.
            token = listed[min(at, len(listed) - 1)] if len(listed) else chosen
            lists["candidate_id"][which, at] = token
            lists["candidate_logprob"][which, at] = float(logits[token]) - top - log_whole
            lists["candidate_allowed"][which, at] = not len(allowed) or allowed[token] != 0
            lists["candidate_final_probability"][which, at] = (
                _weight_of(token, ids, weights) / total
            )
    counts, allowed_count = _histogram(logits, allowed, top, log_whole), 0
    for at in range(HISTOGRAM_BINS):
        lists["allowed_histogram"][at] = counts[at]
        lists["histogram"][at] = counts[at] + counts[HISTOGRAM_BINS + at]
        allowed_count += counts[at]

    figures["logprob"] = float(logits[chosen]) - top - log_whole
    figures["final_probability"] = _weight_of(chosen, ids, weights) / total
    figures["rank"] = likelier + 1
    figures["entropy"] = (log_whole - weighted / whole) / math.log(2)
    figures["allowed_count"] = allowed_count
    figures["allowed_logprob"] = allowed_logprob
    figures["wanted_id"] = -1 if lists["candidate_allowed"][0, 0] else by_model[0]
    figures["best_logprob"] = lists["candidate_logprob"][0, 0]
    figures["best_allowed_logprob"] = lists["candidate_logprob"][1, 0]
    figures["kept_count"] = np.count_nonzero(weights)
    figures["shift"] = 0


@kernel("Tuple((f8, b1))(f4[::1], i8[::1])")
def end_probability(logits: Floats, eos_ids: NDArray[np.int64]) -> tuple[float, bool]:
    """The model's probability of ending here, and whether that is its first choice."""
    top, one, ends = value_of(block_maxima(logits).max()), np.float32(1), logits[eos_ids]
    everything = np.float32(-np.inf)
    probability = mass(ends, top, one, everything) / mass(logits, top, one, everything)
    return probability, bool(np.count_nonzero(ends == top))
