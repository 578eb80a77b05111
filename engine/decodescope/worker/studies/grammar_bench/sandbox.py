"""Runs one engine's trials in a process of their own, and cuts it off at the limits."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from threading import Event
from typing import Any, Self

import numpy as np

from decodescope.formatting import format_bytes
from decodescope.studies.grammar_bench.contract import MAX_FED_TOKENS, ResourceLimits, TrialStatus
from decodescope.worker.studies.grammar_bench.child import CONTEXT, START_SECONDS, Child
from decodescope.worker.studies.grammar_bench.trial import Fed, Task, run_trials
from decodescope.worker.tokenization.vocabulary import Vocabulary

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


class _TrialProcess(Child):
    def __init__(self, name: str) -> None:
        # The mask times of the trial that is under way.
        self.shared: Any = CONTEXT.RawArray("d", MAX_FED_TOKENS + 1)
        super().__init__(run_trials, name, self.shared)


class SpareProcesses:
    """Trial processes that import their engines while the caller loads the tokenizer."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._spares = [(name, _TrialProcess(name)) for name in names]

    def take(self, name: str) -> _TrialProcess:
        """A new one, if there is no spare."""
        for index, (spare_name, _) in enumerate(self._spares):
            if spare_name == name:
                return self._spares.pop(index)[1]
        return _TrialProcess(name)

    def wait_until_idle(self, stop: Event) -> None:
        """So that no import takes a core from a trial that is being timed."""
        for _, spare in self._spares:
            spare.wait_until_heard(stop)

    def close(self) -> None:
        while self._spares:
            self._spares.pop()[1].end()


class Sandbox:
    """One engine's process, which is started on demand and replaced once it is cut off."""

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
        self._process: _TrialProcess | None = None
        # Its process's least memory before any trial. What earlier trials kept counts as used.
        self._least_bytes = math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """The next trial starts a new process."""
        if self._process:
            self._process.end()
            self._process, self._least_bytes = None, math.inf

    def run(self, task: Task, seconds: float = math.inf) -> Trial:
        """`seconds` can only shorten the time limit."""
        start_seconds = 0.0
        if not (process := self._process):
            asked = time.monotonic()
            process = self._process = self._spares.take(self.name)
            # Sending would block until it has imported its engine, and could not be stopped.
            process.wait_until_heard(self._stop)
            process.send(self._vocabulary)
            if (start := self._watch(process, START_SECONDS)).status != "ok":
                self.close()
                return start
            start_seconds = time.monotonic() - asked
        process.send(task)
        trial = self._watch(process, min(seconds, self._limits.seconds))
        trial.start_seconds = start_seconds
        if trial.status != "ok" and 0 < len(trial.fed) == len(task.sequences):
            trial.status = "ok"
            trial.message += " That was after the last mask, while its state was being copied."
        elif trial.status != "ok" and trial.compile_ms is not None:
            times = np.frombuffer(process.shared)
            trial.unfinished_us = times[times >= 0].tolist()
            if len(began := times[times < 0]) and process.cpu_us:
                trial.cut_off_us = max(0, process.cpu_us + float(began[0]))
        kept_bytes = process.resident_bytes() - self._least_bytes
        if kept_bytes > _MAX_KEPT_SHARE * self._limits.memory_bytes:
            self.close()
        return trial

    def _watch(self, process: Child, seconds: float) -> Trial:
        trial, baseline, used, paused = Trial(), None, 0.0, False
        deadline = time.monotonic() + seconds
        while True:
            kind, body = process.receive(self._stop)
            match kind:
                case "crashed":
                    return self._cut_off(trial, "crashed", f"crashed ({body})")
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
