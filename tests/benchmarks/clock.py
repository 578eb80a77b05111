"""Whether time shows up in the stage that spent it."""

import time
from functools import partial
from unittest.mock import patch

import numpy as np
import torch

import tiny
from benchmarks.common import LARGE, SCRATCH, Row, spec_for
from decodescope.analysis.timing.stages import decode_steps, stage_times
from decodescope.session.stages import DEVICE_STAGES
from decodescope.worker.decode.runner import Runner
from decodescope.worker.measure.recorder import StepRecorder
from decodescope.worker.models.transformers.runtimes.static import StaticRuntime
from decodescope.worker.sampling.masks import Masks
from decodescope.worker.sampling.stage import Sampler
from in_process import run_here

_STAGE_CODE = {
    "forward": (StaticRuntime, "forward"),
    "grammar_mask": (Masks, "compute"),
    "mask_apply": (Masks, "apply"),
    "sampling": (Sampler, "draw"),
    "grammar_advance": (Masks, "advance"),
    "probe": (StepRecorder, "probe"),
}
_ON_DEVICE = [stage for stage in _STAGE_CODE if stage in DEVICE_STAGES]


def rows(device):
    # A real model's forward pass varies from step to step by more than the error looked for.
    folder = tiny.save(SCRATCH / "tiny")
    runtime = "auto" if device == "cuda" else "static"
    settings = {"model": folder, "random_weights": False, "runtime": runtime, "max_tokens": 121}
    runner, spec = Runner(), spec_for(device, **settings)
    figure = "A delay {} planted in each stage in turn: the worst error in any stage"
    for length in (10, 50):
        worst = max(
            _misplaced(runner, spec, it, partial(_spin, length), length) for it in _STAGE_CODE
        )
        yield Row(figure.format(f"of {length} ms"), "within 5%", f"{worst:.1%}", worst <= 0.05)
    if device == "cuda":
        cycles = 100_000_000
        length = _device_ms(lambda: torch.cuda._sleep(cycles))
        errors = (
            _misplaced(runner, spec, stage, lambda: torch.cuda._sleep(cycles), length)
            for stage in _ON_DEVICE
        )
        yield Row(
            figure.format("on the device"),
            "within 5%",
            f"{(worst := max(errors)):.1%}",
            worst <= 0.05,
        )
        yield _against_the_profiler(runner, spec_for(device, LARGE))


def _spin(length_ms):
    end = time.perf_counter() + length_ms / 1000
    while time.perf_counter() < end:
        pass


def _misplaced(runner, spec, stage, delay, length_ms):
    """Delays every other step. The largest error in any stage, as a share of the delay."""
    owner, name = _STAGE_CODE[stage]
    original, delayed = getattr(owner, name), []

    def slowed(*arguments, **options):
        delayed.append(len(delayed) % 2 == 0)
        if delayed[-1]:
            delay()
        return original(*arguments, **options)

    with patch.object(owner, name, slowed):
        steps = decode_steps(run_here(spec, runner))
    slow = np.array(delayed[-len(steps) :])
    errors = []
    for each in [*_STAGE_CODE, "stalled", "unaccounted"]:
        times = stage_times(steps, each)
        if each == stage and isinstance(delay, partial) and spec.device == "cuda":
            # What the device hides of a host delay shows only on the host's clock.
            times = steps[f"{stage}_wall_ms"]
        gained = np.median(times[slow]) - np.median(times[~slow])
        errors.append(abs(gained - length_ms * (each == stage)) / length_ms)
    return max(errors)


def _device_ms(work):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def _against_the_profiler(runner, spec):
    """The profiler runs from the first decode step of the measured run to its end."""
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    record, started = StepRecorder.record, []

    def recording(self, requests, emitted, prefill, times, is_last):
        record(self, requests, emitted, prefill, times, is_last)
        if requests[0].spec.max_tokens == spec.max_tokens and (prefill or is_last):
            started.append(profiler.stop() if started else profiler.start())

    with patch.object(StepRecorder, "record", recording):
        steps = decode_steps(run_here(spec, runner))
    on_device = torch.autograd.DeviceType.CUDA
    kernels_us = sum(
        it.time_range.elapsed_us() for it in profiler.events() if it.device_type == on_device
    )
    # A probe's time also holds host work, and in the first step the profiler's start.
    probe_ms = len(steps) * np.nanmedian(steps["probe_device_ms"])
    ours_ms = probe_ms + sum(stage_times(steps, it).sum() for it in _ON_DEVICE if it != "probe")
    measured = f"{ours_ms * 1000 / kernels_us:.2f}×"
    return Row("The device stages against `torch.profiler`'s kernel times", "", measured, None)
