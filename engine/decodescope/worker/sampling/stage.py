"""A run's sampling stage: the minimum length, the repetition penalty, and then the sampler."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from decodescope.sampling.penalty import penalised
from decodescope.sampling.samplers import OURS
from decodescope.spec.sampling import Sampling
from decodescope.worker.device import upload
from decodescope.worker.requests.position import Position
from decodescope.worker.requests.request import ILLEGAL_TOKEN, NO_TOKEN
from decodescope.worker.sampling import ours
from decodescope.worker.sampling.function import SampleFunction
from decodescope.worker.sampling.loading import call_sampler
from decodescope.worker.sampling.ours import Distribution
from decodescope.worker.timing.clock import Clock


class Draw(NamedTuple):
    tokens: Tensor
    # What they were drawn from. None when greedy, and when the sampler does not say.
    distribution: Distribution | None = None
    # Whether the likeliest tokens before the sampler are also the likeliest after it.
    keeps_order: bool = False


class Sampler:
    """Tensors are [batch, vocabulary], one row a position."""

    def __init__(self, settings: Sampling, function: SampleFunction, device: torch.device) -> None:
        self._settings = settings
        self._params, self._order = settings.params, settings.rule.order
        self._function = function
        self._generator = torch.Generator(device).manual_seed(settings.seed)
        self.is_ours = settings.sampler == OURS
        self.is_greedy = settings.temperature == 0

    def __call__(self, logits: Tensor, positions: list[Position], clock: Clock) -> Draw:
        if not self.is_ours:
            return Draw(self._guarded(logits, positions, clock))
        with clock.device("sampling"):
            if self.is_greedy:
                return Draw(self.likeliest(logits, positions))
            distribution = self.distribution(logits, positions)
            adjusted = (
                self._settings.repetition_penalty != 1 or positions[0].request.spec.min_tokens > 0
            )
            return Draw(self.pick(distribution, positions), distribution, keeps_order=not adjusted)

    def distribution(self, logits: Tensor, positions: list[Position]) -> Distribution:
        return ours.distribution(self.adjusted(logits, positions), self._params, self._order)

    def probabilities(self, logits: Tensor, positions: list[Position]) -> Tensor:
        return self.distribution(logits, positions).dense(logits.shape[-1])

    def likeliest(self, logits: Tensor, positions: list[Position]) -> Tensor:
        return ours.greedy(self.adjusted(logits, positions))

    def pick(
        self, distribution: Distribution, positions: list[Position], purpose: int | None = None
    ) -> Tensor:
        return distribution.pick(self.uniforms(positions, purpose))

    def uniforms(self, positions: list[Position], purpose: int | None = None) -> Tensor:
        values = np.array([position.uniform(purpose) for position in positions])
        return upload(values, ours.wide_device(self._generator.device))

    def _guarded(self, logits: Tensor, positions: list[Position], clock: Clock) -> Tensor:
        """Another's sampler gets a copy, and is checked, at the profiler's cost and not its own."""
        with clock.device("probe"):
            healthy = logits.amax(-1, keepdim=True).isfinite()
            copy = torch.where(healthy, logits, 0)
        with clock.device("sampling"):
            settings = self._params._asdict() | {"generator": self._generator}
            tokens = call_sampler(self._function, self.adjusted(copy, positions), **settings)[
                :, None
            ]
        with clock.device("probe"):
            inside = tokens.clamp(0, logits.shape[-1] - 1)
            legal = (inside == tokens) & logits.gather(-1, inside).isfinite()
            return torch.where(healthy, torch.where(legal, tokens, ILLEGAL_TOKEN), NO_TOKEN)[:, 0]

    def adjusted(self, logits: Tensor, positions: list[Position]) -> Tensor:
        logits, penalty = logits.float(), self._settings.repetition_penalty
        if any(short := [position.is_too_early_to_end for position in positions]):
            logits = _without_ends(logits, np.array(short), positions[0].request.vocabulary.eos_ids)
        if penalty == 1:
            return logits
        seen = [
            row * logits.shape[-1] + position.seen_ids for row, position in enumerate(positions)
        ]
        return penalise_seen(logits, upload(np.concatenate(seen), logits.device), penalty)


def _without_ends(logits: Tensor, rows: NDArray[np.bool_], eos_ids: tuple[int, ...]) -> Tensor:
    """A row keeps its EOS if a grammar allows nothing else."""
    rest = logits.index_fill(-1, upload(np.array(eos_ids, np.int64), logits.device), -math.inf)
    suppressed = upload(rows, logits.device) & (rest.amax(-1) > -math.inf)
    return torch.where(suppressed[:, None], rest, logits)


def penalise_seen(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """`seen` indexes the flattened logits."""
    scores = penalised(logits.flatten().gather(0, seen), penalty)
    return logits.flatten().scatter(0, seen, scores).view(logits.shape)
