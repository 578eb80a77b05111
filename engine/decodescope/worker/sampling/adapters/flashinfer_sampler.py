"""FlashInfer's kernels, which take a setting for each row."""

from typing import Any

import torch
from flashinfer import sampling
from torch import Tensor


def sample(
    logits: Tensor, *, temperature: Any, top_k: Any, top_p: Any, min_p: Any, generator: Any
) -> Any:
    if not isinstance(temperature, Tensor):
        if temperature == 0:
            return logits.argmax(-1)
        return _draw(logits / temperature, top_k, top_p, min_p, generator)
    # A tiny temperature would not do for a greedy row, since it draws among tied logits.
    is_greedy = temperature == 0
    scaled = (logits - logits.amax(-1, keepdim=True)) / temperature.masked_fill(is_greedy, 1)[
        :, None
    ]
    return torch.where(is_greedy, logits.argmax(-1), _draw(scaled, top_k, top_p, min_p, generator))


def _draw(logits: Tensor, top_k: Any, top_p: Any, min_p: Any, generator: Any) -> Any:
    width = logits.shape[-1]
    if isinstance(top_k, Tensor):
        top_k = torch.where(top_k > 0, top_k.clamp_max(width), width).int()
    else:
        top_k = min(top_k or width, width)
    probabilities = logits.softmax(-1)
    if not isinstance(min_p, Tensor) and min_p == 0:
        return sampling.top_k_top_p_sampling_from_probs(
            probabilities, top_k, top_p, filter_apply_order="top_k_first", generator=generator
        )
    probabilities = sampling.top_p_renorm_probs(
        sampling.top_k_renorm_probs(probabilities, top_k), top_p
    )
    return sampling.min_p_sampling_from_probs(probabilities, min_p, generator=generator)
