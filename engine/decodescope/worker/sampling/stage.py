"""A run's sampling stage: the minimum length, the repetition penalty, and then the sampler."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from decodescope.sampling.samplers import OURS, SamplingParams
from decodescope.session.records import Table
from decodescope.spec.own_settings import values_of
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.device import upload
from decodescope.worker.kernels.sampler import NO_TOKEN
from decodescope.worker.requests.position import Position
from decodescope.worker.requests.request import ILLEGAL_TOKEN
from decodescope.worker.sampling import ours
from decodescope.worker.sampling.adjusting import adjusted
from decodescope.worker.sampling.function import SampleFunction
from decodescope.worker.sampling.loading import call_sampler
from decodescope.worker.sampling.on_device import wide_device
from decodescope.worker.sampling.on_host import HostDistribution
from decodescope.worker.sampling.ours import BatchDistribution
from decodescope.worker.timing.clock import Clock


class Draw(NamedTuple):
    tokens: Tensor
    # What they were drawn from. None when greedy, and when the sampler does not say.
    distribution: BatchDistribution | None = None
    # Whether the likeliest tokens before the sampler are also the likeliest after it.
    keeps_order: bool = False


class Sampler:
    """Tensors are [batch, vocabulary], one row a position."""

    def __init__(self, spec: RunSpec, function: SampleFunction, device: torch.device) -> None:
        settings = spec.sampling
        self._order = settings.rule.order
        self._function = function
        self._generator = torch.Generator(device).manual_seed(settings.seed)
        self.is_ours = settings.sampler == OURS
        self.is_greedy = values_of(spec, "sampling.temperature") == {0}
        self._penalises = values_of(spec, "sampling.repetition_penalty") != {1}
        self._keeps_order = not (
            self._penalises
            or any(values_of(spec, "min_tokens"))
            or 0 in values_of(spec, "sampling.temperature")
        )

    def __call__(self, logits: Tensor, positions: list[Position], clock: Clock) -> Draw:
        if not self.is_ours:
            return Draw(self._guarded(logits, positions, clock))
        with clock.device("sampling"):
            if self.is_greedy:
                return Draw(self.likeliest(logits, positions))
            distribution = self.distribution(logits, positions)
            return Draw(self.pick(distribution, positions), distribution, self._keeps_order)

    def distribution(self, logits: Tensor, positions: list[Position]) -> BatchDistribution:
        params = [position.request.params for position in positions]
        return ours.distribution(self.adjusted(logits, positions), params, self._order)

    def probabilities(self, logits: Tensor, positions: list[Position]) -> Tensor:
        return self.distribution(logits, positions).dense(logits.shape[-1])

    def likeliest(self, logits: Tensor, positions: list[Position]) -> Tensor:
        return ours.greedy(self.adjusted(logits, positions))

    def pick(
        self, distribution: BatchDistribution, positions: list[Position], purpose: int | None = None
    ) -> Tensor:
        if isinstance(distribution, HostDistribution):
            return distribution.draw([position.uniform(purpose) for position in positions])
        return distribution.pick(self.uniforms(positions, purpose))

    def uniforms(self, positions: list[Position], purpose: int | None = None) -> Tensor:
        values = np.array([position.uniform(purpose) for position in positions])
        return upload(values, wide_device(self._generator.device))

    def _guarded(self, logits: Tensor, positions: list[Position], clock: Clock) -> Tensor:
        """Another's sampler gets a copy, and is checked, at the profiler's cost and not its own."""
        with clock.device("probe"):
            healthy = logits.amax(-1, keepdim=True).isfinite()
            copy = torch.where(healthy, logits, 0)
            settings = _arguments(positions, logits.device) | {"generator": self._generator}
        with clock.device("sampling"):
            drawn = call_sampler(self._function, self.adjusted(copy, positions), **settings)
        with clock.device("probe"):
            tokens = drawn[:, None]
            inside = tokens.clamp(0, logits.shape[-1] - 1)
            legal = (inside == tokens) & logits.gather(-1, inside).isfinite()
            return torch.where(healthy, torch.where(legal, tokens, ILLEGAL_TOKEN), NO_TOKEN)[:, 0]

    def adjusted(self, logits: Tensor, positions: list[Position]) -> Tensor:
        is_short = [position.is_too_early_to_end for position in positions]
        if not self._penalises and not any(is_short):
            return logits
        seen: dict[float, list[Table]] = {}
        for row, position in enumerate(positions):
            if (penalty := position.request.spec.sampling.repetition_penalty) != 1:
                seen.setdefault(penalty, []).append(row * logits.shape[-1] + position.seen_ids)
        penalties = {penalty: np.concatenate(places) for penalty, places in seen.items()}
        return adjusted(logits, is_short, positions[0].request.vocabulary.eos_ids, penalties)


def _arguments(positions: list[Position], device: torch.device) -> dict[str, Any]:
    """A sampler function gets each setting as a number, or as a tensor where the rows differ."""
    columns = zip(*(position.request.params for position in positions), strict=True)
    return {
        name: values[0] if len(set(values)) == 1 else torch.tensor(values, device=device)
        for name, values in zip(SamplingParams._fields, columns, strict=True)
    }
