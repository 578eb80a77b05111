"""From logits to a token: repetition penalty, temperature, top-k, top-p, min-p, then a draw."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from decodescope.spec import Sampling

NO_TOKEN = -1
_TINY = torch.finfo(torch.float32).tiny


class Draw(NamedTuple):
    # NO_TOKEN for a row whose logits hold NaN or leave nothing to draw.
    tokens: Tensor
    # The distribution drawn from; None when greedy, which has no need to build one.
    probabilities: Tensor | None


class Sampler:
    """One request's sampler, with its own random stream. Tensors are [batch, vocabulary]."""

    def __init__(self, settings: Sampling, prompt_ids: list[int], device: torch.device) -> None:
        self._settings = settings
        self._random = np.random.default_rng(settings.seed)
        self._seen = torch.tensor([prompt_ids], dtype=torch.long, device=device)

    def __call__(self, logits: Tensor) -> Draw:
        settings = self._settings
        logits = logits.float()
        if settings.repetition_penalty != 1:
            logits = penalise(logits, self._seen, settings.repetition_penalty)
        if settings.temperature == 0:
            probabilities = None
            top, tokens = logits.max(-1)
        else:
            probabilities = distribution(logits, settings)
            uniforms = torch.from_numpy(self._random.random(len(logits)))
            top, tokens = pick(probabilities, uniforms.to(logits.device))
        if settings.repetition_penalty != 1:
            self._seen = torch.cat([self._seen, tokens[:, None]], dim=-1)
        return Draw(torch.where(top.isfinite(), tokens, NO_TOKEN), probabilities)


def penalise(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    scores = logits.gather(-1, seen)
    return logits.scatter(-1, seen, torch.where(scores > 0, scores / penalty, scores * penalty))


def distribution(logits: Tensor, settings: Sampling) -> Tensor:
    """Tokens that tie at a cut-off all stay."""
    # With the top at zero, a tiny temperature cannot overflow.
    logits = (logits - logits.amax(-1, keepdim=True)) / max(settings.temperature, _TINY)
    ranked = None
    if 0 < settings.top_k < logits.shape[-1]:
        ranked = logits.topk(settings.top_k)
        logits = logits.masked_fill(logits < ranked.values[:, -1:], -math.inf)
    probabilities = logits.softmax(-1)
    if settings.top_p == 1 and settings.min_p == 0:
        return probabilities

    floor = settings.min_p * probabilities.amax(-1, keepdim=True)
    if settings.top_p < 1:
        if ranked is None:
            descending = probabilities.sort(descending=True).values
        else:
            descending = probabilities.gather(-1, ranked.indices)
        # The token that crosses top-p stays.
        last = (descending.cumsum(-1)[:, :-1] < settings.top_p).sum(-1, keepdim=True)
        floor = floor.maximum(descending.gather(-1, last))
    probabilities = probabilities.masked_fill(probabilities < floor, 0)
    return probabilities / probabilities.sum(-1, keepdim=True)


def pick(probabilities: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's total, and its draw by inverse CDF. `multinomial` aborts a CUDA context on NaN."""
    # A float32 sum would round the tail's tokens away.
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    totals = cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, uniforms[:, None] * totals, right=True)
    return totals[:, 0], tokens[:, 0].clamp_max(probabilities.shape[-1] - 1)
