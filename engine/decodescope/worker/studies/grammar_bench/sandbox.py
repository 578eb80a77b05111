"""Runs one engine's trials in a process of their own, and cuts it off at the limits."""

import math
import multiprocessing
import signal
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Event
from typing import Any, NamedTuple, Self

import numpy as np
import psutil

from decodescope.errors import StoppedError
from decodescope.formatting import format_bytes
from decodescope.studies.grammar_bench.result import TrialStatus
from decodescope.studies.grammar_bench.spec import MAX_FED_TOKENS, ResourceLimits
from decodescope.worker.studies.grammar_bench.trial import Fed, Task, run_trials
from decodescope.worker.tokenization.vocabulary import Vocabulary

_POLL_SECONDS = 0.02
_START_SECONDS = 180
# A process that keeps this share of the memory limit after a trial is replaced.
_MAX_KEPT_SHARE = 0.25


@dataclass
class Trial:
    status: TrialStatus = "ok"
    message: str = ""
    compile_ms: float | None = None
    fed: list[Fed] = field(default_factory=list)
    # The masks of a sequence that was not finished.
    unfinished_us: list[float] = field(default_factory=list)
    states: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    walked: list[int] = field(default_factory=list)
    peak_bytes: int | None = None
    # The CPU time of the mask that it was cut off in, at least.
    cut_off_us: float = 0
    # How long its process took to start, if it needed a new one.
    start_seconds: float = 0

    @property
    def mask_us(self) -> list[float]:
        return [time for fed in self.fed for time in fed.mask_us.tolist()] + self.unfinished_us


class _Launched(NamedTuple):
    process: Any
    pipe: Any
    # The mask times of the trial that is under way.
    shared: Any

    def wait_until_idle(self, stop: Event) -> None:
        """Until it has imported its engine, or died."""
        deadline = time.monotonic() + _START_SECONDS
        while not self.pipe.poll(_POLL_SECONDS) and time.monotonic() < deadline:
            if stop.is_set():
                raise StoppedError

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _launch(name: str) -> _Launched:
    # Forking a process that has threads, as torch's does, can deadlock.
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    shared = context.RawArray("d", MAX_FED_TOKENS + 1)
    process = context.Process(target=run_trials, args=(name, theirs, shared), daemon=True)
    process.start()
    theirs.close()
    return _Launched(process, pipe, shared)


class SpareProcesses:
    """Trial processes that import their engines while the caller loads the tokenizer."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._spares = [(name, _launch(name)) for name in names]

    def take(self, name: str) -> _Launched:
        """A new one, if there is no spare."""
        for index, (spare_name, _) in enumerate(self._spares):
            if spare_name == name:
                return self._spares.pop(index)[1]
        return _launch(name)

    def wait_until_idle(self, stop: Event) -> None:
        """So that no import takes a core from a trial that is being timed."""
        for _, spare in self._spares:
            spare.wait_until_idle(stop)

    def close(self) -> None:
        while self._spares:
            self._spares.pop()[1].end()


class Sandbox:
    def __init__(
        self,
        name: str,
        vocabulary: Vocabulary,
        limits: ResourceLimits,
        stop: Event,
        spares: SpareProcesses | None = None,
    ) -> None:
        self.name = name
        self._spares = spares or SpareProcesses()
        self._vocabulary = vocabulary
        self._limits = limits
        self._stop = stop
        self._process: Any = None
        self._pipe: Any = None
        self._shared: Any = None
        # Its process's CPU time, when it was last looked at.
        self._cpu_us = 0.0
        # Its process's least memory before any trial. What earlier trials kept counts as used.
        self._least_bytes = math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """The next trial starts a new process."""
        if self._process:
            _Launched(self._process, self._pipe, self._shared).end()
            self._process, self._least_bytes = None, math.inf

    def run(self, task: Task, seconds: float = math.inf) -> Trial:
        """`seconds` can only shorten the time limit."""
        start_seconds = 0.0
        if not self._process:
            asked = time.monotonic()
            if (start := self._start()).status != "ok":
                self.close()
                return start
            start_seconds = time.monotonic() - asked
        self._pipe.send(task)
        trial = self._watch(min(seconds, self._limits.seconds))
        trial.start_seconds = start_seconds
        if trial.status != "ok" and 0 < len(trial.fed) == len(task.sequences):
            trial.status = "ok"
            trial.message += " That was after the last mask, while its state was being copied."
        elif trial.status != "ok" and trial.compile_ms is not None:
            times = np.frombuffer(self._shared)
            trial.unfinished_us = times[times >= 0].tolist()
            if len(began := times[times < 0]) and self._cpu_us:
                trial.cut_off_us = max(0, self._cpu_us + float(began[0]))
        if self._kept_bytes() > _MAX_KEPT_SHARE * self._limits.memory_bytes:
            self.close()
        return trial

    def _kept_bytes(self) -> float:
        if self._process:
            with suppress(psutil.Error):
                return psutil.Process(self._process.pid).memory_info().rss - self._least_bytes
        return 0

    def _start(self) -> Trial:
        self._process, self._pipe, self._shared = launched = self._spares.take(self.name)
        # Sending would block until then, and could not be stopped.
        launched.wait_until_idle(self._stop)
        # A process that has died is reported by `_watch`.
        with suppress(OSError):
            self._pipe.send(self._vocabulary)
        return self._watch(_START_SECONDS)

    def _watch(self, seconds: float) -> Trial:
        trial, baseline, used, paused = Trial(), None, 0.0, False
        process, deadline = psutil.Process(self._process.pid), time.monotonic() + seconds
        body: Any
        while True:
            if self._stop.is_set():
                raise StoppedError
            try:
                kind, body = self._pipe.recv() if self._pipe.poll(_POLL_SECONDS) else ("", None)
                if not kind:
                    kind, body = "memory", process.memory_info().rss
                    self._cpu_us = sum(process.cpu_times()[:2]) * 1e6
            except (EOFError, OSError, psutil.Error):
                self._process.join()
                status = self._process.exitcode
                cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                return self._cut_off(trial, "crashed", f"crashed ({cause})")
            match kind:
                case "done":
                    return trial
                case "refused":
                    trial.status, trial.message = "refused", body
                    return trial
                case "baseline":
                    baseline, self._least_bytes = body, min(body, self._least_bytes)
                case "memory" if baseline:
                    used = body - self._least_bytes
                    if not paused:
                        trial.peak_bytes = max(body - baseline, trial.peak_bytes or 0)
                case "pause":
                    # Sending masks and copying states are no part of decoding.
                    paused = True
                case "compiled":
                    trial.compile_ms = body
                case "fed":
                    trial.fed.append(body)
                case "resume":
                    paused = False
                case "walked":
                    trial.walked.append(body)
                case "states":
                    for name, times in body.items():
                        trial.states[name] += times
            if used > self._limits.memory_bytes:
                limit = format_bytes(self._limits.memory_bytes)
                return self._cut_off(
                    trial, "crashed", f"was cut off at the memory limit of {limit}"
                )
            if time.monotonic() > deadline:
                return self._cut_off(trial, "timeout", f"was cut off at the limit of {seconds:g} s")

    def _cut_off(self, trial: Trial, status: TrialStatus, what: str) -> Trial:
        self.close()
        trial.status, trial.message = status, f"{self.name} {what}."
        return trial
