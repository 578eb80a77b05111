"""Samplers. Each is, or can be called as, the one function that a user would write."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from decodescope.sampling.samplers import SamplingParams

# sample(logits, *, temperature, top_k, top_p, min_p, generator) -> token ids
SampleFunction: TypeAlias = Callable[..., Any]


def row_by_row(
    sample: Callable[[Tensor, SamplingParams, torch.Generator], Tensor],
) -> SampleFunction:
    """Lets a sampler that takes only scalar settings serve rows whose settings differ."""

    def grouped(logits: Tensor, *, generator: torch.Generator, **settings: Any) -> Tensor:
        if not any(isinstance(value, Tensor) for value in settings.values()):
            return sample(logits, SamplingParams(**settings), generator)
        columns = [
            torch.as_tensor(settings[name]).cpu().double().expand(len(logits))
            for name in SamplingParams._fields
        ]
        kinds, kind_of_row = torch.stack(columns, 1).unique(dim=0, return_inverse=True)
        tokens = torch.empty(len(logits), dtype=torch.long, device=logits.device)
        for kind, (temperature, top_k, top_p, min_p) in enumerate(kinds.tolist()):
            rows = (kind_of_row == kind).nonzero()[:, 0].to(logits.device)
            tokens[rows] = sample(
                logits[rows], SamplingParams(temperature, int(top_k), top_p, min_p), generator
            )
        return tokens

    return grouped
