"""Measures the time in which the loop could not run, so that no stage is blamed for it."""

import gc
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from time import perf_counter_ns, thread_time_ns
from typing import Self

import torch

_TASKS = Path("/proc/self/task")
# With more threads than this, a core is left free, and reading each one would cost too much.
MAX_WATCHED_THREADS = 4
_NEVER_LEFT_NS = 10_000


class Stalls(ExitStack):
    """While entered, `take` gives the nanoseconds lost to each cause since it was last called."""

    def __init__(self, helpers: Sequence[int] = ()) -> None:
        """`helpers` are the other threads of the model, which hold it up when they wait."""
        super().__init__()
        self._files: list[int] = []
        self._helpers = helpers
        self._paused: Counter[str] = Counter()
        self._began: dict[str, int] = {}

    @property
    def sees_scheduler(self) -> bool:
        return bool(self._files)

    def __enter__(self) -> Self:
        # Only Linux tells how long a thread waited for a core.
        with suppress(OSError):
            for thread in [threading.get_native_id(), *self._helpers]:
                self._files.append(os.open(_TASKS / f"{thread}/schedstat", os.O_RDONLY))
                self.callback(os.close, self._files[-1])
        self._waits = self._read_waits()
        self._off_cpu = perf_counter_ns() - thread_time_ns()
        if (
            sys.platform == "linux"
            and self._files
            and threading.current_thread() is threading.main_thread()
        ):
            self.callback(
                signal.signal, signal.SIGCONT, signal.signal(signal.SIGCONT, self._resume)
            )
        gc.callbacks.append(self._collection)
        self.callback(gc.callbacks.remove, self._collection)
        # It takes seconds to import, and whatever compiles has done so by the end of the warm-up.
        if "torch._dynamo" not in sys.modules:
            return self
        from torch._dynamo.callback import callback_handler

        start = callback_handler.register_start_callback(lambda _: self._begin("compile"))
        end = callback_handler.register_end_callback(lambda _: self._end("compile"))
        self.callback(callback_handler.remove_start_callback, start)
        self.callback(callback_handler.remove_end_callback, end)
        return self

    def take(self, helpers: bool) -> dict[str, int]:
        """`helpers` is whether the work since then needed the model's other threads."""
        was_off_cpu, self._off_cpu = self._off_cpu, perf_counter_ns() - thread_time_ns()
        # A thread that has not left its core has not waited for one, and asking is slow.
        helpers = helpers and bool(self._helpers)
        if not (helpers or self._paused) and self._off_cpu - was_off_cpu < _NEVER_LEFT_NS:
            return {}
        earlier, self._waits = self._waits, self._read_waits()
        if earlier == self._waits and not self._paused:
            return {}
        lost, self._paused = self._paused, Counter()
        waits = [now - then for now, then in zip(self._waits, earlier, strict=True)]
        lost["descheduled"] += max(waits if helpers else waits[:1], default=0)
        return lost

    def _read_waits(self) -> list[int]:
        if sys.platform != "linux":
            return []
        return [int(os.pread(file, 80, 0).split()[1]) for file in self._files]

    def _resume(self, *_: object) -> None:
        """The scheduler does not count the time that a process was suspended."""
        self._paused["descheduled"] += perf_counter_ns() - thread_time_ns() - self._off_cpu

    def _collection(self, phase: str, _: object) -> None:
        # A compiler's garbage is part of its own pause.
        if "compile" not in self._began:
            (self._begin if phase == "start" else self._end)("gc")

    def _begin(self, cause: str) -> None:
        self._began[cause] = perf_counter_ns()

    def _end(self, cause: str) -> None:
        if began := self._began.pop(cause, None):
            self._paused[cause] += perf_counter_ns() - began


def torch_helpers() -> list[int]:
    return _torch_helpers(torch.get_num_threads(), frozenset(_run_times()))


@lru_cache(1)
def _torch_helpers(count: int, threads: frozenset[int]) -> list[int]:
    """They stay the same until a thread starts or ends, and finding them takes a while."""

    def work() -> None:
        values = torch.zeros(2**21)
        for _ in range(20):
            values.cos_()

    return helpers_of(work, count)


def helpers_of(work: Callable[[], object], thread_count: int) -> list[int]:
    """The other threads of a pool show by working."""
    if not 1 < thread_count <= MAX_WATCHED_THREADS or not _TASKS.exists():
        return []
    before = _run_times()
    work()
    worked = _run_times() - before
    del worked[threading.get_native_id()]
    return [thread for thread, _ in worked.most_common(thread_count - 1)]


def _run_times() -> Counter[int]:
    times: Counter[int] = Counter()
    for task in _TASKS.glob("*"):
        # A thread may end while it is being read.
        with suppress(OSError):
            times[int(task.name)] = int((task / "schedstat").read_text().split()[0])
    return times
