"""Our sampler on the host, where each row goes through the kernels by itself."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from decodescope.sampling.samplers import SAMPLER_STAGES, SamplingParams
from decodescope.worker.device import host_rows
from decodescope.worker.kernels import sampler as kernels
from decodescope.worker.kernels.rows import Floats, Ints


class HostDistribution(NamedTuple):
    # For each row, as `kernels.distribution` gives them: the ids, their weights and the total.
    parts: list[tuple[Ints, Floats, float]]

    @classmethod
    def of(
        cls, logits: Tensor, params: list[SamplingParams], order: tuple[str, ...]
    ) -> "HostDistribution":
        rows = host_rows(logits)
        return cls(
            [
                kernels.distribution(rows[at], kernel_settings(own, order))
                for at, own in enumerate(params)
            ]
        )

    @classmethod
    def of_dense(cls, probabilities: Tensor) -> "HostDistribution":
        no_ids = np.empty(0, np.int32)
        return cls([(no_ids, row, 1.0) for row in host_rows(probabilities)])

    def dense(self, width: int) -> Tensor:
        probabilities = np.zeros((len(self.parts), width), np.float32)
        for row, (ids, weights, total) in zip(probabilities, self.parts, strict=True):
            if total:
                row[ids if len(ids) else slice(None)] = weights / np.float32(total)
        return torch.from_numpy(probabilities)

    def rows(self, rows: Tensor) -> "HostDistribution":
        return HostDistribution([self.parts[row] for row in rows.tolist()])

    def draw(self, uniforms: Iterable[float]) -> Tensor:
        tokens = [
            kernels.pick(*part, uniform) for part, uniform in zip(self.parts, uniforms, strict=True)
        ]
        return torch.from_numpy(np.array(tokens, np.int64))


@lru_cache(256)
def kernel_settings(params: SamplingParams, order: tuple[str, ...]) -> Any:
    return tuple(map(float, (*params, *map(order.index, SAMPLER_STAGES))))
