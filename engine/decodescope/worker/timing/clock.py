"""Times the stages of each step. A step starts as the last one ends, so no time goes unseen."""

import math
from collections.abc import Callable
from functools import cache
from threading import Event
from time import perf_counter_ns, thread_time_ns
from typing import NamedTuple, Self

import torch

from decodescope.session.records import STEP_TIMES
from decodescope.session.stages import STALL_CAUSES
from decodescope.worker.device import synchronise
from decodescope.worker.timing.helper import Helper
from decodescope.worker.timing.stalls import Stalls

CLOCK_NAMES = {"cpu": "host clock", "mps": "host clock, device synchronised", "cuda": "CUDA events"}
_UNMEASURED = dict.fromkeys(STEP_TIMES, math.nan)
_NOTHING_LOST = {f"{cause}_ms": 0.0 for cause in STALL_CAUSES}
# A launch this short against its kernels cannot have left the device idle for long.
_BRIEF_LAUNCH = 0.05
_NO_ROOM_FOR_A_STALL_NS = 50_000
_BLOCKED_MS = 1
_TOO_SHORT_FOR_HELPERS_MS = 0.5
# With a launch this long against its span, the device was following the host.
_HOST_BOUND = 0.8


class StageSpan(NamedTuple):
    """One stay in a stage. Times are in milliseconds."""

    stage: str
    on_device: bool
    wall: float
    cpu: float
    stalled: float
    # On CUDA, the events around it, and whether the device was still busy with earlier work.
    events: tuple[torch.cuda.Event, torch.cuda.Event] | None
    queued: bool
    began_ns: int = 0
    # The part during which llama.cpp's GPU was still at work.
    hidden: float = 0


class StepTimes(NamedTuple):
    """A step that has ended."""

    start_ms: float
    end_ms: float
    spans: list[StageSpan]
    # By the cause of the stall.
    lost: dict[str, float]
    stalled_between_ms: float
    clocks_own_ms: float

    def columns(self) -> dict[str, float]:
        """Reading a GPU's events takes a while, so this is left until the host has time."""
        times = {"start_ms": self.start_ms, "total_ms": self.end_ms - self.start_ms} | self.lost
        left = times["total_ms"]
        stalled = 0.0
        for span in self.spans:
            cost, lost, on_device = _cost(span)
            left -= cost
            stalled += lost
            values = cost - lost, span.wall, span.cpu, on_device, _hidden(span, cost - lost)
            for column, value in zip(_columns(span.stage), values, strict=True):
                if value is not None:
                    times[column] = times.get(column, 0) + value
        # What is left holds the stalls between stages, the clock's own work, and the unaccounted.
        between = min(self.stalled_between_ms, max(0, left))
        times["stalled_ms"] = stalled + between
        clocks_share = min(self.clocks_own_ms, max(0, left - between))
        times["probe_ms"] = times.get("probe_ms", 0) + clocks_share
        return _UNMEASURED | times


class Clock:
    """Gives every moment of a step to a stage, to a stall or to the profiler.

    1. `with clock.host(stage):` or `with clock.device(stage):` times a stage.
    2. `wait` lets the device catch up.
    3. `end_step` gives the step's times, and starts the next.

    On CUDA the host runs ahead of the device until `wait`. Until then a stage costs the step what
    passes on the device's own clock, which is nothing for host work that the device's hides.
    """

    def __init__(
        self,
        device: torch.device,
        stalls: Stalls,
        start_ms: float = 0.0,
        helper: Helper | None = None,
    ) -> None:
        """`helper` has a core of its own, so it can work beside a forward pass."""
        self.helper = helper
        self._device = device
        self._stalls = stalls
        self._is_cuda, self._is_mps = device.type == "cuda", device.type == "mps"
        self._device_is_busy = False
        self._deferred: Callable[[], None] | None = None
        self._left_ns = 0
        self._start_step(start_ms)
        # Earlier work, such as clearing the cache, would otherwise fall into the first prefill.
        synchronise(device)
        stalls.take(helpers=False)
        self._origin_ns = perf_counter_ns() - round(start_ms * 1e6)

    def _start_step(self, start_ms: float) -> None:
        self._start_ms = start_ms
        self._spans: list[StageSpan] = []
        self._between_ms = 0.0
        self._own_ns = 0
        self._lost = _NOTHING_LOST.copy()
        if not self._stalls.sees_scheduler:
            self._lost["descheduled_ms"] = math.nan

    def host(self, stage: str) -> Self:
        self._stage, self._on_device = stage, False
        return self

    def device(self, stage: str, operand: torch.Tensor | None = None) -> Self:
        """The stage runs where its `operand` is, which need not be the model's device."""
        self._stage, self._on_device = stage, True
        self._device_is_busy |= self._is_cuda and (operand is None or operand.is_cuda)
        return self

    def defer(self, work: Callable[[], None], may_be_long: bool = False) -> None:
        """The profiler's own work is left for the next forward pass, where that can hide it.

        A long piece is kept from the helper, since the loop would wait for Python's lock unseen.
        """
        if self._is_cuda or (self.helper and not may_be_long):
            self._deferred = work
        else:
            work()

    def lend_deferred(self) -> None:
        """Just before the loop leaves Python for a forward pass."""
        if self.helper and (work := self._deferred):
            began, self._deferred = perf_counter_ns(), None
            self.helper.start(work)
            self._charge(perf_counter_ns() - began)

    def wait(self) -> None:
        """Does the deferred work, and waits for the device. A step may need several waits."""
        if work := self._deferred:
            self._deferred = None
            with self.host("probe"):
                work()
        if self._is_cuda or self._is_mps:
            synchronise(self._device)
        self._device_is_busy = False

    def hide_mask_until(self, device_done_ns: int) -> None:
        """The mask, and then the wait for it, ran beside a forward pass that ended at this time."""
        span = self._spans[-2]
        hidden = min(max(0, (device_done_ns - span.began_ns) / 1e6), span.wall)
        self._spans[-2] = span._replace(
            hidden=hidden, stalled=min(span.stalled, span.wall - hidden)
        )
        self._spans.append(StageSpan("forward", True, hidden, 0, 0, None, False))

    def has_reached(self, time_ms: float) -> bool:
        return time_ms <= self._start_ms

    def idle_until(self, time_ms: float, stop: Event) -> None:
        """The next step starts after the wait, which belongs to none."""
        while (now_ms := self._now_ms()) < time_ms and not stop.is_set():
            stop.wait((time_ms - now_ms) / 1000)
        self.restart_step()

    def restart_step(self) -> None:
        """What has happened since the last step belongs to none."""
        self._stalls.take(helpers=False)
        self._start_step(self._now_ms())

    def _now_ms(self) -> float:
        return (perf_counter_ns() - self._origin_ns) / 1e6

    def __enter__(self) -> None:
        arrived = perf_counter_ns()
        if arrived - self._left_ns > _NO_ROOM_FOR_A_STALL_NS:
            self._between_ms += self._take_stalls(helpers=False)
        self._first_event = _record_event() if self._device_is_busy else None
        self._cpu_ns, self._wall_ns = thread_time_ns(), perf_counter_ns()
        self._charge(self._wall_ns - arrived)

    def __exit__(self, *_: object) -> None:
        if self._on_device and self._is_mps:
            # Or its work would be counted in whichever stage next reads a result.
            synchronise(self._device)
        ended = perf_counter_ns()
        cpu = (thread_time_ns() - self._cpu_ns) / 1e6
        wall = (ended - self._wall_ns) / 1e6
        events, queued = None, False
        if self._first_event:
            events, queued = (self._first_event, _record_event()), not self._first_event.query()
        stalled = self._take_stalls(helpers=self._on_device and wall > _TOO_SHORT_FOR_HELPERS_MS)
        if (
            self._stage == "probe"
            and not self._on_device
            and (blocked := wall - cpu - stalled) > _BLOCKED_MS
        ):
            # Sending waited for a client that was suspended or busy.
            self._lost["descheduled_ms"] += blocked
            stalled += blocked
        # A stall can fall just outside the stage, where the thread's CPU time does not show it.
        # Nor does that show spinning for a helper, whose wait may have begun before the stage.
        used_the_cpu = self._paused or (self._on_device and stalled < wall)
        inside = min(stalled, wall if used_the_cpu else max(0, wall - cpu))
        self._between_ms += stalled - inside
        self._spans.append(
            StageSpan(
                self._stage, self._on_device, wall, cpu, inside, events, queued, self._wall_ns
            )
        )
        self._left_ns = perf_counter_ns()
        self._charge(self._left_ns - ended)

    def end_step(self) -> StepTimes:
        self._between_ms += self._take_stalls(helpers=False)
        ended = perf_counter_ns()
        end_ms = (ended - self._origin_ns) / 1e6
        times = StepTimes(
            self._start_ms, end_ms, self._spans, self._lost, self._between_ms, self._own_ns / 1e6
        )
        self._start_step(end_ms)
        self._own_ns = perf_counter_ns() - ended
        return times

    def _take_stalls(self, helpers: bool) -> float:
        lost = self._stalls.take(helpers)
        if not lost:
            self._paused = False
            return 0
        # Collections and compiles use the CPU, unlike a wait for it.
        self._paused = "gc" in lost or "compile" in lost
        for cause, nanoseconds in lost.items():
            self._lost[f"{cause}_ms"] += nanoseconds / 1e6
        return sum(lost.values()) / 1e6

    def _charge(self, own_ns: int) -> None:
        if not self._device_is_busy:
            self._own_ns += own_ns


@cache
def _columns(stage: str) -> tuple[str, ...]:
    return *(
        f"{stage}{clock}_ms" for clock in ("", "_wall", "_cpu", "_device")
    ), "grammar_hidden_ms"


def _cost(span: StageSpan) -> tuple[float, float, float | None]:
    """What a span added to its step, the stall within that, and its kernels' time if known."""
    if not span.events:
        return span.wall - span.hidden, span.stalled, None
    start, end = span.events
    elapsed: float = start.elapsed_time(end)
    # Otherwise the device may have sat idle between the events, waiting for the host.
    only_kernels = span.queued or span.wall <= _BRIEF_LAUNCH * elapsed
    # A stall is known to have cost time only where the device was waiting for the host.
    held_up = not span.queued and span.wall >= _HOST_BOUND * elapsed
    on_device = elapsed if only_kernels else math.nan
    stall = min(span.stalled, elapsed) if held_up else 0.0
    return elapsed, stall, on_device if span.on_device else None


def _hidden(span: StageSpan, cost: float) -> float | None:
    """The part of a grammar's work that cost the step nothing, as the device was busy anyway."""
    if span.stage != "grammar_mask":
        return None
    return max(0, span.wall - span.stalled - cost) if span.events else span.hidden


def _record_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
