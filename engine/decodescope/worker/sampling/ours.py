"""Our sampler's four basic stages, wherever the logits are."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from decodescope.sampling.samplers import SAMPLER_STAGES, SamplingParams
from decodescope.worker.device import host_rows, upload
from decodescope.worker.kernels import sampler as kernels
from decodescope.worker.sampling.dense import DenseDistribution
from decodescope.worker.sampling.on_host import HostDistribution, kernel_settings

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

    rows = np.column_stack([uniforms, [kernel_settings(own, order) for own in params]])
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
