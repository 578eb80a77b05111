"""A distribution with a probability for every token, wherever that is held."""

from typing import NamedTuple

import torch
from torch import Tensor

from decodescope.worker.kernels.sampler import NO_TOKEN


class DenseDistribution(NamedTuple):
    probabilities: Tensor

    def dense(self, width: int) -> Tensor:
        return self.probabilities

    def rows(self, rows: Tensor) -> "DenseDistribution":
        return DenseDistribution(self.probabilities[rows])

    def pick(self, uniforms: Tensor) -> Tensor:
        """By inverse CDF, one uniform a row. `multinomial` aborts a CUDA context on NaN."""
        # A float32 sum would round the tail away.
        cumulative = self.probabilities.cumsum(-1, dtype=torch.float64)
        totals = cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, uniforms[:, None] * totals, right=True)
        return torch.where(totals > 0, tokens.clamp_max_(cumulative.shape[-1] - 1), NO_TOKEN)[:, 0]
