"""From logits to a token: repetition penalty, temperature, top-k, top-p, min-p, then a draw."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from decodescope.spec import Sampling
from decodescope.worker.device import upload
from decodescope.worker.request import NO_TOKEN, Request

_TINY = torch.finfo(torch.float32).tiny


class Draw(NamedTuple):
    tokens: Tensor
    # The distribution drawn from; None when greedy, which has no need to build one.
    probabilities: Tensor | None
    # Whether the likeliest tokens before the sampler are also the likeliest after it.
    keeps_order: bool


class Sampler:
    """Tensors are [batch, vocabulary], one row a request. Nothing here waits for the device."""

    def __init__(self, settings: Sampling) -> None:
        self._settings = settings
        self.is_greedy = settings.temperature == 0

    def __call__(self, logits: Tensor, requests: list[Request]) -> Draw:
        keeps_order = self._settings.repetition_penalty == 1
        if self.is_greedy:
            top, tokens = self._penalised(logits, requests).max(-1)
            return Draw(torch.where(top.isfinite(), tokens, NO_TOKEN), None, keeps_order)
        probabilities = self.probabilities(logits, requests)
        return Draw(self.draw(probabilities, requests), probabilities, keeps_order)

    def probabilities(self, logits: Tensor, requests: list[Request]) -> Tensor:
        return distribution(self._penalised(logits, requests), self._settings)

    def draw(self, probabilities: Tensor, requests: list[Request]) -> Tensor:
        totals, tokens = pick(probabilities, np.array([it.random.random() for it in requests]))
        return torch.where(totals.isfinite(), tokens, NO_TOKEN)

    def _penalised(self, logits: Tensor, requests: list[Request]) -> Tensor:
        logits, penalty = logits.float(), self._settings.repetition_penalty
        if penalty == 1:
            return logits
        seen = [row * logits.shape[-1] + request.seen_ids for row, request in enumerate(requests)]
        return penalise(logits, upload(np.concatenate(seen), logits.device), penalty)


def penalise(logits: Tensor, places: Tensor, penalty: float) -> Tensor:
    """`places` index the flattened logits."""
    scores = logits.flatten().gather(0, places)
    scores = torch.where(scores > 0, scores / penalty, scores * penalty)
    return logits.flatten().scatter(0, places, scores).view(logits.shape)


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


def pick(probabilities: Tensor, uniforms: NDArray[np.float64]) -> tuple[Tensor, Tensor]:
    """Each row's total, and its draw by inverse CDF. `multinomial` aborts a CUDA context on NaN."""
    # A float32 sum would round the tail's tokens away, and MPS has no float64.
    rows = probabilities.cpu() if probabilities.is_mps else probabilities
    cumulative = rows.cumsum(-1, dtype=torch.float64)
    totals = cumulative[:, -1:]
    tokens = torch.searchsorted(
        cumulative, upload(uniforms[:, None], rows.device) * totals, right=True
    )
    return totals[:, 0].float().to(probabilities.device), tokens[:, 0].to(probabilities.device)
