"""A run's sampling stage: the minimum length, and then the sampler's own stages."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from decodescope.sampling.filters import mirostat_mu
from decodescope.sampling.samplers import OURS, SAMPLER_STAGES, SamplingParams
from decodescope.spec.own_settings import values_of
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.stage_checks import stages_in_use
from decodescope.worker.device import host_rows, on_host, upload
from decodescope.worker.kernels.rows import Floats
from decodescope.worker.kernels.sampler import NO_TOKEN
from decodescope.worker.requests.position import Position, StageTrace
from decodescope.worker.requests.request import ILLEGAL_TOKEN, Request
from decodescope.worker.sampling import host_chain, ours
from decodescope.worker.sampling.adjusting import held_to_length, penalised_on_device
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
        self._stage_order = settings.stage_order
        stages = stages_in_use(spec)
        # The four basic stages alone are fused into one kernel.
        further = [stage for stage in stages if stage not in SAMPLER_STAGES]
        self._is_basic = not further
        # A GPU has the repetition penalty too. For the other stages its logits come to the host.
        self._stays_on_device = further == stages[:1] == ["penalties"] and all(
            values_of(spec, f"sampling.{name}_penalty") == {0} for name in ("presence", "frequency")
        )
        self._keeps_order = self._is_basic and not (
            any(values_of(spec, "min_tokens")) or 0 in values_of(spec, "sampling.temperature")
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
        if self._runs_stage_by_stage(logits):
            staged = self._staged(logits, positions)
            if on_host(logits):
                return staged
            return ours.uploaded(staged, logits.shape[-1], logits.device)
        params = [position.request.params for position in positions]
        return ours.distribution(self.adjusted(logits, positions), params, self._order)

    def probabilities(self, logits: Tensor, positions: list[Position]) -> Tensor:
        return self.distribution(logits, positions).dense(logits.shape[-1])

    def likeliest(self, logits: Tensor, positions: list[Position]) -> Tensor:
        if self.is_ours and self.is_greedy and self._runs_stage_by_stage(logits):
            return self._staged(logits, positions).draw([0] * len(positions)).to(logits.device)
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
        """After the minimum length, logit bias, the penalties and DRY."""
        if self._is_basic:
            return held_to_length(logits, positions)
        if not self._runs_stage_by_stage(logits):
            return penalised_on_device(held_to_length(logits, positions), positions)
        rows = [
            host_chain.adjusted_row(
                row, request.chain_params, trace.history, self._stage_order, trace.times_ns
            )
            for row, request, trace in _traced(logits, positions)
        ]
        return torch.from_numpy(np.stack(rows)).to(logits.device)

    def _runs_stage_by_stage(self, logits: Tensor) -> bool:
        return not self._is_basic and (on_host(logits) or not self._stays_on_device)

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
) -> Iterator[tuple[Floats, Request, StageTrace]]:
    """Each row on the host, held to the minimum length. A second draw adds to the first's times."""
    rows = host_rows(held_to_length(logits, positions).cpu())
    for row, position in zip(rows, positions, strict=True):
        times_ns = position.trace.times_ns if position.trace else {}
        position.trace = StageTrace(row, position.history, times_ns)
        yield row, position.request, position.trace


def _arguments(positions: list[Position], device: torch.device) -> dict[str, Any]:
    """A sampler function gets each setting as a number, or as a tensor where the rows differ."""
    columns = zip(*(position.request.params for position in positions), strict=True)
    return {
        name: values[0] if len(set(values)) == 1 else torch.tensor(values, device=device)
        for name, values in zip(SamplingParams._fields, columns, strict=True)
    }
