"""A batch whose requests have different sampler settings."""

from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from decodescope.sampling.samplers import SamplingParams
from decodescope.worker.device import upload
from decodescope.worker.sampling import ours
from decodescope.worker.sampling.ours import Distribution


class MixedDistribution(NamedTuple):
    """Each group is drawn from by itself, so that a request's tokens do not depend on the rest."""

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


BatchDistribution: TypeAlias = Distribution | MixedDistribution


def batch_distribution(
    logits: Tensor, params: list[SamplingParams], order: tuple[str, ...]
) -> BatchDistribution:
    """`params` has an entry for each row."""
    members: dict[SamplingParams, list[int]] = {}
    for row, own in enumerate(params):
        members.setdefault(own, []).append(row)
    if len(members) == 1:
        return _distribution(logits, params[0], order)
    groups = []
    for own, listed_rows in members.items():
        rows = upload(np.array(listed_rows), logits.device)
        groups.append((rows, _distribution(logits[rows], own, order)))
    places = upload(np.concatenate(list(members.values())).argsort(), logits.device)
    return MixedDistribution(groups, places, logits.shape[-1])


def _distribution(logits: Tensor, params: SamplingParams, order: tuple[str, ...]) -> Distribution:
    if params.temperature:
        return ours.distribution(logits, params, order)
    best = ours.greedy(logits)[:, None]
    return Distribution((best >= 0).float(), best.clamp_min(0))
