"""A run's sampling stage: the minimum length, the repetition penalty, and then the sampler."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from decodescope.samplers import OURS
from decodescope.spec import Sampling
from decodescope.worker.clock import Clock
from decodescope.worker.device import upload
from decodescope.worker.request import ILLEGAL_TOKEN, Request
from decodescope.worker.samplers import SampleFunction, ours
from decodescope.worker.samplers.loading import call_sampler
from decodescope.worker.samplers.ours import NO_TOKEN, Distribution


class Draw(NamedTuple):
    tokens: Tensor
    # What they were drawn from. None when greedy, and when the sampler does not say.
    distribution: Distribution | None = None
    # Whether the likeliest tokens before the sampler are also the likeliest after it.
    keeps_order: bool = False


class Sampler:
    """Tensors are [batch, vocabulary], one row a request."""

    def __init__(self, settings: Sampling, function: SampleFunction, device: torch.device) -> None:
        self._settings = settings
        self._knobs, self._order = settings.knobs, settings.rule.order
        self._function = function
        self._generator = torch.Generator(device).manual_seed(settings.seed)
        self.is_ours = settings.sampler == OURS
        self.is_greedy = settings.temperature == 0

    def __call__(self, logits: Tensor, requests: list[Request], clock: Clock) -> Draw:
        if not self.is_ours:
            return Draw(self._guarded(logits, requests, clock))
        with clock.device("sampling"):
            if self.is_greedy:
                return Draw(ours.greedy(self._penalised(logits, requests)))
            found = self.distribution(logits, requests)
            adjusted = self._settings.repetition_penalty != 1 or requests[0].spec.min_tokens > 0
            return Draw(self.pick(found, requests), found, keeps_order=not adjusted)

    def distribution(self, logits: Tensor, requests: list[Request]) -> Distribution:
        return ours.distribution(self._penalised(logits, requests), self._knobs, self._order)

    def probabilities(self, logits: Tensor, requests: list[Request]) -> Tensor:
        return self.distribution(logits, requests).dense(logits.shape[-1])

    def pick(self, distribution: Distribution, requests: list[Request]) -> Tensor:
        uniforms = np.array([request.random.random() for request in requests])
        return distribution.pick(upload(uniforms, ours.wide_device(self._generator.device)))

    def _guarded(self, logits: Tensor, requests: list[Request], clock: Clock) -> Tensor:
        """Another's sampler gets a copy, and is checked, at the profiler's cost and not its own."""
        with clock.device("probe"):
            healthy = logits.amax(-1, keepdim=True).isfinite()
            copy = torch.where(healthy, logits, 0)
        with clock.device("sampling"):
            settings = self._knobs._asdict() | {"generator": self._generator}
            tokens = call_sampler(self._function, self._penalised(copy, requests), **settings)[
                :, None
            ]
        with clock.device("probe"):
            inside = tokens.clamp(0, logits.shape[-1] - 1)
            legal = (inside == tokens) & logits.gather(-1, inside).isfinite()
            return torch.where(healthy, torch.where(legal, tokens, ILLEGAL_TOKEN), NO_TOKEN)[:, 0]

    def _penalised(self, logits: Tensor, requests: list[Request]) -> Tensor:
        logits, penalty = logits.float(), self._settings.repetition_penalty
        if any(short := [request.is_too_short_to_end for request in requests]):
            logits = _without_ends(logits, np.array(short), requests[0].vocabulary.eos_ids)
        if penalty == 1:
            return logits
        seen = [row * logits.shape[-1] + request.seen_ids for row, request in enumerate(requests)]
        return penalise(logits, upload(np.concatenate(seen), logits.device), penalty)


def _without_ends(logits: Tensor, rows: NDArray[np.bool_], eos_ids: tuple[int, ...]) -> Tensor:
    """A row keeps its EOS if a grammar allows nothing else."""
    rest = logits.index_fill(-1, upload(np.array(eos_ids, np.int64), logits.device), -math.inf)
    suppressed = upload(rows, logits.device) & (rest.amax(-1) > -math.inf)
    return torch.where(suppressed[:, None], rest, logits)


def penalise(logits: Tensor, places: Tensor, penalty: float) -> Tensor:
    """`places` index the flattened logits."""
    scores = logits.flatten().gather(0, places)
    scores = torch.where(scores > 0, scores / penalty, scores * penalty)
    return logits.flatten().scatter(0, places, scores).view(logits.shape)
