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

    def __call__(self, logits: Tensor, requests: list[Request]) -> Draw:
        settings, device = self._settings, logits.device
        logits = logits.float()
        if penalised := settings.repetition_penalty != 1:
            width = logits.shape[-1]
            seen = [row * width + request.seen_ids for row, request in enumerate(requests)]
            places = upload(np.concatenate(seen), device)
            logits = penalise(logits, places, settings.repetition_penalty)
        if settings.temperature == 0:
            probabilities = None
            top, tokens = logits.max(-1)
        else:
            probabilities = distribution(logits, settings)
            top, tokens = pick(probabilities, np.array([it.random.random() for it in requests]))
        return Draw(torch.where(top.isfinite(), tokens, NO_TOKEN), probabilities, not penalised)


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
