"""Our sampler on a GPU: no sort of a whole vocabulary, and no wait for the device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from decodescope.sampling.samplers import SamplingParams
from decodescope.worker.kernels.sampler import NO_TOKEN

_TINY = torch.finfo(torch.float32).tiny
# Up to this width a sort is quicker, and smaller, than counting into 2^15 buckets.
_NARROW = 2048
_BUCKET_BITS = 15


class Distribution(NamedTuple):
    probabilities: Tensor
    # The token of each column, once top-k has dropped the rest; None while all are there.
    ids: Tensor | None = None

    def dense(self, width: int) -> Tensor:
        if self.ids is None:
            return self.probabilities
        zeros = self.probabilities.new_zeros(len(self.ids), width)
        return zeros.scatter_(-1, self.ids, self.probabilities)

    def rows(self, rows: Tensor) -> "Distribution":
        return Distribution(self.probabilities[rows], None if self.ids is None else self.ids[rows])

    def pick(self, uniforms: Tensor) -> Tensor:
        """By inverse CDF, one uniform a row. `multinomial` aborts a CUDA context on NaN."""
        cumulative = _wide(self.probabilities).cumsum(-1)
        totals = cumulative[:, -1:]
        columns = torch.searchsorted(cumulative, uniforms[:, None] * totals, right=True)
        columns.clamp_max_(cumulative.shape[-1] - 1)
        columns, valid = (values.to(self.probabilities.device) for values in (columns, totals > 0))
        tokens = columns if self.ids is None else self.ids.gather(-1, columns)
        return torch.where(valid, tokens, NO_TOKEN)[:, 0]


def wide_device(device: torch.device) -> torch.device:
    """Where float64 sums are made, which MPS lacks. A float32 sum would round the tail away."""
    return torch.device("cpu") if device.type == "mps" else device


def greedy(logits: Tensor) -> Tensor:
    best = logits.argmax(-1, keepdim=True)
    return torch.where(logits.gather(-1, best).isfinite(), best, NO_TOKEN)[:, 0]


def distribution(logits: Tensor, params: SamplingParams, order: tuple[str, ...]) -> Distribution:
    if params.temperature == 0:
        only = greedy(logits)[:, None]
        return Distribution((only >= 0).float(), only.clamp_min(0))
    width, ids = logits.shape[-1], None
    # Only top-p changes what top-k would keep, so top-k goes first where it can.
    if params.top_p == 1 or order.index("top_k") < order.index("top_p"):
        order = ("top_k", *(stage for stage in order if stage != "top_k"))
    for stage in order:
        if stage == "top_k" and 0 < params.top_k < width:
            best = logits.topk(params.top_k).indices
            logits, ids = logits.gather(-1, best), best if ids is None else ids.gather(-1, best)
        elif stage == "temperature" and params.temperature != 1:
            # With the top at zero, a tiny temperature cannot overflow.
            logits = (logits - logits.amax(-1, keepdim=True)).div_(max(params.temperature, _TINY))
        elif stage == "min_p" and params.min_p > 0:
            floor = logits.amax(-1, keepdim=True) + math.log(params.min_p)
            logits = logits.masked_fill(logits < floor, -math.inf)
        elif stage == "top_p" and params.top_p < 1:
            cut = _past_the_nucleus if ids is None else _past_the_sorted_nucleus
            logits = logits.masked_fill(cut(logits.softmax(-1), params.top_p), -math.inf)
    return Distribution(logits.softmax(-1), ids)


def _past_the_sorted_nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """The token that crosses top-p stays."""
    return probabilities.cumsum(-1).sub_(probabilities) >= max(top_p, _TINY)


def _past_the_nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """Finds the cut-off exactly in two counts, since a positive float's bits sort as it does."""
    if probabilities.shape[-1] <= _NARROW:
        ranked = probabilities.sort(descending=True).values
        floor = ranked.masked_fill(_past_the_sorted_nucleus(ranked, top_p), 1).amin(
            -1, keepdim=True
        )
        return probabilities < floor
    mass = _wide(probabilities)
    bits = probabilities.view(torch.int32).to(mass.device)
    buckets = 2**_BUCKET_BITS
    high = (bits >> _BUCKET_BITS).bitwise_and_(buckets - 1).long()

    def crossing(bucket_of_token: Tensor, mass: Tensor, spare: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest bucket that cannot all be dropped, and what can still be dropped from it."""
        held = mass.new_zeros(len(mass), buckets).scatter_add_(-1, bucket_of_token, mass)
        up_to = held.cumsum(-1)
        spare = spare.minimum(up_to[:, -1:] * (1 - 1e-12))
        bucket = torch.searchsorted(up_to, spare, right=True).clamp_max_(buckets - 1)
        return bucket, spare - up_to.gather(-1, bucket) + held.gather(-1, bucket)

    upper, spare = crossing(high, mass, (1 - top_p) * mass.sum(-1, keepdim=True))
    lower, _ = crossing((bits & buckets - 1).long(), mass.mul_(high == upper), spare)
    return (bits < (upper << _BUCKET_BITS | lower).int()).to(probabilities.device)


def _wide(values: Tensor) -> Tensor:
    return values.to(wide_device(values.device)).double()
