"""When each request arrives, and which is next."""

import math
from collections import deque
from collections.abc import Callable

from decodescope.spec.arrivals import arrival_times
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.requests.request import RunningRequest


class Arrivals:
    """First come, first served. A request is made only when its turn comes, to keep memory flat."""

    def __init__(
        self, spec: RunSpec, indices: list[int], make: Callable[[int], RunningRequest]
    ) -> None:
        self._indices = deque(indices)
        self._make = make
        self._closed_loop = spec.concurrency is not None
        self._times = deque(arrival_times(spec, indices))

    def __bool__(self) -> bool:
        return bool(self._indices)

    @property
    def next_ms(self) -> float:
        return self._times[0] if self._indices and self._times else math.inf

    def take(self) -> RunningRequest:
        request = self._make(self._indices.popleft())
        request.arrival_ms = self._times.popleft()
        return request

    def end(self, requests: list[RunningRequest], now_ms: float) -> None:
        """Under a fixed concurrency, each request that has ended brings the next."""
        if self._closed_loop:
            self._times += [now_ms for request in requests if request.finish_reason]
