"""A run's sampling stage: the minimum length, and then the sampler's own stages."""

import math
from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from decodescope.sampling.filters import mirostat_mu
from decodescope.sampling.penalties import penalised, penalty_starts
from decodescope.sampling.samplers import OURS, SAMPLER_STAGES
from decodescope.session.records import Table
from decodescope.spec.own_settings import values_of
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.stage_checks import stages_in_use
from decodescope.worker.device import host_rows, upload
from decodescope.worker.kernels.rows import Floats
from decodescope.worker.kernels.sampler import NO_TOKEN
from decodescope.worker.requests.position import Position, StageTrace
from decodescope.worker.requests.request import ILLEGAL_TOKEN, RunningRequest
from decodescope.worker.sampling import host_chain, ours
from decodescope.worker.sampling.function import SampleFunction, as_arguments, call_sampler
from decodescope.worker.sampling.ours import Distribution, HostDistribution
from decodescope.worker.timing.clock import Clock


class Draw(NamedTuple):
    tokens: Tensor
    # What they were drawn from. None when greedy, and when the sampler does not say.
    distribution: Distribution | None = None


class Sampler:
    """Draws a token at each position. Tensors are [positions, vocabulary], and are on `device`.

    1. A row that is short of its minimum length loses its EOS.
    2. With the four basic stages alone, one fused kernel draws, on the host or on CUDA.
    3. With further stages, they run one at a time on the host, and each is timed.
    4. Another's sampler gets a copy after the bias and penalties, and its tokens are checked.
    """

    def __init__(
        self,
        spec: RunSpec,
        function: SampleFunction,
        model_device: torch.device,
        kernels_device: torch.device,
    ) -> None:
        settings = spec.sampling
        self._order = settings.rule.order
        self._function = function
        self._generator = torch.Generator(model_device).manual_seed(settings.seed)
        self.is_ours = settings.sampler == OURS
        self.is_greedy = values_of(spec, "sampling.temperature") == {0}
        self._stage_order = settings.stage_order
        stages = stages_in_use(spec)
        # The four basic stages alone are fused into one kernel, and need no earlier tokens.
        further = [stage for stage in stages if stage not in SAMPLER_STAGES]
        self.is_basic = not further
        # A GPU has the repetition penalty too. For the other stages its logits come to the host.
        only_penalties_first = further == ["penalties"] and stages[0] == "penalties"
        has_presence = values_of(spec, "sampling.presence_penalty") != {0}
        has_frequency = values_of(spec, "sampling.frequency_penalty") != {0}
        only_repetition = only_penalties_first and not has_presence and not has_frequency
        self.device = kernels_device if self.is_basic or only_repetition else torch.device("cpu")
        self._runs_stage_by_stage = not self.is_basic and self.device.type == "cpu"

    def __call__(self, logits: Tensor, positions: list[Position], clock: Clock) -> Draw:
        if not self.is_ours:
            return Draw(self._guarded(logits, positions, clock))
        with clock.device("sampling", logits):
            if self.is_greedy:
                return Draw(self.likeliest(logits, positions))
            return Draw(*self.draw(logits, positions))

    def draw(
        self, logits: Tensor, positions: list[Position], purpose: int | None = None
    ) -> tuple[Tensor, Distribution]:
        return self._draw(logits, positions, [position.uniform(purpose) for position in positions])

    def probabilities(self, logits: Tensor, positions: list[Position]) -> Tensor:
        _, distribution = self._draw(logits, positions, [0] * len(positions))
        return distribution.dense(logits.shape[-1])

    def likeliest(self, logits: Tensor, positions: list[Position]) -> Tensor:
        if self.is_ours and self.is_greedy and self._runs_stage_by_stage:
            return self._staged(logits, positions).draw([0] * len(positions))
        return ours.greedy(self.adjusted(logits, positions))

    def uniforms(self, positions: list[Position], purpose: int | None = None) -> Tensor:
        return upload(np.array([position.uniform(purpose) for position in positions]), self.device)

    def adjusted(self, logits: Tensor, positions: list[Position]) -> Tensor:
        """After the minimum length, logit bias, the penalties and DRY."""
        if self.is_basic:
            return held_to_length(logits, positions)
        if not self._runs_stage_by_stage:
            return penalised_on_device(held_to_length(logits, positions), positions)
        rows = [
            host_chain.adjusted_row(
                row, request.chain_params, trace.history, self._stage_order, trace.times_ns
            )
            for row, request, trace in _traced(logits, positions)
        ]
        return torch.from_numpy(np.stack(rows))

    def _draw(
        self, logits: Tensor, positions: list[Position], uniforms: list[float]
    ) -> tuple[Tensor, Distribution]:
        if self._runs_stage_by_stage:
            staged = self._staged(logits, positions)
            return staged.draw(uniforms), staged
        params = [position.request.params for position in positions]
        return ours.draw(self.adjusted(logits, positions), params, self._order, uniforms)

    def _guarded(self, logits: Tensor, positions: list[Position], clock: Clock) -> Tensor:
        """Another's sampler gets a copy, and is checked, at the profiler's cost and not its own.

        It always runs on the model's device, as it would without us.
        """
        model_device = self._generator.device
        with clock.device("sampling", logits):
            adjusted = self.adjusted(logits, positions)
        with clock.device("probe", logits):
            healthy = adjusted.amax(-1, keepdim=True).isfinite()
            copy = torch.where(healthy, adjusted, 0)
        with clock.device("probe"):
            copy = copy.to(model_device)
            params = [position.request.params for position in positions]
            settings = as_arguments(params, model_device) | {"generator": self._generator}
        with clock.device("sampling"):
            drawn = call_sampler(self._function, copy, **settings)
        with clock.device("probe"):
            tokens = drawn[:, None].to(self.device)
            inside = tokens.clamp(0, logits.shape[-1] - 1)
            legal = (inside == tokens) & logits.gather(-1, inside).isfinite()
            return torch.where(healthy, torch.where(legal, tokens, ILLEGAL_TOKEN), NO_TOKEN)[:, 0]

    def _staged(self, logits: Tensor, positions: list[Position]) -> HostDistribution:
        parts = []
        for row, request, trace in _traced(logits, positions):
            params = request.chain_params
            parts.append(
                host_chain.distribution(row, params, request.stages, trace.history, trace.times_ns)
            )
            if "mirostat" in request.stages:
                request.mirostat_mu = mirostat_mu(params, trace.history)
                request.drawn_from = parts[-1]
        return HostDistribution(parts)


def _traced(
    logits: Tensor, positions: list[Position]
) -> Iterator[tuple[Floats, RunningRequest, StageTrace]]:
    """Each row, held to the minimum length. A second draw adds to the first's times."""
    rows = host_rows(held_to_length(logits, positions))
    for row, position in zip(rows, positions, strict=True):
        times_ns = position.trace.times_ns if position.trace else {}
        position.trace = StageTrace(row, position.history, times_ns)
        yield row, position.request, position.trace


def held_to_length(logits: Tensor, positions: list[Position]) -> Tensor:
    """A short row loses its EOS, unless a grammar allows nothing else."""
    is_short = [position.is_too_early_to_end for position in positions]
    if not any(is_short):
        return logits
    ends = np.array(positions[0].request.vocabulary.eos_ids, np.int64)
    if logits.is_cpu:
        rows = logits.numpy().copy()
        for row in compress(rows, is_short):
            held, row[ends] = row[ends], -math.inf
            if not row.max() > -math.inf:
                row[ends] = held
        return torch.from_numpy(rows)
    rest = logits.index_fill(-1, upload(ends, logits.device), -math.inf)
    suppressed = upload(np.array(is_short), logits.device) & (rest.amax(-1) > -math.inf)
    return torch.where(suppressed[:, None], rest, logits)


def penalised_on_device(logits: Tensor, positions: list[Position]) -> Tensor:
    """By the repetition penalty, with no wait for the device."""
    # For each penalty, its tokens as places in the flattened logits.
    places: dict[float, list[Table]] = {}
    for row, position in enumerate(positions):
        params = position.request.chain_params
        if params.repetition_penalty != 1:
            history = position.history
            tokens = history.tokens[penalty_starts(params, history)[0] :]
            places.setdefault(params.repetition_penalty, []).append(row * logits.shape[-1] + tokens)
    for penalty, parts in places.items():
        seen = upload(np.concatenate(parts), logits.device)
        scores = penalised(logits.flatten().gather(0, seen), penalty)
        logits = logits.flatten().scatter(0, seen, scores).view(logits.shape)
    return logits
