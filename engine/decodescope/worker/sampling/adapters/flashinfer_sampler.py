"""FlashInfer's kernels, which take a setting for each row."""

from typing import Any

import torch
from flashinfer import sampling
from torch import Tensor


def sample(
    logits: Tensor, *, temperature: Any, top_k: Any, top_p: Any, min_p: Any, generator: Any
) -> Any:
    width = logits.shape[-1]
    if isinstance(temperature, Tensor):
        # A greedy row gets a temperature at which only its likeliest token is left.
        logits = (logits - logits.amax(-1, keepdim=True)) / temperature[:, None].clamp_min(1e-30)
    elif temperature == 0:
        return logits.argmax(-1)
    else:
        logits = logits / temperature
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
