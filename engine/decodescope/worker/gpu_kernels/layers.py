"""RMSNorm and the rotary embedding, each as one launch where transformers makes eight or ten.

They round where transformers does, so that a model's logits stay as they were.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


def normalise(states: Tensor, *, weight: Tensor, epsilon: float, adds_one: bool) -> Tensor:
    """Gemma's weights are stored less one."""
    states, size = states.contiguous(), states.shape[-1]
    if weight.shape != (size,):
        raise ValueError("the weights are not those of the last dimension")
    output, padded = torch.empty_like(states), triton.next_power_of_2(size)
    _normalise[(states.numel() // size,)](
        states, weight, output, epsilon, size, padded, adds_one, num_warps=4 if size < 2048 else 8
    )
    return output


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The query and key are [rows, heads, tokens, size], and the angles [rows, tokens, size]."""
    (rows, heads, width, size), key_heads = query.shape, key.shape[1]
    if key.shape != (rows, key_heads, width, size) or {cos.shape, sin.shape} != {
        (rows, width, size)
    }:
        raise ValueError("the angles are not those of whole heads")
    # Tokens before heads is how the projections leave them, so that this copies nothing.
    query, key = (each.transpose(1, 2).contiguous() for each in (query, key))
    new_query, new_key = torch.empty_like(query), torch.empty_like(key)
    _rotate[(rows * width, 2)](
        query,
        key,
        cos.contiguous(),
        sin.contiguous(),
        new_query,
        new_key,
        heads,
        key_heads,
        size,
        triton.next_power_of_2(max(heads, key_heads)),
        triton.next_power_of_2(size),
        num_warps=8,
    )
    return new_query.transpose(1, 2), new_key.transpose(1, 2)


@triton.jit
def _normalise(
    states: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ADDS_ONE: tl.constexpr,
) -> None:
    dims = tl.arange(0, PADDED)
    places, inside = tl.program_id(0).to(tl.int64) * SIZE + dims, dims < SIZE
    values = tl.load(states + places, mask=inside, other=0.0).to(tl.float32)
    weights = tl.load(weight + dims, mask=inside).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / SIZE + epsilon)
    if ADDS_ONE:
        weights += 1
    else:
        values = values.to(output.dtype.element_ty).to(tl.float32)
    tl.store(output + places, values * weights, mask=inside)


@triton.jit
def _rotate(
    query: tl.tensor,
    key: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    new_query: tl.tensor,
    new_key: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    token, source, target, count = tl.program_id(0).to(tl.int64), query, new_query, HEADS
    if tl.program_id(1) == 1:
        source, target, count = key, new_key, KEY_HEADS
    heads, dims = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED)[None, :]
    starts, inside = (token * count + heads) * SIZE, (heads < count) & (dims < SIZE)
    unrotated = tl.load(source + starts + dims, mask=inside).to(tl.float32)
    partners = tl.load(source + starts + (dims + SIZE // 2) % SIZE, mask=inside).to(tl.float32)
    cosines = tl.load(cos + token * SIZE + dims, mask=dims < SIZE).to(tl.float32)
    sines = tl.load(sin + token * SIZE + dims, mask=dims < SIZE).to(tl.float32)
    straight = (unrotated * cosines).to(target.dtype.element_ty)
    turned = (tl.where(dims < SIZE // 2, -partners, partners) * sines).to(target.dtype.element_ty)
    tl.store(target + starts + dims, straight.to(tl.float32) + turned.to(tl.float32), mask=inside)
