"""transformers' logits processors, and the draw that `generate` makes."""

from typing import Any

import torch
import transformers
from torch import Tensor

from decodescope.samplers import Knobs


def sample(logits: Tensor, knobs: Knobs, generator: torch.Generator) -> Tensor:
    if knobs.temperature == 0:
        return logits.argmax(-1)
    processors: list[tuple[Any, float, float]] = [
        (transformers.TemperatureLogitsWarper, float(knobs.temperature), 1),
        (transformers.TopKLogitsWarper, knobs.top_k, 0),
        (transformers.TopPLogitsWarper, knobs.top_p, 1),
        (transformers.MinPLogitsWarper, knobs.min_p, 0),
    ]
    for processor, setting, off in processors:
        if setting != off:
            logits = processor(setting)(None, logits)
    return torch.multinomial(logits.softmax(-1), 1, generator=generator)[:, 0]
