"""Draws from a sampler many times, counts on the device, and has the counts judged."""

import time
from typing import Any

import torch
from torch import Tensor

from decodescope.errors import SamplerError
from decodescope.sampling.samplers import SamplingParams
from decodescope.studies.sampler_check.cases import Case
from decodescope.studies.sampler_check.spec import SamplerCheckSpec
from decodescope.studies.sampler_check.verdict import Tally, conclude
from decodescope.worker import environment
from decodescope.worker.device import synchronise
from decodescope.worker.job import Job
from decodescope.worker.sampling.loading import call_sampler, load_sampler
from decodescope.worker.timing.stopwatch import timed

# Calls grow until they take this long, so that Stop and the time limit stay close at hand.
_CALL_SECONDS = 0.04
_MAX_ROWS_A_CALL = 32_768
# For the plot of TVD as the draws add up.
_MAX_REMEMBERED_COUNTS = 2**20


def check_sampler(spec: SamplerCheckSpec, cases: list[Case], job: Job) -> dict[str, Any]:
    """The fields of a Verification that the engine finds."""
    device = environment.choose_device(spec.device)
    facts: dict[str, Any] = {"device": str(device), "versions": environment.versions()}
    job.send("drawing")
    drawer, tallies = _Drawer(spec, device, job), []
    try:
        for done, case in enumerate(cases):
            tallies.append(drawer.draw(case, done, len(cases)))
    except SamplerError as error:
        if device.type == "cuda":
            # A kernel that failed leaves nothing able to run in this process.
            job.send("broken")
        return facts | {"verdict": "fail", "message": str(error)}
    job.send("judging")
    job.progress("Judging the counts")
    why_short = "it was stopped" if job.stop.is_set() else f"its {spec.seconds:g} s ran out"
    conclusion, judging_ms = timed(lambda: conclude(spec, tallies, why_short))
    costs = {
        "sampler_ms": drawer.sampler_ms,
        "counting_and_judging_ms": drawer.counting_ms + judging_ms,
    }
    return facts | conclusion | costs


class _Drawer:
    def __init__(self, spec: SamplerCheckSpec, device: torch.device, job: Job) -> None:
        self._spec, self._device, self._job = spec, device, job
        self._sample = load_sampler(spec.sampler, spec.rule.order, device)
        self._generator = torch.Generator(device).manual_seed(spec.seed)
        self._deadline = time.monotonic() + spec.seconds
        self.sampler_ms = self.counting_ms = 0.0

    def draw(self, case: Case, done: int, case_count: int) -> Tally:
        """Each call repeats the whole batch, so that it mixes the rows."""
        spec, (rows, width) = self._spec, case.logits.shape
        logits = torch.tensor(case.logits, device=self._device)
        settings = _settings(case.params, self._device)
        counts = torch.zeros(rows * width, dtype=torch.int32, device=self._device)
        offsets = torch.arange(rows, device=self._device) * width
        most = max(1, min(spec.memory_bytes // case.logits.nbytes, _MAX_ROWS_A_CALL // rows))
        start = reported = time.monotonic()
        seconds = (self._deadline - start) / (case_count - done)
        earlier: list[Any] = []
        drawn, repeats, remembered = 0, 1, 0
        while True:
            repeats = min(repeats, most, spec.draws - drawn)
            tokens, call_ms = self._call(logits, settings, repeats)
            self.counting_ms += timed(lambda: _count(counts, tokens, offsets, width))[1]  # noqa: B023
            drawn, now = drawn + repeats, time.monotonic()
            if drawn == spec.draws or now - start > seconds or self._job.stop.is_set():
                return Tally(case, counts.view(rows, width).cpu().numpy(), earlier)
            if drawn >= max(2 * remembered, 10):
                first_rows = counts.view(rows, width)[: max(1, _MAX_REMEMBERED_COUNTS // width)]
                earlier.append(first_rows.cpu().numpy().copy())
                remembered = drawn
            repeats *= 2 if call_ms < _CALL_SECONDS * 1000 else 1
            if now - reported > 0.1:
                part, reported = max(drawn / spec.draws, (now - start) / seconds), now
                self._job.progress(f"{drawn:,} draws a row", (done + part) / case_count)

    def _call(self, logits: Tensor, settings: dict[str, Any], repeats: int) -> tuple[Tensor, float]:
        # Every input is new, since a sampler may change it in place.
        batch = logits.repeat(repeats, 1)
        own = {
            name: value.repeat(repeats) if isinstance(value, Tensor) else value
            for name, value in settings.items()
        }
        synchronise(self._device)
        start = time.perf_counter()
        tokens = call_sampler(self._sample, batch, **own, generator=self._generator)
        synchronise(self._device)
        call_ms = (time.perf_counter() - start) * 1000
        self.sampler_ms += call_ms
        return tokens, call_ms


def _settings(params: list[SamplingParams], device: torch.device) -> dict[str, Any]:
    """Scalars, or tensors where the rows differ."""
    columns = dict(zip(SamplingParams._fields, zip(*params, strict=True), strict=True))
    return {
        name: values[0] if len(set(values)) == 1 else torch.tensor(values, device=device)
        for name, values in columns.items()
    }


def _count(counts: Tensor, tokens: Tensor, offsets: Tensor, width: int) -> None:
    for extreme in map(int, tokens.aminmax()):
        if not 0 <= extreme < width:
            raise SamplerError(
                f"The sampler returned the id {extreme}, outside 0 to {width - 1:,}."
            )
    cells = (tokens.view(-1, len(offsets)) + offsets).flatten()
    counts.scatter_add_(0, cells, counts.new_ones(1).expand_as(cells))
