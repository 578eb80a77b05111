"""Our sampler's four basic stages, wherever the logits are, and the distributions they leave."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from decodescope.sampling.samplers import SAMPLER_STAGES, SamplingParams
from decodescope.worker.device import host_rows, upload
from decodescope.worker.kernels import sampler as kernels
from decodescope.worker.kernels.rows import Floats, Ints


class DenseDistribution(NamedTuple):
    """A probability for every token, on any device."""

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
        return torch.where(
            totals > 0, tokens.clamp_max_(cumulative.shape[-1] - 1), kernels.NO_TOKEN
        )[:, 0]


class HostDistribution(NamedTuple):
    # For each row, as `kernels.distribution` gives them: the ids, their weights and the total.
    parts: list[tuple[Ints, Floats, float]]

    @classmethod
    def of(
        cls, logits: Tensor, params: list[SamplingParams], order: tuple[str, ...]
    ) -> "HostDistribution":
        rows = host_rows(logits)
        settings = [kernel_settings(one, order) for one in params]
        return cls([kernels.distribution(rows[at], one) for at, one in enumerate(settings)])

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


GREEDY = SamplingParams(temperature=0)

Distribution: TypeAlias = DenseDistribution | HostDistribution


def draw(
    logits: Tensor, params: list[SamplingParams], order: tuple[str, ...], uniforms: Sequence[float]
) -> tuple[Tensor, Distribution]:
    """The tokens, and what they were drawn from. Each row has its own params and uniform."""
    if logits.is_cpu:
        distribution = HostDistribution.of(logits, params, order)
        return distribution.draw(uniforms), distribution
    from decodescope.worker.gpu_kernels import sampler

    rows = np.column_stack([uniforms, [kernel_settings(one, order) for one in params]])
    both, probabilities = upload(rows, logits.device), logits.new_empty(logits.shape)
    tokens = sampler.sample(logits, both[:, 1:], both[:, 0], probabilities)
    return tokens, DenseDistribution(probabilities)


def greedy(logits: Tensor) -> Tensor:
    if logits.is_cpu:
        rows, settings = host_rows(logits), kernel_settings(GREEDY, SAMPLER_STAGES)
        return torch.from_numpy(kernels.sample(rows, settings, np.zeros(len(rows))))
    from decodescope.worker.gpu_kernels import sampler

    return sampler.greedy(logits)


def sample(
    logits: Tensor, params: SamplingParams, generator: torch.Generator, order: tuple[str, ...]
) -> Tensor:
    """With the uniforms of a generator, which is on the logits' device."""
    if params.temperature == 0:
        return greedy(logits)
    uniforms = torch.rand(
        len(logits), dtype=torch.float64, generator=generator, device=logits.device
    )
    settings = kernel_settings(params, order)
    if logits.is_cpu:
        return torch.from_numpy(kernels.sample(host_rows(logits), settings, uniforms.numpy()))
    from decodescope.worker.gpu_kernels import sampler

    shared = _uploaded(settings, logits.device).expand(len(logits), -1)
    return sampler.sample(logits, shared, uniforms)


@lru_cache(64)
def _uploaded(settings: kernels.Settings, device: torch.device) -> Tensor:
    return upload(np.array([settings]), device)
