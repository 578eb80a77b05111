"""What the kernels share: finding a row's largest values, and a quick exponential."""

import heapq
import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from decodescope.worker.kernels.compiling import kernel

Floats: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.int32]

BLOCK = 64
# The keys of the two infinities. NaN's is above both.
LOWEST, HIGHEST = -0x7F800000, 0x7F800000
_SIGN_BIT, _MINUS_INFINITY_BITS = np.array([-0.0, -np.inf], np.float32).view(np.int32)
_LOG2_E, UNDERFLOW = np.float32(math.log2(math.e)), np.float32(-87)
# Added to a small number, it leaves the nearest integer in its low bits, biased as an exponent.
_ROUNDER = np.float32(1.5 * 2**23 + 127)
# The polynomial that fits (2^r − 1) ÷ r between −½ and ½.
_NODES = np.cos((np.arange(6) + 0.5) * np.pi / 6) / 2
_SERIES = tuple(np.polyfit(_NODES, (2**_NODES - 1) / _NODES, 4).astype(np.float32))
# Short sums in float32 are twice as quick, and lose nothing that a float32 result would show.
SHORT_SUM = 1024


@kernel()
def key_of(bits: np.int32) -> np.int32:
    """An integer that sorts as the float with these bits does. A maximum of those vectorises.

    The two zeros have one key, since they tie.
    """
    is_negative = bits <= _MINUS_INFINITY_BITS
    return np.int32(_SIGN_BIT - bits) if is_negative else np.int32(bits & 0x7FFFFFFF)


@kernel()
def value_of(key: int) -> np.float32:
    return np.int32((key - 1) ^ 0x7FFFFFFF if key < 0 else key).view(np.float32)


@kernel()
def exp(x: np.float32) -> np.float32:
    """For x up to 0, nearly to float32's precision. The C library's would not vectorise."""
    power = (x if x > UNDERFLOW else UNDERFLOW) * _LOG2_E
    rounded = np.float32(power + _ROUNDER)
    rest = power - (rounded - _ROUNDER)
    fifth, fourth, third, second, first = _SERIES
    series = (((fifth * rest + fourth) * rest + third) * rest + second) * rest + first
    scale = np.int32(np.float32(rounded).view(np.int32) << 23).view(np.float32)
    return (series * rest + np.float32(1)) * scale if x > UNDERFLOW else np.float32(0)


@kernel()
def block_maxima(values: Floats) -> Ints:
    """The largest key in each block, so that later passes can skip most blocks."""
    bits, whole = values.view(np.int32), len(values) // BLOCK
    blocks = bits[: whole * BLOCK].reshape(whole, BLOCK)
    maxima = np.full(whole + 1, LOWEST, np.int32)
    for block in range(whole):
        largest = np.int32(LOWEST)
        for column in range(BLOCK):
            largest = max(largest, key_of(blocks[block, column]))
        maxima[block] = largest
    for at in range(whole * BLOCK, len(values)):
        maxima[whole] = max(maxima[whole], key_of(bits[at]))
    return maxima


@kernel()
def is_usable(top_key: int) -> bool:
    """False for a row that holds NaN or infinity, or allows nothing."""
    return LOWEST < top_key < HIGHEST


@kernel()
def at_least(values: Floats, maxima: Ints, floor: int) -> tuple[Ints, Ints]:
    """The ids, in their order, whose keys reach the floor; and those keys. Never a masked one."""
    bits, floor = values.view(np.int32), max(floor, LOWEST + 1)
    ids = np.empty(BLOCK * np.count_nonzero(maxima >= floor), np.int32)
    keys, count = np.empty_like(ids), 0
    for block in range(len(maxima)):
        if maxima[block] >= floor:
            for at in range(block * BLOCK, min(len(values), (block + 1) * BLOCK)):
                ids[count], keys[count] = at, key_of(bits[at])
                count += keys[count] >= floor
    return ids[:count], keys[:count]


@kernel()
def _kth_largest(keys: Ints, count: int) -> int:
    """By bisection, whose passes vectorise and take no longer on ties."""
    low, high = LOWEST, HIGHEST
    while low < high:
        middle, reaching = np.int32((low + high + 1) >> 1), np.int32(0)
        for at in range(len(keys)):
            reaching = np.int32(reaching + (keys[at] >= middle))
        if reaching == count:
            return int(middle)
        low, high = (int(middle), high) if reaching > count else (low, int(middle) - 1)
    return low


@kernel()
def largest(values: Floats, maxima: Ints, count: int) -> Ints:
    """The ids of so many values, largest first. Of equal ones, the lower id comes first."""
    ids, keys = at_least(values, maxima, _kth_largest(maxima, count))
    if len(ids) > 2 * count:
        floor = _kth_largest(keys, count)
        ties, kept = count - np.count_nonzero(keys > floor), 0
        for at in range(len(ids)):
            ties -= keys[at] == floor
            if keys[at] > floor or (keys[at] == floor and ties >= 0):
                ids[kept], keys[kept] = ids[at], keys[at]
                kept += 1
        ids, keys = ids[:kept], keys[:kept]
    return _heap_sorted(ids, keys, count)


@kernel()
def _heap_sorted(ids: Ints, keys: Ints, count: int) -> Ints:
    heap = [(-(np.int64(keys[at]) << 32) + ids[at]) for at in range(len(ids))]
    heapq.heapify(heap)
    ordered = np.empty(min(count, len(ids)), np.int32)
    for at in range(len(ordered)):
        ordered[at] = heapq.heappop(heap) & 0x7FFFFFFF
    return ordered


@kernel(sums=True)
def mass(values: Floats, top: np.float32, scale: np.float32, floor: np.float32) -> float:
    """The sum of exp((value − top) × scale), over the values that reach the floor."""
    total = 0.0
    for start in range(0, len(values), SHORT_SUM):
        part, part_sum = values[start : start + SHORT_SUM], np.float32(0)
        for at in range(len(part)):
            part_sum += exp((part[at] - top) * scale) if part[at] >= floor else np.float32(0)
        total += float(part_sum)
    return total
