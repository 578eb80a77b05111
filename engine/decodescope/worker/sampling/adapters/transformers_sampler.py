"""transformers' logits processors, and the draw that `generate` makes."""

from typing import Any

import torch
import transformers
from torch import Tensor

from decodescope.sampling.samplers import SamplingParams


def sample(logits: Tensor, params: SamplingParams, generator: torch.Generator) -> Tensor:
    if params.temperature == 0:
        return logits.argmax(-1)
    processors: list[tuple[Any, float, float]] = [
        (transformers.TemperatureLogitsWarper, float(params.temperature), 1),
        (transformers.TopKLogitsWarper, params.top_k, 0),
        (transformers.TopPLogitsWarper, params.top_p, 1),
        (transformers.MinPLogitsWarper, params.min_p, 0),
    ]
    for processor, setting, off in processors:
        if setting != off:
            logits = processor(setting)(None, logits)
    return torch.multinomial(logits.softmax(-1), 1, generator=generator)[:, 0]
