"""Times the stages of each step. Steps follow each other with no gap, so no time goes unseen."""

import math
from time import perf_counter_ns

import torch

from decodescope.records import TIMED_STAGES

_DEVICE_STAGES = ("forward", "mask_apply", "sampling", "probe")


class HostTimer:
    """Adds up the wall time spent inside it."""

    def __init__(self) -> None:
        self._spans: list[int] = []
        self._start = 0

    def __enter__(self) -> None:
        self._start = perf_counter_ns()

    def __exit__(self, *_: object) -> None:
        self._spans.append(perf_counter_ns() - self._start)

    def take_ms(self) -> float:
        """The time since the last call; NaN if the stage did not run."""
        spans, self._spans = self._spans, []
        return sum(spans) / 1e6 if spans else math.nan


class MpsTimer(HostTimer):
    """Waits for the device, or its work would be counted in whichever stage next reads it."""

    def __exit__(self, *_: object) -> None:
        torch.mps.synchronize()
        super().__exit__()


class CudaTimer(HostTimer):
    """Uses the device's own clock, since the host sees only the launch of a kernel."""

    def __init__(self) -> None:
        self._events: list[torch.cuda.Event] = []

    def __enter__(self) -> None:
        self._mark()

    def __exit__(self, *_: object) -> None:
        self._mark()

    def _mark(self) -> None:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        self._events.append(event)

    def take_ms(self) -> float:
        events, self._events = self._events, []
        if not events:
            return math.nan
        events[-1].synchronize()
        spans = zip(events[::2], events[1::2], strict=True)
        return float(sum(start.elapsed_time(end) for start, end in spans))


CLOCKS = {
    "cpu": ("host clock", HostTimer),
    "mps": ("host clock, device synchronised", MpsTimer),
    "cuda": ("CUDA events", CudaTimer),
}


class Clock:
    """`with clock["forward"]:` times a stage. The first step starts at `start_ms`."""

    def __init__(self, device: torch.device, start_ms: float = 0.0) -> None:
        _, device_timer = CLOCKS[device.type]
        self._timers = {
            stage: device_timer() if stage in _DEVICE_STAGES else HostTimer()
            for stage in TIMED_STAGES
        }
        self._step_start_ms = start_ms
        self._origin_ns = perf_counter_ns() - round(start_ms * 1e6)

    def __getitem__(self, stage: str) -> HostTimer:
        return self._timers[stage]

    def end_step(self) -> dict[str, float]:
        """The time columns of the step that ends now."""
        times = {f"{stage}_ms": timer.take_ms() for stage, timer in self._timers.items()}
        start, self._step_start_ms = (
            self._step_start_ms,
            (perf_counter_ns() - self._origin_ns) / 1e6,
        )
        return times | {"start_ms": start, "total_ms": self._step_start_ms - start}
