"""What recording costs: the whole product, against its loop with no clock, probe, pipe or file."""

import subprocess
import sys
import time
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from benchmarks.common import LARGE, SCRATCH, SMALL, Row, alternate, mean_step_ms, ratio, spec_for
from decodescope.analysis.timing.stages import Steps, share
from decodescope.session.reader import read_session
from decodescope.worker.decode import passes, runner
from decodescope.worker.device import synchronise
from decodescope.worker.job import EngineJob
from in_process import LocalJob


class NoClock:
    def __init__(self, device, *_):
        self._device, self._nothing = device, nullcontext()

    helper = None

    def defer(self, *_):
        pass

    lend_deferred = defer

    def host(self, stage, operand=None):
        return self._nothing

    device = host

    def wait(self):
        synchronise(self._device)

    def has_reached(self, time_ms):
        return time_ms == 0

    def end_step(self):
        return SimpleNamespace(end_ms=time.perf_counter())


class NoRecorder:
    """Keeps only the moments at which the last prefill and each later step ended."""

    errors = ()

    def __call__(self, *_):
        return self

    def probe(self, *_):
        pass

    def record(self, requests, emitted, prefill, times, *_):
        if prefill:
            self.ends = []
        self.ends.append(times.end_ms)

    def flush(self):
        pass


class SavedJob(EngineJob):
    def __init__(self, saver):
        super().__init__(None, saver.stdin)
        self._saver = saver
        self.go = self

    def wait(self):
        self._saver.stdout.read(1)


def recorded(local, spec, saver):
    job = SavedJob(saver)
    job.send("end", local.run(spec, job).model_dump())
    job.wait()
    return read_session(SCRATCH / "run.h5")


def unrecorded_step_ms(local, spec):
    recorder = NoRecorder()
    with patch.multiple(passes, Clock=NoClock, StepRecorder=recorder):
        local.run(spec, LocalJob())
    return np.diff(recorder.ends).mean() * 1000


def rows(device):
    if device == "cuda":
        yield from _case(device, LARGE, 1, "full", pairs=10)
        yield from _case(device, LARGE, 32, "full", pairs=6)
    else:
        yield from _case(device, SMALL, 1, "full", pairs=30, max_tokens=40)
        yield from _case(device, SMALL, 1, "timing", pairs=30)
        yield from _case(device, SMALL, 32, "timing", pairs=8, prompt="Once", max_tokens=7)


def _case(device, shape, batch_size, detail, pairs, **changes):
    """Both run in this process, since two processes differ by more than recording costs."""
    spec = spec_for(device, shape, batch_size=batch_size, detail=detail, **changes)
    local = runner.Runner()
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks.saver", SCRATCH / "run.h5"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as saver:
        sessions, off = alternate(
            lambda: recorded(local, spec, saver), lambda: unrecorded_step_ms(local, spec), pairs
        )
    cost = ratio([mean_step_ms(session) for session in sessions], off)
    rows = np.concatenate([session.steps for session in sessions])
    steps = Steps(rows, rows["prefill"] == 0)
    case = f"{shape}, batch {batch_size}, {detail}"
    most = {("cpu", "full"): 0.01, ("cuda", "full"): 0.015}.get((device, detail), 0.03)
    figure, target = f"Recording on against off: {case}", f"at most +{100 * most:g}%"
    yield Row(figure, target, cost.percent(), cost.within(high=1 + most))
    yield Row(
        "… the probe's share, as the session shows it", "", f"{share(steps, 'probe'):.2%}", None
    )
    unaccounted = share(steps, "unaccounted")
    yield Row("… unaccounted time", "under 3%", f"{unaccounted:.2%}", unaccounted < 0.03)
