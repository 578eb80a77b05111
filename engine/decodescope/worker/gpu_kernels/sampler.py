"""The grammar's mask and our sampler, each as one launch. They follow `kernels/sampler.py`.

Nothing is sorted. Every stage keeps the likeliest tokens, so together they come down to one rank,
the cut, which is found by bisection among a few candidates.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from decodescope.worker.gpu_kernels.rows import (
    ABOVE_ALL,
    BELOW_ALL,
    HIGHEST,
    ID_BITS,
    LOWEST,
    MOST_TILES,
    id_in,
    is_usable,
    key_in,
    key_of,
    lane_ranks,
    rank_of,
    read,
    tiling,
    value_of,
    weight_of,
)
from decodescope.worker.kernels import sampler as host

_NO_TOKEN = tl.constexpr(host.NO_TOKEN)
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
# A row's settings are these four, and from _PLACES on, the place of each in the order.
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _PLACES = map(tl.constexpr, range(5))
_MASK_TILE = 2048
# Each of these passes over the row halves the range of logits in which top-p's cut can lie.
_NARROWINGS = tl.constexpr(4)
# So few candidates are compared each with each, which is quicker than a bisection.
_FEW = tl.constexpr(128)


def apply_masks(logits: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """From one bit a token: whether each is allowed, and the logits with the rest at −inf."""
    logits, (rows, width) = logits.contiguous(), logits.shape
    allowed, masked = torch.empty_like(logits, dtype=torch.bool), torch.empty_like(logits)
    _apply_masks[rows, triton.cdiv(width, _MASK_TILE)](
        logits, masks, allowed, masked, width, masks.stride(0), _MASK_TILE
    )
    return allowed, masked


def greedy(logits: Tensor) -> Tensor:
    rows, width = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.long)
    _greedy[(rows,)](logits.contiguous(), tokens, width, **tiling(width))
    return tokens


def sample(
    logits: Tensor, settings: Tensor, uniforms: Tensor, probabilities: Tensor | None = None
) -> Tensor:
    """The tokens. `probabilities`, if given, is filled with what they were drawn from.

    `settings` has the host kernel's eight numbers for each row, and like `uniforms` is float64.
    """
    logits, (rows, width) = logits.contiguous(), logits.shape
    tokens = logits.new_empty(rows, dtype=torch.long)
    _sample[(rows,)](
        logits,
        settings,
        uniforms,
        tokens,
        torch.empty_like(logits) if probabilities is None else probabilities,
        width,
        settings.stride(0),
        uniforms.stride(0),
        int(probabilities is not None),
        **tiling(width),
    )
    return tokens


@triton.jit
def _apply_masks(
    logits: tl.tensor,
    masks: tl.tensor,
    allowed: tl.tensor,
    masked: tl.tensor,
    width: tl.tensor,
    mask_stride: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside, places = ids < width, row * width + ids
    own_bytes = tl.load(masks + row * mask_stride + (ids >> 3), mask=inside, other=0)
    flags = ((own_bytes.to(tl.int32) >> (ids & 7)) & 1) != 0
    tl.store(allowed + places, flags, mask=inside)
    # Added, so that NaN under the mask still shows.
    values = tl.load(logits + places, mask=inside) + tl.where(flags, 0.0, -float("inf"))
    tl.store(masked + places, values, mask=inside)


@triton.jit
def _greedy(logits: tl.tensor, tokens: tl.tensor, width: tl.tensor, TILE: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64)
    best = tl.max(lane_ranks(logits + index * width, width, TILE))
    tl.store(tokens + index, tl.where(is_usable(key_in(best)), id_in(best), _NO_TOKEN))


@triton.jit(
    do_not_specialize=["settings_stride", "uniforms_stride", "wants_probabilities"],
    do_not_specialize_on_alignment=["settings"],
)
def _sample(
    logits: tl.tensor,
    settings: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    probabilities: tl.tensor,
    width: tl.tensor,
    settings_stride: tl.tensor,
    uniforms_stride: tl.tensor,
    wants_probabilities: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    index, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    row, output = logits + index * width, probabilities + index * width
    # Until the probabilities are written, their row holds the candidates' ids.
    candidates = output.to(tl.pointer_type(tl.int32))
    first = settings + index * settings_stride
    is_greedy = tl.load(first + _TEMPERATURE) == 0
    temperature = tl.where(is_greedy, 1.0, tl.maximum(tl.load(first + _TEMPERATURE), _TINY))
    top_k = tl.where(is_greedy, 1.0, tl.load(first + _TOP_K))
    top_p, min_p = tl.load(first + _TOP_P), tl.load(first + _MIN_P)
    places = first + _PLACES
    temperature_at, top_k_at = tl.load(places + _TEMPERATURE), tl.load(places + _TOP_K)
    top_p_at, min_p_at = tl.load(places + _TOP_P), tl.load(places + _MIN_P)
    uniform = tl.load(uniforms + index * uniforms_stride)

    maxima = key_in(lane_ranks(row, width, TILE))
    top_key = tl.max(maxima)
    top, scale = value_of(top_key), (1.0 / temperature).to(tl.float32)
    token, cut = tl.full([], _NO_TOKEN, tl.int32), tl.full([], HIGHEST, tl.int64) << ID_BITS
    has_top_k = (top_k > 0) & (top_k < width)
    if is_usable(top_key):
        # The log of a min-p of 0 gives a floor below every token that is not masked.
        distance = tl.log(min_p) * tl.where(temperature_at < min_p_at, temperature, 1.0)
        floor = tl.maximum(_key_below(top, distance), LOWEST + 1)
        cut = floor.to(tl.int64) << ID_BITS
        # What top-p sees depends on the stages before it.
        seen_temperature = tl.where(temperature_at < top_p_at, temperature, 1.0)
        seen_scale = (1.0 / seen_temperature).to(tl.float32)
        seen_floor = tl.where(min_p_at < top_p_at, floor, LOWEST + 1)
        sees_top_k, whole = has_top_k & (top_k_at < top_p_at), tl.zeros([], tl.float64)
        if (top_p < 1) & (sees_top_k == 0):
            whole = _mass(row, width, top, seen_scale, seen_floor, TILE)
        if has_top_k:
            least = _key_reached_by(maxima, 1.0, top_k, 1.5 * top_k, LOWEST + 1, top_key)
            count = _gather(row, width, least, HIGHEST, candidates, TILE)
            # With a scale of zero each token weighs 1, and so is counted.
            kth = _crossing(row, candidates, count, BELOW_ALL, top, 0.0, 0.0, top_k, TILE // 8)
            cut = tl.maximum(cut, kth)
            if top_p < 1:
                seen = tl.maximum(kth, seen_floor.to(tl.int64) << ID_BITS)
                share = tl.where(sees_top_k, top_p, 0.0)
                nucleus = _crossing(
                    row, candidates, count, seen, top, seen_scale, share, top_p * whole, TILE // 8
                )
                cut = tl.maximum(cut, nucleus)
            # After top-k the host draws with the likeliest first, and a seed must draw the same.
            token = id_in(
                _crossing(row, candidates, count, cut, top, scale, uniform, 0.0, TILE // 8)
            )
        elif top_p < 1:
            # All the tokens below this together hold less than top-p may drop.
            lightest = tl.log((1 - top_p) * whole / width) * seen_temperature
            low = tl.maximum(_key_below(top, lightest), floor)
            cut = _nucleus_cut(row, width, maxima, low, seen_scale, top_p * whole, candidates, TILE)

    if (wants_probabilities != 0) | (has_top_k == 0):
        tiles, sums = tl.arange(0, MOST_TILES), tl.zeros([MOST_TILES], tl.float32)
        for start in tl.range(0, width, TILE, loop_unroll_factor=2):
            held = tl.sum(_kept(row, start + lanes, width, cut, top, scale))
            sums = tl.where(tiles == start // TILE, held, sums)
        total = tl.sum(sums.to(tl.float64)).to(tl.float32)
        if (total > 0) & (has_top_k == 0):
            tile, within = _pick(sums, tiles, uniform)
            lane, _ = _pick(_kept(row, tile * TILE + lanes, width, cut, top, scale), lanes, within)
            token = tile * TILE + lane
        if wants_probabilities != 0:
            tl.debug_barrier()
            inverse = tl.where(total > 0, 1.0 / total, 0.0)
            for start in tl.range(0, width, TILE, loop_unroll_factor=2):
                weights = _kept(row, start + lanes, width, cut, top, scale)
                tl.store(output + start + lanes, weights * inverse, mask=start + lanes < width)
    tl.store(tokens + index, token)


@triton.jit
def _key_below(top: tl.tensor, distance: tl.tensor) -> tl.tensor:
    return key_of(tl.where(distance < 0, top + distance, top).to(tl.float32))


@triton.jit
def _kept(
    row: tl.tensor,
    ids: tl.tensor,
    width: tl.tensor,
    cut: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    """The weights of the tokens that reach the cut. A GPU compares 32 bits quicker than 64."""
    values = read(row, ids, width)
    floor = key_in(cut) + (ids > id_in(cut)).to(tl.int32)
    return tl.where(key_of(values) >= floor, weight_of(values, top, scale), 0.0)


@triton.jit
def _mass(
    row: tl.tensor,
    width: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    floor: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Weighs the tokens whose keys reach the floor. A lane's short sum loses little in float32."""
    lanes, sums = tl.arange(0, TILE), tl.zeros([TILE], tl.float32)
    for start in tl.range(0, width, TILE, loop_unroll_factor=2):
        values = read(row, start + lanes, width)
        sums += tl.where(key_of(values) >= floor, weight_of(values, top, scale), 0.0)
    return tl.sum(sums.to(tl.float64))


@triton.jit
def _key_reached_by(
    maxima: tl.tensor,
    weights: tl.tensor,
    least: tl.tensor,
    enough: tl.tensor,
    low_key: tl.tensor,
    top_key: tl.tensor,
) -> tl.tensor:
    """A key above which the lanes' best tokens alone weigh `least`, and if it can be, under
    `enough`. That needs no pass over the row. If they weigh too little, it is `low_key`.
    """
    low, high = tl.cast(low_key, tl.int64), top_key.to(tl.int64)
    while low < high:
        middle = (low + high + 1) >> 1
        held = tl.sum(tl.where(maxima >= middle.to(tl.int32), weights, 0.0))
        low = tl.where(held >= least, middle, low)
        high = tl.where(held < least, middle - 1, tl.where(held < enough, middle, high))
    return low.to(tl.int32)


@triton.jit
def _gather(
    row: tl.tensor,
    width: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    candidates: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Lists the ids whose keys are from `low` to `high`, and gives their number."""
    lanes, counts = tl.arange(0, TILE), tl.zeros([TILE], tl.int32)
    # Counting first lets each lane write to a part of its own, after one running sum.
    for start in tl.range(0, width, TILE, loop_unroll_factor=2):
        keys = key_of(read(row, start + lanes, width))
        counts += ((keys >= low) & (keys <= high)).to(tl.int32)
    places = tl.cumsum(counts, 0) - counts
    for start in tl.range(0, width, TILE, loop_unroll_factor=2):
        keys = key_of(read(row, start + lanes, width))
        is_wanted = (keys >= low) & (keys <= high)
        tl.store(candidates + places, start + lanes, mask=is_wanted)
        places += is_wanted.to(tl.int32)
    tl.debug_barrier()
    return tl.sum(counts)


@triton.jit
def _nucleus_cut(
    row: tl.tensor,
    width: tl.tensor,
    maxima: tl.tensor,
    low: tl.tensor,
    scale: tl.tensor,
    wanted: tl.tensor,
    candidates: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The rank, from the key `low` up, of the token that crosses the wanted mass."""
    high, above = tl.max(maxima), tl.zeros([], tl.float64)
    top = value_of(high)
    weights = weight_of(value_of(maxima), top, scale)
    # The margin is for the rounding of float32 sums.
    least, whole = wanted * (1 + 1e-5), tl.sum(tl.where(maxima >= low, weights, 0.0))
    if whole >= least:
        low = _key_reached_by(maxima, weights, least, 0.75 * least + 0.25 * whole, low, high)
    if tl.sum((maxima >= low).to(tl.int32)) > TILE // 4:
        for _ in range(_NARROWINGS):
            middle = key_of(value_of(low) * 0.5 + value_of(high) * 0.5)
            if (middle > low) & (middle <= high):
                held = _mass(row, width, top, scale, middle, TILE)
                low = tl.where(held >= wanted, middle, low)
                high = tl.where(held >= wanted, high, middle - 1)
                above = tl.where(held >= wanted, above, held)
    count = _gather(row, width, low, high, candidates, TILE)
    rank = _crossing(row, candidates, count, BELOW_ALL, top, scale, 0.0, wanted - above, TILE // 8)
    # With no candidate, min-p has left less than top-p wants.
    return tl.where(count > 0, rank, low.to(tl.int64) << ID_BITS)


@triton.jit
def _crossing(
    row: tl.tensor,
    candidates: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    share: tl.tensor,
    amount: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Going down the candidates that reach the floor, the rank at which their weight first comes
    to this share of it all, plus this amount. If it never does, the last one's rank.
    """
    if count <= _FEW:
        slots = tl.arange(0, _FEW)
        ids = tl.load(candidates + slots, mask=slots < count, other=0)
        values = tl.load(row + ids)
        ranks = rank_of(values, ids)
        counted = (slots < count) & (ranks >= floor)
        weights = tl.where(counted, weight_of(values, top, scale), 0.0).to(tl.float64)
        ends = tl.sum(tl.where(ranks[None, :] >= ranks[:, None], weights[None, :], 0.0), 1)
        is_past = counted & (ends >= share * tl.max(ends) + amount)
        low = tl.max(tl.where(is_past, ranks, tl.min(tl.where(counted, ranks, ABOVE_ALL))))
    else:
        whole, low, _ = _split(row, candidates, count, floor, top, scale, TILE)
        _, _, high = _split(row, candidates, count, ABOVE_ALL, top, scale, TILE)
        wanted = share * whole + amount
        while low < high:
            middle = (low + high + 1) >> 1
            held, next_up, next_down = _split(row, candidates, count, middle, top, scale, TILE)
            low = tl.where(held >= wanted, next_up, low)
            high = tl.where(held >= wanted, high, next_down)
    return low


@triton.jit
def _split(
    row: tl.tensor,
    candidates: tl.tensor,
    count: tl.tensor,
    rank: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The weight of the candidates that reach a rank, and the nearest ranks on its two sides."""
    lanes, held = tl.arange(0, TILE), tl.zeros([TILE], tl.float64)
    next_up, next_down = tl.full([TILE], ABOVE_ALL, tl.int64), tl.full([TILE], BELOW_ALL, tl.int64)
    for start in range(0, count, TILE):
        inside = start + lanes < count
        ids = tl.load(candidates + start + lanes, mask=inside, other=0)
        values = tl.load(row + ids)
        ranks = rank_of(values, ids)
        reaches = inside & (ranks >= rank)
        held += tl.where(reaches, weight_of(values, top, scale), 0.0).to(tl.float64)
        next_up = tl.where(reaches, tl.minimum(next_up, ranks), next_up)
        next_down = tl.where(inside & (ranks < rank), tl.maximum(next_down, ranks), next_down)
    return tl.sum(held), tl.min(next_up), tl.max(next_down)


@triton.jit
def _pick(weights: tl.tensor, places: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """By inverse CDF, in float64: the place, and how far into its weight the draw fell."""
    wide = weights.to(tl.float64)
    ends = tl.cumsum(wide, 0)
    point = uniform * tl.max(ends)
    # Rounding can carry the point past the last place that has any weight.
    last = tl.max(tl.where(weights > 0, places, 0))
    place = tl.min(tl.where((ends > point) & (weights > 0), places, last))
    return place, tl.sum(tl.where(places == place, (point - ends + wide) / wide, 0.0))
