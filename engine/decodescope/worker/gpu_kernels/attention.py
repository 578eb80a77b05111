"""Attention for a few new tokens over a long cache, as in Flash-Decoding.

The query heads that share a key head read its cache together, and only as far as the row's own
length. A long cache is split among programs, or a small batch would leave most of the GPU idle.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# As good as −inf for a score, but safe to subtract from itself.
_HIDDEN = tl.constexpr(-1e30)
_QUERIES = 16
# A few for each of a large GPU's multiprocessors.
_WANTED_PROGRAMS = 256
_MOST_SPLITS = 32
# Below this, a second launch to join the splits costs more than they save.
_LEAST_SPLIT_LENGTH = 512


@torch.library.custom_op("decodescope::attend", mutates_args=())
def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scale: float,
    positions: Tensor,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Takes [rows, heads, tokens, size], and gives [rows, new tokens, heads, size].

    `mask` is added to the scores. Nothing after a row's last position is read. `sinks` has a score
    for each head, which takes its share of the attention and adds nothing.
    """
    (rows, heads, width, size), (_, key_heads, length, value_size) = query.shape, values.shape
    blocks = triton.cdiv(heads // key_heads * width, _QUERIES)
    splits = 1
    if length >= _LEAST_SPLIT_LENGTH:
        spare = triton.cdiv(_WANTED_PROGRAMS, rows * key_heads * blocks)
        splits = min(spare, _MOST_SPLITS, length // 128)
    output: Tensor = _empty_output(query, keys, values)
    # Each split's own result, and the log of the weight that it has in the whole.
    parts = output if splits == 1 else output.new_empty(splits, *output.shape, dtype=torch.float32)
    log_weights = output.new_empty(splits, rows, width, heads, dtype=torch.float32)
    padded, value_padded = (max(16, triton.next_power_of_2(each)) for each in (size, value_size))
    _attend[rows * key_heads, blocks, splits](
        query,
        keys,
        values,
        mask,
        positions[:, -1],
        sinks,
        parts,
        log_weights,
        scale,
        width,
        length,
        query.stride(),
        keys.stride(),
        values.stride(),
        mask.expand(rows, 1, width, -1).stride(),
        positions.stride(0),
        SOFTCAP=softcap,
        HEADS=heads,
        GROUP=heads // key_heads,
        SIZE=size,
        VALUE_SIZE=value_size,
        PADDED=padded,
        VALUE_PADDED=value_padded,
        QUERIES=_QUERIES,
        # A tile of keys must fit in a small GPU's shared memory.
        TILE=64 if padded * query.element_size() <= 256 else 16,
        num_stages=2,
    )
    if splits > 1:
        _join[(rows * width * heads,)](
            parts, log_weights, output, splits, value_size, value_padded, _MOST_SPLITS
        )
    return output


@attend.register_fake
def _empty_output(query: Tensor, keys: Tensor, values: Tensor, *_: object) -> Tensor:
    rows, heads, width = query.shape[:3]
    return query.new_empty(rows, width, heads, values.shape[-1])


@triton.jit(
    do_not_specialize=["width", "length", "ends_stride"], do_not_specialize_on_alignment=["ends"]
)
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    ends: tl.tensor,
    sinks: tl.tensor,
    parts: tl.tensor,
    log_weights: tl.tensor,
    scale: tl.tensor,
    width: tl.tensor,
    length: tl.tensor,
    query_strides: tl.tensor,
    key_strides: tl.tensor,
    value_strides: tl.tensor,
    mask_strides: tl.tensor,
    ends_stride: tl.tensor,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = (tl.program_id(0) // (HEADS // GROUP)).to(tl.int64)
    key_head, split = (tl.program_id(0) % (HEADS // GROUP)).to(tl.int64), tl.program_id(2)
    queries = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)
    tokens, heads = queries // GROUP, key_head * GROUP + queries % GROUP
    is_query = tokens < width
    dims, value_dims = tl.arange(0, PADDED)[None, :], tl.arange(0, VALUE_PADDED)[None, :]
    query += row * query_strides[0] + heads * query_strides[1] + tokens * query_strides[2]
    asking = tl.load(
        query[:, None] + dims * query_strides[3], mask=is_query[:, None] & (dims < SIZE), other=0.0
    )
    keys += row * key_strides[0] + key_head * key_strides[1] + dims * key_strides[3]
    values += row * value_strides[0] + key_head * value_strides[1] + value_dims * value_strides[3]
    mask += row * mask_strides[0] + tokens[:, None] * mask_strides[2]

    end = tl.minimum(tl.load(ends + row * ends_stride).to(tl.int32) + 1, length)
    part = tl.cdiv(tl.cdiv(end, tl.num_programs(2)), TILE) * TILE
    end = tl.minimum(end, (split + 1) * part)
    top, total = tl.full([QUERIES], _HIDDEN, tl.float32), tl.zeros([QUERIES], tl.float32)
    if sinks is not None:
        top = tl.load(sinks + heads, mask=is_query, other=0.0).to(tl.float32)
        top, total = tl.where(split == 0, top, _HIDDEN), total + tl.where(split == 0, 1.0, 0.0)
    result = tl.zeros([QUERIES, VALUE_PADDED], tl.float32)
    for start in range(split * part, end, TILE):
        places = start + tl.arange(0, TILE)
        inside = (places < end)[:, None]
        own_keys = tl.load(
            keys + places[:, None] * key_strides[2], mask=inside & (dims < SIZE), other=0.0
        )
        own_values = tl.load(
            values + places[:, None] * value_strides[2],
            mask=inside & (value_dims < VALUE_SIZE),
            other=0.0,
        )
        bias = tl.load(
            mask + places[None, :] * mask_strides[3],
            mask=is_query[:, None] & (places < end)[None, :],
            other=-float("inf"),
        )
        scores = tl.dot(asking, tl.trans(own_keys), input_precision="ieee") * scale
        if SOFTCAP is not None:
            # This is tanh.
            scores = (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1) * SOFTCAP
        scores += tl.maximum(bias.to(tl.float32), _HIDDEN)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * fading + tl.sum(weights, 1)
        result = result * fading[:, None] + tl.dot(
            weights.to(own_values.dtype), own_values, input_precision="ieee"
        )

    # The top score weighs 1, so this changes only a split that had nothing to read.
    total = tl.maximum(total, 1.0)
    rows = tl.num_programs(0) // (HEADS // GROUP)
    outputs = ((split * rows + row) * width + tokens) * HEADS + heads
    tl.store(log_weights + outputs, top + tl.log(total), mask=is_query)
    tl.store(
        parts + outputs[:, None] * VALUE_SIZE + value_dims,
        result / total[:, None],
        mask=is_query[:, None] & (value_dims < VALUE_SIZE),
    )


@triton.jit(do_not_specialize=["splits"])
def _join(
    parts: tl.tensor,
    log_weights: tl.tensor,
    output: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    index, dims = tl.program_id(0), tl.arange(0, PADDED)
    is_split = tl.arange(0, MOST_SPLITS) < splits
    places = tl.arange(0, MOST_SPLITS) * tl.num_programs(0) + index
    logs = tl.load(log_weights + places, mask=is_split, other=-float("inf"))
    weights = tl.exp(logs - tl.max(logs))
    results = tl.load(
        parts + places[:, None] * SIZE + dims[None, :],
        mask=is_split[:, None] & (dims < SIZE)[None, :],
        other=0.0,
    )
    joined = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(output + index * SIZE + dims, joined, mask=dims < SIZE)
