"""Times one call, apart from the decode loop's clock."""

import sys
from collections.abc import Callable
from time import perf_counter_ns, thread_time_ns
from typing import TypeVar

T = TypeVar("T")
A = TypeVar("A")


def time_call(call: Callable[[A], T], argument: A) -> tuple[T, float]:
    """Its result, and its microseconds without any wait for a core."""
    cpu = thread_time_ns()
    wall = perf_counter_ns()
    result = call(argument)
    wall = perf_counter_ns() - wall
    # The wall clock is the finer one. Windows counts CPU time only in steps of 16 ms.
    busy = wall if sys.platform == "win32" else min(wall, thread_time_ns() - cpu)
    return result, busy / 1000


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """Its result, and its milliseconds on the wall clock."""
    start = perf_counter_ns()
    result = work()
    return result, (perf_counter_ns() - start) / 1e6
