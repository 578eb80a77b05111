"""What the sampler's and the probe's kernels share. One program works on one row of logits.

A token's key is an integer that sorts as its logit does, as on the host. Its rank is that key
followed by its id, so that no two are equal and the lower id wins a tie.
"""

from typing import Any

import triton
import triton.language as tl

from decodescope.worker.kernels import rows as host

LOWEST, HIGHEST = tl.constexpr(host.LOWEST), tl.constexpr(host.HIGHEST)
UNDERFLOW = tl.constexpr(float(host.UNDERFLOW))
ID_BITS = tl.constexpr(24)
LAST_ID = tl.constexpr(2**24 - 1)
BELOW_ALL, ABOVE_ALL = tl.constexpr(-(2**60)), tl.constexpr(2**60)
# A row is read in at most so many tiles.
MOST_TILES = tl.constexpr(64)

_NARROW_TILE, _WIDE_TILE = 512, 8192


def tiling(width: int) -> dict[str, Any]:
    """The launch options for rows of this width. There are only two, as each is compiled."""
    if width > _WIDE_TILE * MOST_TILES.value:
        raise ValueError(f"a vocabulary of {width:,} tokens is too large for them")
    if width <= 4 * _NARROW_TILE:
        return {"TILE": _NARROW_TILE, "num_warps": 4}
    return {"TILE": _WIDE_TILE, "num_warps": 32}


@triton.jit
def read(row: tl.tensor, ids: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(row + ids, mask=ids < width, other=-float("inf"))


@triton.jit
def key_of(values: tl.tensor) -> tl.tensor:
    """Not for NaN, which only `lane_ranks` looks for."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def value_of(key: tl.tensor) -> tl.tensor:
    return tl.where(key < 0, (key - 1) ^ 0x7FFFFFFF, key).to(tl.float32, bitcast=True)


@triton.jit
def rank_of(values: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return (key_of(values).to(tl.int64) << ID_BITS) + (LAST_ID - ids)


@triton.jit
def key_in(rank: tl.tensor) -> tl.tensor:
    return (rank >> ID_BITS).to(tl.int32)


@triton.jit
def id_in(rank: tl.tensor) -> tl.tensor:
    return LAST_ID - (rank & LAST_ID).to(tl.int32)


@triton.jit
def is_usable(top_key: tl.tensor) -> tl.tensor:
    """False for a row that holds NaN or infinity, or allows nothing."""
    return (top_key > LOWEST) & (top_key < HIGHEST)


@triton.jit
def weight_of(values: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    below = (values - top) * scale
    return tl.where(below > UNDERFLOW, tl.exp(below), 0.0)


@triton.jit
def lane_ranks(row: tl.tensor, width: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """For each place in a tile, the highest rank that any tile has there."""
    lanes = tl.arange(0, TILE)
    keys, ids = tl.full([TILE], LOWEST, tl.int32), lanes
    for start in tl.range(0, width, TILE, loop_unroll_factor=2):
        values = read(row, start + lanes, width)
        tile_keys = tl.where(values == values, key_of(values), HIGHEST)
        ids = tl.where(tile_keys > keys, start + lanes, ids)
        keys = tl.maximum(keys, tile_keys)
    return (keys.to(tl.int64) << ID_BITS) + (LAST_ID - ids)
