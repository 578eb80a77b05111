"""Draws from a sampler many times, and counts on the device."""

import time
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from decodescope.errors import SamplerError
from decodescope.sampling.samplers import is_sampler_file
from decodescope.sampling.stages import ChainParams, History
from decodescope.studies.sampler_check.cases import Case, after_further_stages
from decodescope.studies.sampler_check.contract import SamplerCheckSpec
from decodescope.studies.sampler_check.judging.verdict import Tally
from decodescope.worker.device import synchronise
from decodescope.worker.job import EngineJob
from decodescope.worker.sampling.function import (
    SampleFunction,
    as_arguments,
    call_sampler,
    load_sampler,
)
from decodescope.worker.sampling.host_chain import run_stages

# Calls grow until they take this long, so that Stop and the time limit stay close at hand.
_CALL_SECONDS = 0.04
_MAX_ROWS_A_CALL = 32_768
# For the plot of TVD as the draws add up.
_MAX_REMEMBERED_COUNTS = 2**20


class Budget(NamedTuple):
    """Drawing ends at `draws`, after `seconds`, or with `enough_draws` after `usual_seconds`."""

    draws: int
    seconds: float
    enough_draws: int
    usual_seconds: float

    def part_used(self, draws: int, seconds: float) -> float:
        usual = min(draws / self.enough_draws, seconds / max(self.usual_seconds, 1e-9))
        return min(1, max(draws / self.draws, seconds / max(self.seconds, 1e-9), usual))


class Drawer:
    def __init__(
        self,
        spec: SamplerCheckSpec,
        device: torch.device,
        job: EngineJob,
        sample: SampleFunction | None,
    ) -> None:
        self._spec, self.device, self._job = spec, device, job
        self._sample = sample or load_sampler(spec.sampler, spec.rule.order, device)
        self._generator = torch.Generator(device).manual_seed(spec.seed)
        self._reported = time.monotonic()
        self.sampler_ms = self.counting_ms = 0.0
        # What the user is told: the work in hand, and the part of all the work that is done.
        self.activity, self.part_done = "Drawing", 0.0

    def restart(self, seed: int) -> None:
        """As at the start of a run. llama.cpp's chains take their seed only once."""
        if not is_sampler_file(self._spec.sampler):
            self._sample = load_sampler(self._spec.sampler, self._spec.rule.order, self.device)
        self._generator = torch.Generator(self.device).manual_seed(seed)

    def draw(self, case: Case, budget: Budget, part: float = 0) -> Tally:
        """Each call repeats the whole batch, so that it mixes the rows.

        `part` is this case's share of all the work.
        """
        rows, width = case.logits.shape
        given = after_further_stages(case, self._spec, _by_our_kernels)
        logits = torch.tensor(given.logits, device=self.device)
        settings = as_arguments(given.params, self.device)
        counts = torch.zeros(rows * width, dtype=torch.int32, device=self.device)
        offsets = torch.arange(rows, device=self.device) * width
        fitting = min(self._spec.memory_bytes // case.logits.nbytes, _MAX_ROWS_A_CALL // rows)
        most = max(1, fitting) if case.is_repeated else 1
        start, part_before = time.monotonic(), self.part_done
        earlier: list[Any] = []
        drawn, repeats, remembered = 0, 1, 0
        while True:
            repeats, ms_before = min(repeats, most, budget.draws - drawn), self.sampler_ms
            tokens = self.call(logits, settings, repeats)
            counting = time.perf_counter()
            cells = (tokens.view(-1, rows) + offsets).flatten()
            counts.scatter_add_(0, cells, counts.new_ones(1).expand_as(cells))
            self.counting_ms += (time.perf_counter() - counting) * 1000
            drawn += repeats
            used = budget.part_used(drawn, time.monotonic() - start)
            self.activity, self.part_done = f"{drawn:,} samples per row", part_before + used * part
            if used == 1 or self._job.stop.is_set():
                judged = after_further_stages(case, self._spec)
                return Tally(judged, counts.view(rows, width).cpu().numpy(), earlier)
            if drawn >= max(2 * remembered, 10):
                first_rows = counts.view(rows, width)[: max(1, _MAX_REMEMBERED_COUNTS // width)]
                earlier.append(first_rows.cpu().numpy().copy())
                remembered = drawn
            repeats *= 2 if self.sampler_ms - ms_before < _CALL_SECONDS * 1000 else 1

    def call(self, logits: Tensor, settings: dict[str, Any], repeats: int = 1) -> Tensor:
        # Every input is new, since a sampler may change it in place.
        batch = logits.repeat(repeats, 1)
        repeated = {
            name: value.repeat(repeats) if isinstance(value, Tensor) else value
            for name, value in settings.items()
        }
        synchronise(self.device)
        start = time.perf_counter()
        tokens = call_sampler(self._sample, batch, **repeated, generator=self._generator)
        synchronise(self.device)
        self.sampler_ms += (time.perf_counter() - start) * 1000
        _check_ids(tokens, logits.shape[1])
        # This also tells the client that the sampler does not hang.
        if (now := time.monotonic()) - self._reported > 0.1:
            self._reported = now
            self._job.progress(self.activity, min(1, self.part_done))
        return tokens


def _by_our_kernels(
    row: NDArray[Any], chain: ChainParams, stages: tuple[str, ...], history: History
) -> NDArray[Any]:
    return run_stages(row, chain, stages, history, {}).writable_row()


def _check_ids(tokens: Tensor, width: int) -> None:
    for extreme in map(int, tokens.aminmax()):
        if not 0 <= extreme < width:
            raise SamplerError(
                f"The sampler returned the id {extreme}, outside 0 to {width - 1:,}."
            )
