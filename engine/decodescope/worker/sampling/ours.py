"""Our sampler, wherever the logits are, and whether or not the rows share their settings."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from decodescope.sampling.samplers import SAMPLER_STAGES, SamplingParams
from decodescope.worker.device import host_rows, on_host, upload
from decodescope.worker.kernels import sampler as kernels
from decodescope.worker.sampling import on_device
from decodescope.worker.sampling.on_device import Distribution, wide_device
from decodescope.worker.sampling.on_host import HostDistribution, kernel_settings

GREEDY = SamplingParams(temperature=0)


class MixedDistribution(NamedTuple):
    """On a GPU. Each group is drawn from by itself, so that no row depends on another."""

    groups: list[tuple[Tensor, Distribution]]
    # Where each row of the batch is among the groups' rows, taken one group after another.
    places: Tensor
    width: int

    def dense(self, width: int) -> Tensor:
        return torch.cat([own.dense(width) for _, own in self.groups])[self.places]

    def rows(self, rows: Tensor) -> Distribution:
        return Distribution(self.dense(self.width)[rows])

    def pick(self, uniforms: Tensor) -> Tensor:
        picks = [own.pick(uniforms[rows.to(uniforms.device)]) for rows, own in self.groups]
        return torch.cat(picks)[self.places]


BatchDistribution: TypeAlias = Distribution | MixedDistribution | HostDistribution


def distribution(
    logits: Tensor, params: list[SamplingParams], order: tuple[str, ...]
) -> BatchDistribution:
    """`params` has an entry for each row."""
    if on_host(logits):
        return HostDistribution.of(logits, params, order)
    members: dict[SamplingParams, list[int]] = {}
    for row, own in enumerate(params):
        members.setdefault(own, []).append(row)
    if len(members) == 1:
        return on_device.distribution(logits, params[0], order)
    groups = []
    for own, own_rows in members.items():
        rows = upload(np.array(own_rows), logits.device)
        groups.append((rows, on_device.distribution(logits[rows], own, order)))
    places = upload(np.concatenate(list(members.values())).argsort(), logits.device)
    return MixedDistribution(groups, places, logits.shape[-1])


def uploaded(staged: HostDistribution, width: int, device: torch.device) -> MixedDistribution:
    """Its tokens keep their order, so that a seed draws the same ones as on the host."""
    rows, groups = upload(np.arange(len(staged.parts)), device), []
    for row, (ids, weights, total) in enumerate(staged.parts):
        probabilities = weights / np.float32(total) if total else np.zeros(width, np.float32)
        own_ids = upload(ids[None].astype(np.int64), device) if len(ids) else None
        own = Distribution(upload(probabilities[None], device), own_ids)
        groups.append((rows[row : row + 1], own))
    return MixedDistribution(groups, rows, width)


def greedy(logits: Tensor) -> Tensor:
    if not on_host(logits):
        return on_device.greedy(logits)
    rows, settings = host_rows(logits), kernel_settings(GREEDY, SAMPLER_STAGES)
    return torch.from_numpy(kernels.sample(rows, settings, np.zeros(len(rows))))


def sample(
    logits: Tensor, params: SamplingParams, generator: torch.Generator, order: tuple[str, ...]
) -> Tensor:
    if params.temperature == 0:
        return greedy(logits)
    options: dict[str, Any] = {"generator": generator, "device": logits.device}
    if logits.is_mps:
        # One float32 draw alone would never reach the rarest tokens.
        parts = torch.rand(2, len(logits), **options).to(wide_device(logits.device)).double()
        uniforms = parts[0] + parts[1] * 2.0**-24
    else:
        uniforms = torch.rand(len(logits), dtype=torch.float64, **options)
    if not on_host(logits):
        return on_device.distribution(logits, params, order).pick(uniforms)
    rows, settings = host_rows(logits), kernel_settings(params, order)
    return torch.from_numpy(kernels.sample(rows, settings, uniforms.numpy()))
