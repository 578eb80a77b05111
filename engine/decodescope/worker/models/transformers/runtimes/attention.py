"""Attention over the slot cache, which never copies that cache.

Given a mask, transformers' own repeats every key and value for each query head that shares it.
That would make a step that verifies drafts look much dearer than it is. A model's `forward` passes
`slot_attention` down to the function that is registered here. Without it, nothing changes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import transformers
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward

# From the query, keys, values, mask and scale, to [rows, tokens, heads, size].
SlotAttention: TypeAlias = Callable[..., Tensor]


def grouped_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """The query heads that share a key head are laid side by side, as if they were more tokens."""
    rows, heads, width, size = query.shape
    group = heads // keys.shape[1]
    grouped = query.reshape(rows, -1, group * width, size)
    mask = mask if width == 1 else mask.repeat(1, 1, group, 1)
    output = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
    return output.reshape(rows, heads, width, -1).transpose(1, 2).contiguous()


def split_attention(positions: Tensor) -> SlotAttention:
    """Our kernel for CUDA, for tokens at these positions. It also takes `softcap` and `sinks`."""
    from decodescope.worker.gpu_kernels.attention import attend

    return partial(attend, positions=positions)


def in_place_of_eager(eager: Callable[..., Any]) -> Callable[..., Any]:
    """For a family that SDPA cannot run, as it caps its scores or has attention sinks."""
    return partial(_attention, eager, {"softcap": "softcap", "s_aux": "sinks"})


def _attention(
    original: Callable[..., Any],
    passed_on: dict[str, str],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *more: Any,
    slot_attention: SlotAttention | None = None,
    **options: Any,
) -> Any:
    """`passed_on` has the options that `original` honours, with our names for them."""
    is_plain = (
        not more
        and attention_mask is not None
        and attention_mask.is_floating_point()
        and attention_mask.shape[1] == 1
        and options.get("position_bias") is None
    )
    if slot_attention is None or not is_plain:
        return original(module, query, key, value, attention_mask, *more, **options)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    arguments = {ours: options.get(theirs) for theirs, ours in passed_on.items()}
    return slot_attention(query, key, value, attention_mask, scale, **arguments), None


transformers.AttentionInterface.register("sdpa", partial(_attention, sdpa_attention_forward, {}))
